#include "zellige/recurrent.h"

#include <nanobind/stl/array.h>

#include <array>
#include <optional>

#include "bindings.h"

namespace zellige::python {
namespace {

template <size_t Count>
using Arrays = std::array<std::optional<Array>, Count>;

// Each call takes out and the final state, and the layer's arrays followed by the initial state and cu_seqlens. Given
// gradients, in the same order but for cu_seqlens, it is the backward pass, and the first two are cotangents.
using Pair = std::array<Array, 2>;

void delta_rule(const Pair& pair, const Arrays<7>& arrays, const std::optional<Arrays<6>>& gradients,
                const Stream& stream, std::optional<double> scale, bool normalize_qk) {
  const auto& [q, k, v, g, beta, state, cu_seqlens] = arrays;
  const DeltaRuleInputs inputs{q.value(), k.value(), v.value(), g.value(), beta.value(), scale, normalize_qk};
  const RecurrentOptions options{state, cu_seqlens, stream};
  if (!gradients) return gated_delta_rule_into({pair[0], pair[1]}, inputs, options);
  const auto& d = *gradients;
  gated_delta_rule_backward_into({d[0], d[1], d[2], d[3], d[4], d[5]}, {pair[0], pair[1]}, inputs, options);
}

template <auto forward, auto backward>
void mamba(const Pair& pair, const Arrays<10>& arrays, const std::optional<Arrays<9>>& gradients, const Stream& stream,
           bool dt_softplus, double low, double high) {
  const auto& [x, dt, a, b, c, skip, z, dt_bias, state, cu_seqlens] = arrays;
  const MambaInputs inputs{x.value(), dt.value(), a.value(), b.value(),   c.value(),
                           skip,      z,          dt_bias,   dt_softplus, {low, high}};
  const RecurrentOptions options{state, cu_seqlens, stream};
  if (!gradients) return forward({pair[0], pair[1]}, inputs, options);
  const auto& d = *gradients;
  backward({d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7], d[8]}, {pair[0], pair[1]}, inputs, options);
}

void convolution(const Pair& pair, const Arrays<5>& arrays, const std::optional<Arrays<4>>& gradients,
                 const Stream& stream, bool silu, int64_t dilation) {
  const auto& [x, weight, bias, state, cu_seqlens] = arrays;
  const ConvolutionInputs inputs{x.value(), weight.value(), bias, silu, dilation};
  const RecurrentOptions options{state, cu_seqlens, stream};
  if (!gradients) return causal_conv1d_into({pair[0], pair[1]}, inputs, options);
  const auto& d = *gradients;
  causal_conv1d_backward_into({d[0], d[1], d[2], d[3]}, {pair[0], pair[1]}, inputs, options);
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  module.def("gated_delta_rule", delta_rule, WithoutGil());
  module.def("selective_scan", mamba<selective_scan_into, selective_scan_backward_into>, WithoutGil());
  module.def("ssd", mamba<ssd_into, ssd_backward_into>, WithoutGil());
  module.def("causal_conv1d", convolution, WithoutGil());
}

}  // namespace zellige::python
