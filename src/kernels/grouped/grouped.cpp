// The public calls, and their checks.
#include "zellige/grouped.h"

#include "grouped/products.h"

namespace zellige {
namespace {

linear::Checks checked_operands(const ArrayView& x, const ArrayView& w, const ArrayView& sizes) {
  linear::Checks checks("grouped_matmul", "x", x);
  checks.input("w", w);
  if (x.rank != 2 || w.rank != 3 || sizes.rank != 1 || x.shape[1] != w.shape[1] || sizes.shape[0] != w.shape[0]) {
    checks.refuse("x must be [T, K], w [G, K, N] and group_sizes [G], but they are ", to_string(x), ", ", to_string(w),
                  " and ", to_string(sizes));
  }
  if (sizes.dtype != DType::I32 && sizes.dtype != DType::I64)
    checks.refuse<TypeError>("group_sizes must be int32 or int64, not ", name_of(sizes.dtype), "; cast it");
  if (sizes.device != x.device) {
    checks.refuse("group_sizes is on ", to_string(sizes.device), ", but x is on ", to_string(x.device),
                  "; move them to one device");
  }
  return checks;
}

}  // namespace

Array grouped_matmul(const ArrayView& x, const ArrayView& w, const ArrayView& group_sizes, const Stream& stream) {
  checked_operands(x, w, group_sizes);
  Array out = Array::empty(x.dtype == w.dtype ? x.dtype : DType::F32, {x.shape[0], w.shape[2]}, x.device, stream);
  grouped_matmul_into(out, x, w, group_sizes, stream);
  return out;
}

void grouped_matmul_into(const ArrayView& out, const ArrayView& x, const ArrayView& w, const ArrayView& group_sizes,
                         const Stream& stream) {
  linear::Checks checks = checked_operands(x, w, group_sizes);
  checks.output("out", out, {x.shape[0], w.shape[2]}, out.dtype);
  const linear::Site site(x.device, stream);
  multiply_rows(grouped::Groups(site, checks, group_sizes, x.shape[0]), out, x, w);
}

void grouped_matmul_backward_into(const GroupedGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                                  const ArrayView& w, const ArrayView& group_sizes, const Stream& stream) {
  linear::Checks checks = checked_operands(x, w, group_sizes);
  checks.input("the cotangent", cotangent, {x.shape[0], w.shape[2]});
  checks.gradient("x", gradients.x, x);
  checks.gradient("w", gradients.w, w);
  const linear::Site site(x.device, stream);
  const grouped::Groups groups(site, checks, group_sizes, x.shape[0]);
  if (gradients.x) multiply_rows(groups, *gradients.x, cotangent, w.swap_axes(1, 2));
  if (gradients.w) sum_outer_products(groups, *gradients.w, x, cotangent);
}

}  // namespace zellige
