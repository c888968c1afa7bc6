// As in the planner, bounds rule out a whole row of blocks, then groups of blocks, then blocks, and only the rest are
// evaluated. Nothing is listed, so a search needs no memory and, on a GPU, one launch.
#include "masks/stray_search.h"

#include <algorithm>
#include <cmath>

#include "masks/planner_kernel.h"
#include "zellige/cache.h"
#include "zellige/named_arguments.h"
#include "zellige/signature.h"
#include "zellige/support.h"
#include "zellige/target.h"

namespace zellige::masking {
namespace {

using namespace lang;

constexpr int kSearchedRows = 64, kSearchedKeys = 32, kBlocksInGroup = 32;
constexpr int kNoPlace = kSearchedRows * kSearchedKeys;
constexpr int kFilledTogether = 32;
constexpr int64_t kNoPair = -1;
constexpr int64_t kMaxBriefSearch = 1 << 25;  // pairs
constexpr int64_t kShortestLongSearch = 1 << 16;

struct SearchOptions {
  std::optional<DType> offsets, kv_lens;
  Effort effort = Effort::Optimised;
  std::vector<FunctionCode> conditions;
  bool is_packed = false;

  bool operator==(const SearchOptions&) const = default;
};

struct Condition {
  Condition(const FunctionCode& code, Effort effort) : at(code), over(bounds_of(at, {}, effort)) {}
  Captures at;
  RangeFunction over;
};

// The part of a search that the host and a device share: its first parameters, and its grid.
class Search {
 public:
  // Where it lies in the arrays. `place` is that of its first pair that is wanted, in row-major order.
  struct Block {
    Expr index, b, h, first_row, first_key;
    Expr is_wanted, place;
  };

  explicit Search(const SearchOptions& options) : offset_(options.offsets), brief_(options.effort == Effort::Brief) {
    sequences_ = SequenceBlocks::declare_if(options.is_packed, "sequences");
    if (options.kv_lens) kv_lens_ = input("kv_lens", *options.kv_lens, {kAnySize});
    for (const FunctionCode& code : options.conditions) conditions_.emplace_back(code, options.effort);
  }

  const Expr batch = parameter("batch", DType::I32), heads = parameter("heads", DType::I32);  // 1 stands for all

  void trace(const std::function<void(const Block&)>& report) const {
    const Expr blocks = sequences_ ? sequences_->size() : ceil_div(q_len_, kSearchedRows);
    const auto search_rows = [&](const Expr& index) {
      const Expr plane = cast(trunc_div(index, blocks), DType::I32) & INT32_MAX;
      const Expr sample = trunc_div(plane, heads), h = trunc_rem(plane, heads), rank = trunc_rem(index, blocks);
      const SequenceBlocks::Entry entry =
          sequences_ ? (*sequences_)[rank] : SequenceBlocks::Entry{sample, 0, blocks, {0, q_len_}, {0, kv_len_}};
      const Expr b = entry.sequence, offset = offset_.of(b);
      const Expr first_row = as_position((rank - entry.first) * kSearchedRows);
      const Expr last_row = minimum(first_row + kSearchedRows, entry.queries.length) - 1;
      const Expr keys = kv_lens_ ? as_length(minimum(kv_lens_->at({b}), kv_len_)) : entry.keys.length;

      // Calls `body` with the start of each stretch of `step` keys from `begin` to `end` that is not ruled out.
      const auto narrow = [&](const Expr& begin, const Expr& end, int64_t step, const auto& body) {
        loop(0, ceil_div(minimum(end, keys) - begin, step), [&](const Expr& number) {
          const Expr first = as_position(begin + number * step), last = minimum(first + step, keys) - 1;
          Expr is_possible = true;
          for (const Condition& condition : conditions_) {
            const Interval found = condition.over(
                {{b, b}, {h, h}, {first_row + offset, last_row + offset}, {first, last}, {first_row, last_row}});
            is_possible = is_possible & (found.high == 1);
          }
          when(is_possible, [&] { body(first); });
        });
      };
      const auto evaluate = [&](const Expr& first_key) {
        const Expr row = first_row + row_indices(kSearchedRows), j = first_key + col_indices(kSearchedKeys);
        Expr is_wanted = (row <= last_row) & (j < keys);
        for (const Condition& condition : conditions_)
          is_wanted = is_wanted & condition.at({b, h, row + offset, j, row});
        const Expr places = cast(row_indices(kSearchedRows) * kSearchedKeys + col_indices(kSearchedKeys), DType::I32);
        const Expr place = to_scalar(min(min(where(is_wanted, places, kNoPlace), 1), 0));
        when(place < kNoPlace, [&] {
          report({index, sample, h, entry.queries.origin + first_row, entry.keys.origin + first_key, is_wanted, place});
        });
      };
      constexpr int kGroup = kBlocksInGroup * kSearchedKeys;
      narrow(0, keys, kMaxLength, [&](const Expr&) {
        narrow(0, keys, kGroup, [&](const Expr& group) { narrow(group, group + kGroup, kSearchedKeys, evaluate); });
      });
    };
    grid(blocks * batch * heads, search_rows, {.brief = brief_});
  }

