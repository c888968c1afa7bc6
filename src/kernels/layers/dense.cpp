// A linear layer is a product with a view of its weights.
#include "linear/checks.h"
#include "zellige/layers.h"
#include "zellige/linear.h"

namespace zellige {
namespace {

linear::Checks checked_layer(const ArrayView& x, const ArrayView& weight) {
  linear::Checks checks("linear", "x", x);
  checks.input("weight", weight);
  if (x.rank == 0 || weight.rank != 2 || x.shape[x.rank - 1] != weight.shape[1])
    checks.refuse("x must be [..., in] and weight [out, in], but they are ", to_string(x), " and ", to_string(weight));
  return checks;
}

}  // namespace

Array apply_linear(const ArrayView& x, const ArrayView& weight, const std::optional<ArrayView>& bias,
                   const Stream& stream) {
  checked_layer(x, weight);
  const ArrayView factor = weight.swap_axes(0, 1);
  Array out = Array::empty(matmul_dtype(x, factor, {bias}), matmul_shape(x, factor), x.device, stream);
  apply_linear_into(out, x, weight, bias, stream);
  return out;
}

void apply_linear_into(const ArrayView& out, const ArrayView& x, const ArrayView& weight,
                       const std::optional<ArrayView>& bias, const Stream& stream) {
  linear::Checks checks = checked_layer(x, weight);
  if (bias) checks.input("bias", bias, {weight.shape[0]});
  matmul_into(out, x, weight.swap_axes(0, 1), {bias, out.dtype, stream});
}

void apply_linear_backward_into(const LinearGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                                const ArrayView& weight, const Stream& stream) {
  checked_layer(x, weight).gradient("weight", gradients.weight, weight);
  if (gradients.x) matmul_into(*gradients.x, cotangent, weight, {.stream = stream});
  if (!gradients.weight) return;
  // cotangent^T @ x is also the gradient of b in `cotangent @ b`, for the cotangent x. So it is written row by row.
  matmul_backward_into({.b = gradients.weight}, x, cotangent, weight, stream);
}

}  // namespace zellige
