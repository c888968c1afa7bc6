#include "zellige/linear.h"

#include <nanobind/stl/array.h>

#include <array>
#include <optional>

#include "bindings.h"
#include "zellige/grouped.h"

namespace zellige::python {
namespace {

using Optional = std::optional<Array>;
template <size_t Count>
using Optionals = std::array<Optional, Count>;

void matmul(const Array& out, const Array& a, const Array& b, const Optional& acc, const Stream& stream) {
  matmul_into(out, a, b, {acc, out.dtype, stream});
}

void matmul_backward(const Optionals<2>& gradients, const Array& cotangent, const Array& a, const Array& b,
                     const Stream& stream) {
  matmul_backward_into({gradients[0], gradients[1]}, cotangent, a, b, stream);
}

void grouped(const Array& out, const Array& x, const Array& w, const Array& sizes, const Stream& stream) {
  grouped_matmul_into(out, x, w, sizes, stream);
}

void grouped_backward(const Optionals<2>& gradients, const Array& cotangent, const Array& x, const Array& w,
                      const Array& sizes, const Stream& stream) {
  grouped_matmul_backward_into({gradients[0], gradients[1]}, cotangent, x, w, sizes, stream);
}

// The inputs of all three norms are x, w, weight and bias. Only matmul_layer_norm has `w`.
void norm(const Optionals<3>& results, const Optionals<4>& inputs, bool centres, double eps, const Stream& stream) {
  const auto& [out, rstd, mean] = results;
  const auto& [x, w, weight, bias] = inputs;
  const NormOutputs outputs{out.value(), mean, rstd};
  const NormOptions options{.weight = weight, .bias = bias, .eps = eps, .stream = stream};
  if (w) return matmul_layer_norm_into(outputs, x.value(), *w, options);
  (centres ? layer_norm_into : rms_norm_into)(outputs, x.value(), options);
}

void norm_backward(const Optionals<4>& gradients, const Array& cotangent, const Optional& mean, const Array& rstd,
                   const Optionals<4>& inputs, double eps, const Stream& stream) {
  const auto& [x, w, weight, bias] = inputs;
  const NormGradientViews views{gradients[0], gradients[1], gradients[2], gradients[3]};
  const NormOptions options{.weight = weight, .bias = bias, .eps = eps, .stream = stream};
  if (w) return matmul_layer_norm_backward_into(views, cotangent, x.value(), *w, mean.value(), rstd, options);
  if (mean) return layer_norm_backward_into(views, cotangent, x.value(), *mean, rstd, options);
  rms_norm_backward_into(views, cotangent, x.value(), rstd, options);
}

}  // namespace

void bind_linear(nb::module_& module) {
  module.def("matmul", matmul, WithoutGil());
  module.def("matmul_backward", matmul_backward, WithoutGil());
  module.def("grouped_matmul", grouped, WithoutGil());
  module.def("grouped_matmul_backward", grouped_backward, WithoutGil());
  module.def("norm", norm, WithoutGil());
  module.def("norm_backward", norm_backward, WithoutGil());
}

}  // namespace zellige::python