 private:
  const Expr q_len_ = as_length(parameter("q_len", DType::I32)), kv_len_ = as_length(parameter("kv_len", DType::I32));
  OffsetParameter offset_;
  bool brief_;
  std::optional<Ref> kv_lens_;
  std::optional<SequenceBlocks> sequences_;
  std::vector<Condition> conditions_;
};

class SearchCall {
 public:
  SearchCall(const Function& wanted, const std::optional<Function>& also, const Pairs& pairs) : pairs_(pairs) {
    functions_.push_back(wanted);
    if (also) functions_.push_back(*also);
    if (pairs.kv_lens) planes.batch = pairs.kv_lens->shape[0];
    for (const Function& function : functions_) {
      const Planes own = planes_of(function, pairs.extents, pairs.offset);
      planes = {std::max(planes.batch, own.batch), std::max(planes.heads, own.heads)};
    }
    if (pairs.sequences == nullptr) return;
    planes.batch = 1;
    sequence_blocks = pairs.sequences->blocks({.queries = kSearchedRows});
  }

  // The kernel that `kernel_for` gives has a Search's parameters, and then one for each of `results`.
  void run(const std::function<Kernel(const SearchOptions&)>& kernel_for, const std::vector<ArrayView>& results,
           const Stream& stream) const {
    const Extents& extents = pairs_.extents;
    const int64_t most_brief = kMaxBriefSearch / std::max<int64_t>(planes.batch * planes.heads, 1);
    const bool brief = !results[0].device.is_cuda() && !sequence_blocks && extents.q_len * extents.kv_len <= most_brief;
    const bool is_long = std::min(extents.q_len, extents.kv_len) >= kShortestLongSearch;
    launch(kernel_for, is_long ? Effort::Long : brief ? Effort::Brief : Effort::Optimised, results, stream, false);
    if (!is_precompiling()) return;
    for (const Effort effort : {Effort::Brief, Effort::Optimised, Effort::Long})
      launch(kernel_for, effort, results, stream, true);
  }

  Planes planes;
  std::optional<Array> sequence_blocks;

 private:
  void launch(const std::function<Kernel(const SearchOptions&)>& kernel_for, Effort effort,
              const std::vector<ArrayView>& results, const Stream& stream, bool only_compiles) const {
    const Extents& extents = pairs_.extents;
    NamedArguments arguments(12);
    arguments.add("batch", planes.batch)
        .add("heads", planes.heads)
        .add("q_len", extents.q_len)
        .add("kv_len", extents.kv_len);
    arguments.add("q_offset", pairs_.offset.argument())
        .add("kv_lens", pairs_.kv_lens)
        .add("sequences", sequence_blocks);
    std::vector<Array> summaries;
    for (const Function& function : functions_) {
      arguments.add_unnamed(function.captures());
      if (effort != Effort::Long) continue;
      for (const Array& summary : summarise_tables(function, {}, results[0].device, stream))
        arguments.add("", summaries.emplace_back(summary));
    }
    for (const ArrayView& array : results) arguments.add("", array);
    const Kernel kernel = kernel_for({pairs_.offset.dtype(),
                                      dtype_of(pairs_.kv_lens),
                                      effort,
                                      {functions_.begin(), functions_.end()},
                                      sequence_blocks.has_value()});
    only_compiles ? kernel.precompile(arguments.line_up(kernel)) : kernel(arguments.line_up(kernel), stream);
  }

