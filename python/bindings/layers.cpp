#include "zellige/layers.h"

#include "bindings.h"

namespace zellige::python {

void bind_layers(nb::module_& module) {
  using In = const Array&;
  using Maybe = const std::optional<Array>&;
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::Silu)
      .value("gelu", Activation::Gelu)
      .value("gelu_tanh", Activation::GeluTanh);
  module.def(
      "linear",
      [](In out, In x, In weight, Maybe bias, const Stream& stream) {
        apply_linear_into(out, x, weight, bias, stream);
      },
      WithoutGil());
  module.def(
      "linear_backward",
      [](Maybe of_x, Maybe of_weight, In x, In weight, In cotangent, const Stream& stream) {
        apply_linear_backward_into({of_x, of_weight}, cotangent, x, weight, stream);
      },
      WithoutGil());
  module.def(
      "gated_activation",
      [](In out, In gate, In up, Activation activation, const Stream& stream) {
        gated_activation_into(out, gate, up, activation, stream);
      },
      WithoutGil());
  module.def(
      "gated_activation_backward",
      [](In of_gate, In of_up, In gate, In up, In cotangent, Activation activation, const Stream& stream) {
        gated_activation_backward_into(of_gate, of_up, cotangent, gate, up, activation, stream);
      },
      WithoutGil());
  module.def(
      "rotate_halves",
      [](In out, In x, In cos, In sin, bool is_backward, const Stream& stream) {
        rotate_halves_into(out, x, cos, sin, is_backward, stream);
      },
      WithoutGil());
}

}  // namespace zellige::python
