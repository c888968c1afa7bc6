#include "paged/faults.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "paged/batch.h"
#include "zellige/attention.h"
#include "zellige/memory.h"
#include "zellige/signature.h"

namespace zellige::paged {
namespace {

using namespace lang;

constexpr int kMarkedTogether = 128;

class HostTable {
 public:
  HostTable(const ArrayView& array, const Stream& stream)
      : array_(array.device.is_cpu() ? Array(array, nullptr) : scratch_copy(array, Device::cpu(), stream)) {}

  int64_t operator()(int64_t row, int64_t col = 0) const {
    return static_cast<const int32_t*>(array_.data)[row * array_.strides[0] + col * array_.strides[1]];
  }

 private:
  Array array_;
};

bool are_equal_rows(const ArrayView& tokens, int64_t a, int64_t b) {
  const int64_t bytes = bytes_of(tokens.dtype);
  const char* data = static_cast<const char*>(tokens.data);
  for (int64_t head = 0; head < tokens.shape[1]; ++head) {
    for (int64_t d = 0; d < tokens.shape[2]; ++d) {
      const char* first = data + (head * tokens.strides[1] + d * tokens.strides[2]) * bytes;
      if (std::memcmp(first + a * tokens.strides[0] * bytes, first + b * tokens.strides[0] * bytes, bytes) != 0)
        return false;
    }
  }
  return true;
}

// One index for each sequence, and a last one for the batch as a whole.
void trace_marking(DType dtype) {
  const Ref out = output("out", dtype, {kAnySize, kAnySize, kAnySize}),
            lse = output("lse", DType::F32, {kAnySize, kAnySize});
  const Expr pages = parameter("pages", DType::I32), page_size = parameter("page_size", DType::I32),
             window = parameter("window", DType::I32);
  const Tables tables(out.size(0));
  const auto mark = [&](const Expr& begin, const Expr& end) {
    loop(begin, minimum(end, out.size(0)), [&](const Expr& row) {
      loop(0, out.size(1), [&](const Expr& head) {
        lse.set({row, head}, NAN);
        loop(tiled(out.size(2), kMarkedTogether), [&](const TileRange& r) { out.store({row, head, cols(r)}, NAN); });
      });
    });
  };
  const Expr sequences = tables.page_indices().size(0);
  grid(sequences + 1, [&](const Expr& index) {
    when(index < tables.claimed(), [&] {
      const Sequence sequence = tables.sequence(cast(index, DType::I32));
      when(tables.is_faulty(sequence, pages, page_size, window),
           [&] { mark(sequence.first_row, sequence.first_row + sequence.q_len); });
    });
    when(index == sequences, [&] { when(tables.is_broken(), [&] { mark(0, out.size(0)); }); });
  });
}

}  // namespace

void refuse_faults(const linear::Checks& checks, int64_t tokens, const ArrayView& kv_pages, const PagedBatch& batch,
                   std::optional<int64_t> window, const Stream& stream) {
  const HostTable kv_lens(batch.kv_lens, stream), table(batch.page_indices, stream), rows(batch.cu_q_lens, stream);
  const int64_t live = HostTable(batch.num_seqs, stream)(0), sequences = batch.page_indices.shape[0];
  const int64_t pages = kv_pages.shape[0], page_size = kv_pages.shape[1], entries = batch.page_indices.shape[1];
  if (live < 0 || live > sequences)
    checks.refuse("num_seqs is ", live, ", but the tables have room for 0 to ", sequences, " sequences");

  for (int64_t s = 0; s < live; ++s) {
    const int64_t kv_len = kv_lens(s), q_len = rows(s + 1) - rows(s);
    if (rows(s) < 0 || q_len < 0 || rows(s + 1) > tokens) {
      checks.refuse("cu_q_lens gives sequence ", s, " the rows from ", rows(s), " up to ", rows(s + 1),
                    ", but they must run forwards, within the ", tokens, " tokens");
    }
    if (q_len == 0) continue;
    if (kv_len > entries * page_size) {
      checks.refuse("kv_lens[", s, "] is ", kv_len, ", but page_indices has room for ", entries, " pages of ",
                    page_size, "; widen it");
    }
    if (q_len > kv_len) {
      checks.refuse("sequence ", s, " has ", q_len, " queries but only ", kv_len,
                    " keys; kv_lens counts the new tokens too");
    }
    const int64_t first_key = std::max<int64_t>(kv_len - q_len + 1 - window.value_or(kv_len), 0);
    for (int64_t entry = first_key / page_size; entry * page_size < kv_len; ++entry) {
      if (table(s, entry) >= 0 && table(s, entry) < pages) continue;
      checks.refuse("sequence ", s, " needs page_indices[", s, ", ", entry, "], which is ", table(s, entry),
                    ", but the cache has ", pages, " pages");
    }
  }
}

void refuse_collisions(const linear::Checks& checks, const ArrayView& k, const ArrayView& v, const ArrayView& kv_pages,
                       const PagedBatch& batch) {
  const HostTable kv_lens(batch.kv_lens, {}), table(batch.page_indices, {}), rows(batch.cu_q_lens, {});
  const int64_t live = HostTable(batch.num_seqs, {})(0), page_size = kv_pages.shape[1];
  // The new tokens from `row` on fill `count` slots of one page.
  const auto for_each_run = [&](const auto& visit) {
    for (int64_t s = 0; s < live; ++s) {
      for (int64_t row = rows(s), count = 0; row < rows(s + 1); row += count) {
        const int64_t position = kv_lens(s) - (rows(s + 1) - row), slot = position % page_size;
        count = std::min(page_size - slot, rows(s + 1) - row);
        visit(row, count, table(s, position / page_size), slot);
      }
    }
  };
  std::vector<bool> is_written(kv_pages.shape[0]);
  bool shares_pages = false;
  for_each_run([&](int64_t, int64_t, int64_t page, int64_t) {
    shares_pages |= is_written[page];
    is_written[page] = true;
  });
  if (!shares_pages) return;

  std::unordered_map<int64_t, int64_t> writers;
  for_each_run([&](int64_t first_row, int64_t count, int64_t page, int64_t slot) {
    for (int64_t row = first_row; row < first_row + count; ++row, ++slot) {
      const int64_t other = writers.try_emplace(page * page_size + slot, row).first->second;
      if (other == row || (are_equal_rows(k, row, other) && are_equal_rows(v, row, other))) continue;
      checks.refuse("page_indices sends the tokens ", other, " and ", row, ", which differ, to slot ", slot,
                    " of page ", page, "; copy a shared page before appending to it");
    }
  });
}

void mark_faults(const linear::Site& site, const Problem& problem, const ArrayView& out,
                 const std::optional<ArrayView>& lse) {
  NamedArguments arguments(9);
  arguments.add("out", out).add("lse", lse.value_or(ArrayView(nullptr, DType::F32, {0, 0}, out.device)));
  arguments.add("pages", problem.cache.pages.shape[0]).add("page_size", problem.cache.pages.shape[1]);
  arguments.add("window", std::min(problem.options.sliding_window.value_or(kMaxLength), kMaxLength));
  Tables::add_arguments(problem.batch, arguments);
  site.run(cached_kernel("mark_faulty_pages", trace_marking, out.dtype), arguments);
}

}  // namespace zellige::paged
