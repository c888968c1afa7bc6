#include <algorithm>

#include "paged/attend.h"
#include "paged/batch.h"
#include "zellige/support.h"

namespace zellige::paged {
namespace {

using namespace lang;

constexpr int kPlannedTogether = 64;
constexpr int kTileElements = 2048;
constexpr int kTokens = 0;  // the one kind of work

// One outlier would otherwise become NaN or infinity, and spoil every later query.
Expr saturated(const Expr& x, DType dtype) {
  if (!is_float8(dtype)) return x;
  const double largest = dtype == DType::F8E4M3 ? 448 : 57344;
  return clamp(x, -largest, largest);
}

// Each index takes some heads of one token.
void trace_append(DType cache_dtype, DType k_dtype, DType v_dtype, int64_t page_size, int width, int heads_together) {
  const Ref cache = output(cache_dtype, {kAnySize, page_size, kAnySize, 2, width});
  const Ref sources[] = {input(k_dtype, {kAnySize, kAnySize, width}), input(v_dtype, {kAnySize, kAnySize, width})};
  const Expr scales[] = {parameter(DType::F32), parameter(DType::F32)};
  const Batch batch(sources[0].size(0), 1);
  const Ref is_faulty = scratch(DType::I32, {batch.page_indices().size(0)});
  batch.plan(
      kPlannedTogether, [](const Sequence& sequence) { return std::vector{sequence.q_len}; },
      [&](const Sequence& sequence) {
        is_faulty.set({sequence.number}, cast(batch.is_faulty(sequence, cache.size(0), page_size, 1), DType::I32));
      });

  const Expr tiles = ceil_div(cache.size(2), heads_together);
  grid(sources[0].size(0) * tiles, [&](const Expr& index) {
    const Expr number = trunc_div(index, tiles);
    when(number < batch.total(kTokens), [&] {
      const Sequence sequence = batch.owner(kTokens, number);
      const Expr token = number - batch.before(kTokens, sequence), position = sequence.first_position() + token;
      const Expr listed = batch.page_indices().at({sequence.number, trunc_div(position, page_size)});
      const Expr page = where(is_faulty.at({sequence.number}) != 0, -1, listed);
      const Index heads = rows(trunc_rem(index, tiles) * heads_together, heads_together);
      for (const int which : {0, 1}) {
        const Expr tile = cast(sources[which].load({sequence.first_row + token, heads, cols(0, width)}), DType::F32);
        cache.store({page, trunc_rem(position, page_size), heads, which, cols(0, width)},
                    saturated(tile / scales[which], cache.dtype()));
      }
    });
  });
}

}  // namespace

void run_append(const linear::Site& site, const ArrayView& k, const ArrayView& v, const ArrayView& kv_pages,
                const PagedBatch& batch, const CacheScales& scales) {
  ArrayView pairs = kv_pages.insert_axis(3);
  pairs.shape[2] /= 2;
  pairs.shape[3] = 2;
  pairs.strides[3] = pairs.strides[2];
  pairs.strides[2] *= 2;
  const int width = static_cast<int>(k.shape[2]);
  const int together = static_cast<int>(std::min<int64_t>(kTileElements / width, k.shape[1]));

  std::vector<Argument> arguments{pairs, k, v, scales.k, scales.v};
  for (const Argument& argument : Batch::arguments(batch)) arguments.push_back(argument);
  site.launch(cached_kernel("append_kv", trace_append, pairs.dtype, k.dtype, v.dtype, pairs.shape[1], width, together),
              arguments);
}

}  // namespace zellige::paged
