#include <algorithm>
#include <cmath>

#include "paged/attend.h"
#include "paged/batch.h"
#include "zellige/signature.h"
#include "zellige/support.h"

namespace zellige::paged {
namespace {

using namespace lang;

constexpr int kPlannedTogether = 64;
constexpr int kTileElements = 2048;
constexpr int kCpuRowsTogether = 16, kGpuRowsTogether = 512;
constexpr int kMostScanned = 1024;  // tokens
constexpr int kClaimsPerToken = 8;
constexpr int kNoSlot = -1, kContested = -1;

// The new keys or the new values.
struct Source {
  ArrayView tokens;
  double scale;
};

struct AppendOptions {
  DType cache_dtype, first_dtype;
  std::optional<DType> second_dtype;  // if the array holds both keys and values
  int64_t page_size;
  int width, heads_together, rows_together;
  bool may_collide;  // unless the host has looked
  bool operator==(const AppendOptions&) const = default;
};

// One outlier would otherwise become NaN or infinity, and spoil every later query.
Expr saturated(const Expr& x, DType dtype) {
  if (!is_float8(dtype)) return x;
  const double largest = dtype == DType::F8E4M3 ? 448 : 57344;
  return clamp(x, -largest, largest);
}

// The first row from `begin` up to `end`, other than `row`, that has its slot; or else `end`.
Expr first_rival(const Ref& slots, const Expr& row, const Expr& begin, const Expr& end, int together) {
  const Expr slot = slots.at({row});
  Var found(full(1, together, end));
  loop(0, ceil_div(end - begin, together), [&](const Expr& step) {
    const Expr other = cast(begin + step * together + col_indices(together), DType::I32);
    found = minimum(found, where((other != row) & (slots.at({other}) == slot), other, end));
  });
  return to_scalar(min(found, 1));
}

// Where tokens that share a slot differ, the cache gets NaN. In a small batch, each token scans the slots of all, which
// takes no further launch. In a large one each claims an entry of a hash table, and if that is contested, reads back
// what it stored.
void trace_append(const AppendOptions& options) {
  const int64_t page_size = options.page_size;
  const int width = options.width, heads_together = options.heads_together, together = options.rows_together;
  const int parts = options.second_dtype ? 2 : 1;
  const Ref cache = output("cache", options.cache_dtype, {kAnySize, page_size, kAnySize, parts, width});
  std::vector<Ref> sources = {input("first", options.first_dtype, {kAnySize, kAnySize, width})};
  if (options.second_dtype) sources.push_back(input("second", *options.second_dtype, {kAnySize, kAnySize, width}));
  const Expr scales[] = {parameter("first_scale", DType::F32), parameter("second_scale", DType::F32)};
  const Expr tokens = sources[0].size(0);
  const Expr scans = (tokens <= kMostScanned) & options.may_collide, hashes = !scans & options.may_collide;
  const Batch batch(tokens, 0);
  const Ref slots = scratch(DType::I64, {tokens});  // counted through all the pages
  const Ref claims = scratch(DType::I32, {where(hashes, tokens * kClaimsPerToken, 0) + 1});
  const auto claim_of = [&](const Expr& slot) { return trunc_rem(slot, claims.size(0)); };

  const auto find_slots = [&](const Sequence& sequence) {
    const Expr is_faulty = batch.is_faulty(sequence, cache.size(0), page_size, 1);
    loop(0, ceil_div(minimum(sequence.q_len, tokens), together), [&](const Expr& step) {
      const Expr token = cast(step * together + col_indices(together), DType::I32);
      const Expr row = sequence.first_row + token, position = sequence.first_position() + token;
      const Expr page = batch.page_indices().at({sequence.number, trunc_div(position, page_size)});
      const Expr slot = where(is_faulty, kNoSlot, cast(page, DType::I64) * page_size + trunc_rem(position, page_size));
      slots.set({row}, slot, token < sequence.q_len);
      when(hashes & !is_faulty, [&] { claims.set({claim_of(slot)}, row, token < sequence.q_len); });
    });
  };
  batch.plan(
      kPlannedTogether, [](const Sequence&) { return std::vector<Expr>(); }, find_slots);

  // Each index takes some heads of one token.
  const auto for_tokens = [&](const Expr& count, const auto& body) {
    grid({tiled(count, 1), tiled(cache.size(2), heads_together)}, [&](const std::vector<TileRange>& at) {
      const Expr row = cast(at[0].start, DType::I32), slot = slots.at({row});
      when((row >= batch.first_row()) & (row < batch.end_row()) & (slot != kNoSlot),
           [&] { body(row, slot, at[1].start); });
    });
  };
  const auto as_stored = [&](int which, const Expr& row, const Expr& first_head) {
    const Expr tile = cast(sources[which].load({row, rows(first_head, heads_together), cols(0, width)}), DType::F32);
    return cast(cast(saturated(tile / scales[which], cache.dtype()), cache.dtype()), DType::F32);
  };

  for_tokens(tokens, [&](const Expr& row, const Expr& slot, const Expr& first_head) {
    const Expr end = batch.end_row();
    const auto store = [&](int which, const Expr& tile) {
      cache.store({trunc_div(slot, page_size), trunc_rem(slot, page_size), rows(first_head, heads_together), which,
                   cols(0, width)},
                  tile);
    };
    Var rival(end);
    when(scans, [&] { rival = first_rival(slots, row, batch.first_row(), end, together); });
    when(hashes, [&] { claims.set({claim_of(slot)}, kContested, claims.at({claim_of(slot)}) != row); });
    when(rival == end, [&] {
      for (int which = 0; which < parts; ++which) store(which, as_stored(which, row, first_head));
    });
    if (!options.may_collide) return;
    when((rival > row) & (rival < end), [&] {  // the first stores for all
      for (int which = 0; which < parts; ++which) {
        Var agreed(whole(as_stored(which, row, first_head)));
        loop(rival, end, [&](const Expr& other) {
          when(slots.at({other}) == slot,
               [&] { agreed = where(whole(as_stored(which, other, first_head)) == agreed, agreed, NAN); });
        });
        store(which, agreed);
      }
    });
  });
  if (!options.may_collide) return;

  // Whichever token an element came from, any that differs from it sees so.
  for_tokens(where(hashes, tokens, 0), [&](const Expr& row, const Expr& slot, const Expr& first_head) {
    when(claims.at({claim_of(slot)}) == kContested, [&] {
      for (int which = 0; which < parts; ++which) {
        const std::vector<Expr> place{trunc_div(slot, page_size), trunc_rem(slot, page_size),
                                      first_head + row_indices(heads_together), which, col_indices(width)};
        cache.set(place, NAN, cast(cache.at(place), DType::F32) != whole(as_stored(which, row, first_head)));
      }
    });
  });
}

// One or two sources go to one array, in which they take turns along the heads.
void append_to(const linear::Site& site, const ArrayView& pages, const Source& first,
               const std::optional<Source>& second, const PagedBatch& batch) {
  const int parts = second ? 2 : 1;
  ArrayView cache = pages.insert_axis(3);
  cache.shape[2] /= parts;
  cache.shape[3] = parts;
  cache.strides[3] = cache.strides[2];
  cache.strides[2] *= parts;
  const int width = static_cast<int>(pages.shape[3]);
  const int together = static_cast<int>(std::min<int64_t>(kTileElements / width, cache.shape[2]));
  // A host that precompiles for a GPU runs its kernel.
  const AppendOptions options{cache.dtype,
                              first.tokens.dtype,
                              second ? std::optional(second->tokens.dtype) : std::nullopt,
                              cache.shape[1],
                              width,
                              together,
                              site.is_cpu() ? kCpuRowsTogether : kGpuRowsTogether,
                              !pages.device.is_cpu() || !site.is_cpu()};

  NamedArguments arguments(10);
  arguments.add("cache", cache).add("first", first.tokens);
  if (second) arguments.add("second", second->tokens);
  arguments.add("first_scale", first.scale).add("second_scale", second.value_or(first).scale);
  Batch::add_arguments(batch, arguments);
  site.run(cached_kernel("append_kv", trace_append, options), arguments);
}

}  // namespace

// Separate arrays may share memory, which those that one kernel writes may not.
void run_append(const linear::Site& site, const ArrayView& k, const ArrayView& v, const PagedCache& cache,
                const PagedBatch& batch, const CacheScales& scales) {
  const Source keys{k, scales.k}, values{v, scales.v};
  if (!cache.value_pages) return append_to(site, cache.pages, keys, values, batch);
  append_to(site, cache.pages, keys, {}, batch);
  append_to(site, *cache.value_pages, values, {}, batch);
}

}  // namespace zellige::paged
