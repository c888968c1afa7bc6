#include "recurrent/finish.h"

#include <cmath>

#include "linear/axes.h"

namespace zellige::recurrent {
namespace {

using namespace lang;

constexpr int kAddedTogether = 1024, kFilledTogether = 128, kTokensOfIndex = 32;

void trace_adding(DType dtype) {
  const Ref total = output("total", dtype, std::vector(4, kAnySize));
  const Ref parts = input("parts", DType::F32, std::vector(5, kAnySize));
  const auto one_run = [&](const std::vector<TileRange>& at) {
    const Index run = cols(at[3].start, kAddedTogether);
    Var so_far(full(1, kAddedTogether, 0.0F));
    loop(0, parts.size(4), [&](const Expr& part) {
      so_far += whole(parts.load({at[0].start, at[1].start, at[2].start, run, part}));
    });
    total.store({at[0].start, at[1].start, at[2].start, run}, so_far);
  };
  grid(
      {tiled(total.size(0), 1), tiled(total.size(1), 1), tiled(total.size(2), 1), tiled(total.size(3), kAddedTogether)},
      one_run);
}

void trace_owned(DType dtype) {
  const Ref table = input("cu_seqlens", dtype, {kAnySize}), owned = output("owned", DType::I64, {2});
  const Expr length = parameter("length", DType::I64);
  const auto scan = [&](const Expr&) {
    Var is_faulty(false);
    loop(tiled(table.size(0), kFilledTogether), [&](const TileRange& r) {
      const Expr entries = table.load({cols(r)}), before = table.load({cols(r - 1)});
      const Expr faults = cast((entries < before) | (cast(entries, DType::I64) > length), DType::I32);
      is_faulty = is_faulty | (to_scalar(max(faults, 1)) > 0);
    });
    owned.set({0}, where(is_faulty, -1, cast(table.at({0}), DType::I64)));
    owned.set({1}, where(is_faulty, -1, cast(table.at({table.size(0) - 1}), DType::I64)));
  };
  grid(1, scan, {.brief = true});
}

void trace_filling(DType dtype) {
  const Ref array = output("array", dtype, std::vector(4, kAnySize)), owned = input("owned", DType::I64, {2});
  const Expr has_tokens = parameter("has_tokens", DType::Bool);
  grid({tiled(array.size(0), 1), tiled(array.size(1), kTokensOfIndex)}, [&](const std::vector<TileRange>& at) {
    const Expr begin = owned.at({0}), end = owned.at({1}), is_faulty = begin < 0;
    const Expr value = where(is_faulty, constant(NAN, DType::F32), constant(0, DType::F32));
    loop(at[1].start, at[1].stop(), [&](const Expr& t) {
      const Expr is_stray = is_faulty | (has_tokens & ((t < begin) | (t >= end)));
      loop(0, where(is_stray, array.size(2), 0), [&](const Expr& h) {
        loop(tiled(array.size(3), kFilledTogether), [&](const TileRange& r) {
          array.store({at[0].start, t, h, cols(r)}, value);
        });
      });
    });
  });
}

}  // namespace

void add_up(const linear::Site& site, ArrayView total, ArrayView parts) {
  if (total.size() == 0) return;
  for (int axis = 0; axis < total.rank; ++axis) parts = parts.swap_axes(axis, axis + 1);
  linear::fold_leading_axes({&total, &parts}, total.rank);
  NamedArguments arguments;
  arguments.add("total", linear::with_rank(total, 4)).add("parts", linear::with_rank(parts, 5));
  site.run(cached_kernel("add_up_parts", trace_adding, total.dtype), arguments);
}

Strays::Strays(const linear::Site& site, const ArrayView& cu_seqlens, int64_t length)
    : site_(site), owned_(site.scratch(DType::I64, {2})) {
  NamedArguments arguments;
  arguments.add("cu_seqlens", cu_seqlens).add("owned", owned_).add("length", length);
  site.run(cached_kernel("find_owned_tokens", trace_owned, cu_seqlens.dtype), arguments);
}

void Strays::fill(ArrayView array, bool has_tokens) const {
  if (array.size() == 0) return;
  if (has_tokens && array.rank == 3) array = array.insert_axis(2);
  NamedArguments arguments;
  arguments.add("array", linear::with_rank(array, 4)).add("owned", owned_).add("has_tokens", int64_t{has_tokens});
  site_.run(cached_kernel("fill_stray_tokens", trace_filling, array.dtype), arguments);
}

}  // namespace zellige::recurrent
