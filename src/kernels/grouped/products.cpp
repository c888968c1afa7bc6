#include "grouped/products.h"

#include <cmath>

#include "grouped/schedule.h"
#include "linear/product.h"

namespace zellige::grouped {
namespace {

using namespace lang;
using linear::ProductSchedule;

// Each group's blocks of rows take consecutive slots, and up to one slot after them stays idle. So the slots need no
// table, and their number no wait.
Expr first_slot(const Bounds& bounds, const Expr& group, int height) {
  return trunc_div(bounds.start(group), height) + group;
}

// A binary search.
Expr owner_of(const Bounds& bounds, const Expr& slot, int height) {
  Var low(constant(0, DType::I64)), high(bounds.count());
  loop_while([&] { return high - low > 1; },
             [&] {
               const Expr middle = trunc_div(low + high, 2), is_past = first_slot(bounds, middle, height) > slot;
               low = where(is_past, low, middle);
               high = where(is_past, middle, high);
             });
  return low;
}

// It takes the groups of `least` to `most` rows. If those `are_short`, each has one block, and so one slot.
void trace_rows(DType out_dtype, DType x_dtype, DType w_dtype, const ProductSchedule& tile, bool are_short) {
  const Ref out = output("out", out_dtype, {kAnySize, kAnySize}), x = input("x", x_dtype, {kAnySize, kAnySize}),
            w = input("w", w_dtype, {kAnySize, kAnySize, kAnySize});
  const Bounds bounds;
  const Expr least = parameter("least", DType::I64), most = parameter("most", DType::I64);
  const Expr slots = are_short ? w.size(0) : w.size(0) + trunc_div(x.size(0), tile.rows);
  const auto one_block = [&](const std::vector<TileRange>& at) {
    const Expr slot = at[0].start, col = at[1].start;
    const Expr group = are_short ? slot : owner_of(bounds, slot, tile.rows), size = bounds.size(group);
    const Expr offset = are_short ? Expr(0) : (slot - first_slot(bounds, group, tile.rows)) * tile.rows;
    when((size >= least) & (size <= most) & (offset < size), [&] {
      const Expr row = bounds.start(group) + offset;
      const Index own = rows(row, tile.rows, size - offset);
      Var sum(full(tile.rows, tile.cols, 0.0F));
      // Rows do not mix, so those of the next group may come along.
      linear::add_product(sum, {x, {}, row}, {w, {group}, col}, tile.depth);
      out.store({own, cols(col, tile.cols)}, sum);
    });
  };
  grid({tiled(slots, 1), tiled(out.size(1), tile.cols)}, one_block, tile.grid);
}

void trace_outer_products(DType out_dtype, DType x_dtype, DType y_dtype, const ProductSchedule& tile) {
  const Ref out = output("out", out_dtype, {kAnySize, kAnySize, kAnySize}),
            x = input("x", x_dtype, {kAnySize, kAnySize}), y = input("y", y_dtype, {kAnySize, kAnySize});
  const Bounds bounds;
  const auto one_block = [&](const std::vector<TileRange>& at) {
    const Expr group = at[0].start, start = bounds.start(group), size = bounds.size(group);
    Var sum(full(tile.rows, tile.cols, where(bounds.is_faulty(), NAN, 0.0F)));
    loop(0, ceil_div(size, tile.depth), [&](const Expr& step) {
      const Index own = rows(start + step * tile.depth, tile.depth, size - step * tile.depth);
      const Expr left = whole(x.load({own, cols(at[1].start, tile.rows)}));
      sum = dot(transpose(left), whole(y.load({own, cols(at[2].start, tile.cols)})), sum);
    });
    out.store({group, rows(at[1].start, tile.rows), cols(at[2].start, tile.cols)}, sum);
  };
  grid({tiled(out.size(0), 1), tiled(out.size(1), tile.rows), tiled(out.size(2), tile.cols)}, one_block, tile.grid);
}

}  // namespace

void multiply_rows(const Groups& groups, const ArrayView& out, const ArrayView& x, const ArrayView& w) {
  if (out.size() == 0) return;
  groups.fill_unowned_rows(out);
  if (groups.count == 0) return;
  const linear::ProductShape shape{groups.count, groups.rows, w.shape[2],        w.shape[1],       x.dtype,
                                   w.dtype,      out.dtype,   x.strides[1] == 1, w.strides[1] == 1};
  int64_t least = 1;
  for (const auto& [most, tile] : size_classes(groups.site, shape)) {
    if (groups.may_have(least, most)) {
      NamedArguments arguments;
      arguments.add("out", out).add("x", x).add("w", w).add("bounds", groups.bounds);
      arguments.add("least", least).add("most", most);
      groups.site.run(cached_kernel("grouped_matmul", trace_rows, out.dtype, x.dtype, w.dtype, tile, most <= tile.rows),
                      arguments);
    }
    least = most + 1;
  }
}

void sum_outer_products(const Groups& groups, const ArrayView& out, const ArrayView& x, const ArrayView& y) {
  if (out.size() == 0) return;
  const linear::ProductShape shape{groups.count, x.shape[1], y.shape[1],        groups.rows,      x.dtype,
                                   y.dtype,      out.dtype,  x.strides[0] == 1, y.strides[0] == 1};
  NamedArguments arguments;
  arguments.add("out", out).add("x", x).add("y", y).add("bounds", groups.bounds);
  groups.site.run(cached_kernel("grouped_outer_products", trace_outer_products, out.dtype, x.dtype, y.dtype,
                                outer_product_tile(groups.site, shape)),
                  arguments);
}

}  // namespace zellige::grouped
