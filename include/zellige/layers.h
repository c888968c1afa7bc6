// The layers of a model that lie around its attention, with their backward passes. zellige/linear.h has the rules for
// the arrays. A gradient has the shape and dtype of what it is the gradient of, and one left out is not computed.
#pragma once

#include <cstdint>
#include <optional>

#include "zellige/array.h"

namespace zellige {

// x @ weight^T + bias, for x [..., in], weight [out, in] and bias [out]. The result is [..., out], and `out` may have
// any of the three dtypes.
Array apply_linear(const ArrayView& x, const ArrayView& weight, const std::optional<ArrayView>& bias = {},
                   const Stream& stream = {});
void apply_linear_into(const ArrayView& out, const ArrayView& x, const ArrayView& weight,
                       const std::optional<ArrayView>& bias = {}, const Stream& stream = {});

// That of the bias is the cotangent, summed over its leading axes.
struct LinearGradientViews {
  std::optional<ArrayView> x, weight;
};
void apply_linear_backward_into(const LinearGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                                const ArrayView& weight, const Stream& stream = {});

enum class Activation : uint8_t { Silu, Gelu, GeluTanh };

// activation(gate) * up, as in SwiGLU. All the arrays have one shape and dtype.
void gated_activation_into(const ArrayView& out, const ArrayView& gate, const ArrayView& up, Activation activation,
                           const Stream& stream = {});
void gated_activation_backward_into(const ArrayView& gate_gradient, const ArrayView& up_gradient,
                                    const ArrayView& cotangent, const ArrayView& gate, const ArrayView& up,
                                    Activation activation, const Stream& stream = {});

// Rotary embedding: x * cos + concatenate(-second half of x, first half) * sin, along the last axis, whose size is
// even. x has four axes, and so have cos and sin, which broadcast to it. With `is_backward`, x is a cotangent, and the
// result is the input's gradient.
void rotate_halves_into(const ArrayView& out, const ArrayView& x, const ArrayView& cos, const ArrayView& sin,
                        bool is_backward = false, const Stream& stream = {});

}  // namespace zellige
