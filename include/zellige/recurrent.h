// Recurrent layers, with their backward passes; see docs/recurrent.md.
//
// Arrays are float32, bfloat16 or float16, on one device, with any strides, and the arithmetic is float32. Those with
// an entry for each token begin with the axes [batch, T]. Results in the caller's memory may not overlap each other or
// the inputs, and are overwritten. A backward pass needs nothing from the forward pass but its inputs.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>

#include "zellige/array.h"

namespace zellige {

inline constexpr int kMaxStateSize = 256;  // K of the delta rule, and N of the two Mambas
inline constexpr int kMaxConvolutionWidth = 32, kMaxConvolutionHistory = 128;

struct RecurrentOptions {
  std::optional<ArrayView> initial_state;  // one for each sequence; zeros by default
  // int32 or int64 [sequences + 1], for a batch of 1: sequence s has the tokens from entry s up to entry s + 1. Tokens
  // of no sequence give 0. Entries that run backwards or past T are refused on the host, and give NaN elsewhere.
  std::optional<ArrayView> cu_seqlens;
  Stream stream;
};

struct RecurrentResult {
  Array out;          // in the shape and dtype of v or x
  Array final_state;  // float32, but a convolution's has the dtype of its initial state, or else of x
};

// The results or their cotangents, in the caller's memory and in any of the three dtypes.
struct RecurrentViews {
  ArrayView out;
  std::optional<ArrayView> final_state;  // if it is left out, it is not written, or its cotangent is zero
};

// With the state S [K, V] of each head, for each token:
//
//   S *= exp(g)      S += outer(k, beta * (v - k @ S))      out = scale * q @ S
struct DeltaRuleInputs {
  ArrayView q, k;               // [batch, T, G, K]; each of the G serves H / G neighbouring heads
  ArrayView v;                  // [batch, T, H, V]
  ArrayView g, beta;            // [batch, T, H]
  std::optional<double> scale;  // K^-0.5 by default
  bool normalize_qk = false;    // first divide each q and k by sqrt(its sum of squares + 1e-6)
};

// Here and below, a gradient has the shape and dtype of what it is the gradient of. Any may be left out.
struct DeltaRuleGradients {
  std::optional<ArrayView> q, k, v, g, beta, initial_state;
};

// The state is [sequences, H, K, V].
RecurrentResult gated_delta_rule(const DeltaRuleInputs& inputs, const RecurrentOptions& options = {});
void gated_delta_rule_into(const RecurrentViews& results, const DeltaRuleInputs& inputs,
                           const RecurrentOptions& options = {});
void gated_delta_rule_backward_into(const DeltaRuleGradients& gradients, const RecurrentViews& cotangents,
                                    const DeltaRuleInputs& inputs, const RecurrentOptions& options = {});

// With the state h [N] of each channel, for each token:
//
//   d = clamp(softplus(dt + dt_bias), dt_limit)
//   h = exp(d * A) * h + d * x * B      out = (h . C + D * x) * silu(z)
//
//               selective_scan             ssd
//   x, z        [batch, T, channels]       [batch, T, H, P]
//   dt          [batch, T, channels]       [batch, T, H]
//   A           [channels, N]              [H]
//   B, C        [batch, T, N]              [batch, T, G, N]; each of the G serves H / G neighbouring heads
//   D, dt_bias  [channels]                 [H]
//   the state   [sequences, channels, N]   [sequences, H, P, N]
struct MambaInputs {
  ArrayView x, dt, A, B, C;
  std::optional<ArrayView> D, z, dt_bias;
  bool dt_softplus = false;
  std::pair<double, double> dt_limit = {-HUGE_VAL, HUGE_VAL};
};

struct MambaGradients {
  std::optional<ArrayView> x, dt, A, B, C, D, z, dt_bias, initial_state;
};

// Mamba 1.
RecurrentResult selective_scan(const MambaInputs& inputs, const RecurrentOptions& options = {});
void selective_scan_into(const RecurrentViews& results, const MambaInputs& inputs,
                         const RecurrentOptions& options = {});
void selective_scan_backward_into(const MambaGradients& gradients, const RecurrentViews& cotangents,
                                  const MambaInputs& inputs, const RecurrentOptions& options = {});

// Mamba 2.
RecurrentResult ssd(const MambaInputs& inputs, const RecurrentOptions& options = {});
void ssd_into(const RecurrentViews& results, const MambaInputs& inputs, const RecurrentOptions& options = {});
void ssd_backward_into(const MambaGradients& gradients, const RecurrentViews& cotangents, const MambaInputs& inputs,
                       const RecurrentOptions& options = {});

// For each channel, out[t] = bias + the sum over j of weight[j] * x[t - (W - 1 - j) * dilation].
struct ConvolutionInputs {
  ArrayView x;                    // [batch, T, channels]
  ArrayView weight;               // [channels, W]
  std::optional<ArrayView> bias;  // [channels]
  bool silu = false;              // then apply that
  int64_t dilation = 1;
};

struct ConvolutionGradients {
  std::optional<ArrayView> x, weight, bias, initial_state;
};

// The state is [sequences, channels, (W - 1) * dilation]: the last so many values of x, the oldest first.
RecurrentResult causal_conv1d(const ConvolutionInputs& inputs, const RecurrentOptions& options = {});
void causal_conv1d_into(const RecurrentViews& results, const ConvolutionInputs& inputs,
                        const RecurrentOptions& options = {});
void causal_conv1d_backward_into(const ConvolutionGradients& gradients, const RecurrentViews& cotangents,
                                 const ConvolutionInputs& inputs, const RecurrentOptions& options = {});

}  // namespace zellige