  std::vector<Function> functions_;
  const Pairs& pairs_;
};

// `tokens` and `is_faulty` run along one side of a tile, and `offsets` along the other.
void fill_tokens(const Ref& array, const Expr& b, const Expr& h, const Expr& tokens, const Expr& is_faulty,
                 const Expr& offsets) {
  loop(0, ceil_div(array.size(3), kFilledTogether), [&](const Expr& step) {
    array.set({b, h, tokens, step * kFilledTogether + offsets}, NAN, is_faulty);
  });
}

std::vector<Ref> outputs_like(const std::vector<ArrayType>& arrays) {
  std::vector<Ref> outputs;
  outputs.reserve(arrays.size());
  for (const ArrayType& array : arrays) outputs.push_back(output(array.dtype, std::vector(4, kAnySize)));
  return outputs;
}

void trace_finding(const SearchOptions& options) {
  const Search search(options);
  const Ref first = output(DType::I64, {kAnySize});
  const auto note = [&](const Search::Block& block) {
    const Expr row = block.first_row + trunc_div(block.place, kSearchedKeys);
    first.set({block.index}, row * kMaxLength + block.first_key + trunc_rem(block.place, kSearchedKeys),
              first.at({block.index}) == kNoPair);
  };
  search.trace(note);
}

void trace_filling(const SearchOptions& options, const std::vector<ArrayType>& by_query,
                   const std::vector<ArrayType>& by_key) {
  const Search search(options);
  const std::vector<Ref> of_queries = outputs_like(by_query), of_keys = outputs_like(by_key);
  const Expr batch = of_queries[0].size(0), heads = of_queries[0].size(1);
  const auto fill = [&](const Search::Block& block) {
    const Expr count = cast(block.is_wanted, DType::I32);
    const Expr faulty_rows = max(count, 1) != 0, faulty_keys = max(count, 0) != 0;
    loop(block.b, where(search.batch == 1, batch, block.b + 1), [&](const Expr& b) {
      loop(block.h, where(search.heads == 1, heads, block.h + 1), [&](const Expr& h) {
        for (const Ref& array : of_queries)
          fill_tokens(array, b, h, block.first_row + row_indices(kSearchedRows), faulty_rows,
                      col_indices(kFilledTogether));
        for (const Ref& array : of_keys)
          fill_tokens(array, b, trunc_div(h, trunc_div(heads, array.size(1))),
                      block.first_key + col_indices(kSearchedKeys), faulty_keys, row_indices(kFilledTogether));
      });
    });
  };
  search.trace(fill);
}

}  // namespace

std::optional<Pair> find_pair(const Function& wanted, const std::optional<Function>& also, const Pairs& pairs) {
  const SearchCall call(wanted, also, pairs);
  const int64_t blocks =
      call.sequence_blocks ? call.sequence_blocks->shape[0] : ceil_div(pairs.extents.q_len, kSearchedRows);
  std::vector<int64_t> firsts(call.planes.batch * call.planes.heads * blocks, kNoPair);  // row * kMaxLength + key
  call.run([](const SearchOptions& options) { return cached_kernel("find_strays", trace_finding, options); },
           {{firsts.data(), DType::I64, {std::ssize(firsts)}}}, {});
  const auto found = std::ranges::find_if(firsts, [](int64_t pair) { return pair != kNoPair; });
  if (found == firsts.end()) return {};
  const int64_t plane = (found - firsts.begin()) / blocks;
  return within_sequence(
      {plane / call.planes.heads, plane % call.planes.heads, *found / kMaxLength, *found % kMaxLength},
      pairs.sequences);
}

Pair within_sequence(const Pair& pair, const Sequences* sequences) {
  if (sequences == nullptr) return pair;
  int64_t b = 0;
  while (b + 1 < sequences->count() && sequences->queries.origin(b + 1) <= pair.row) ++b;
  return {b, pair.h, pair.row - sequences->queries.origin(b),
          std::max<int64_t>(pair.key - sequences->keys.origin(b), 0)};
}

Pair in_arrays(const Pair& pair, const Sequences* sequences) {
  if (sequences == nullptr) return pair;
  return {0, pair.h, pair.row + sequences->queries.origin(pair.b), pair.key + sequences->keys.origin(pair.b)};
}

void fill_pairs_with_nan(const Function& wanted, const Pairs& pairs, const std::vector<ArrayView>& by_query,
                         const std::vector<ArrayView>& by_key, const Stream& stream) {
  std::vector<ArrayView> results = by_query;
  results.insert(results.end(), by_key.begin(), by_key.end());
  const auto kernel_for = [&](const SearchOptions& options) {
    return cached_kernel("mark_strays", trace_filling, options,
                         std::vector<ArrayType>(by_query.begin(), by_query.end()),
                         std::vector<ArrayType>(by_key.begin(), by_key.end()));
  };
  SearchCall(moved_to(by_query[0].device, wanted, stream), {}, pairs).run(kernel_for, results, stream);
}

}  // namespace zellige::masking
