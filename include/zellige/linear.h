// Matrix products and row norms, with their backward passes.
//
// Arrays are float32, bfloat16 or float16, on one device, with any strides: a transposed view costs no copy. Sums are
// kept in float32. Results in the caller's memory may not overlap each other or the inputs, and are overwritten.
// Everything here gives the same bits on every run.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "zellige/array.h"

namespace zellige {

struct MatmulOptions {
  std::optional<ArrayView> acc;    // added to the product, to whose shape it broadcasts
  std::optional<DType> out_dtype;  // by default that which a, b and acc share, or else float32
  Stream stream;
};

// a @ b, as in NumPy: [..., M, K] by [..., K, N], where leading axes broadcast and either may be a vector [K].
Array matmul(const ArrayView& a, const ArrayView& b, const MatmulOptions& options = {});
void matmul_into(const ArrayView& out, const ArrayView& a, const ArrayView& b, const MatmulOptions& options = {});

// Checks a and b against each other, and gives the shape of a @ b.
std::vector<int64_t> matmul_shape(const ArrayView& a, const ArrayView& b);
DType matmul_dtype(const ArrayView& a, const ArrayView& b, const MatmulOptions& options = {});

// Here and below, a gradient has the shape and dtype of what it is the gradient of, and one left out is not computed.
// That of `acc` is the cotangent itself, summed over the axes along which it was broadcast.
struct MatmulGradients {
  Array a, b;
};
struct MatmulGradientViews {
  std::optional<ArrayView> a, b;
};

MatmulGradients matmul_backward(const ArrayView& cotangent, const ArrayView& a, const ArrayView& b,
                                const Stream& stream = {});
void matmul_backward_into(const MatmulGradientViews& gradients, const ArrayView& cotangent, const ArrayView& a,
                          const ArrayView& b, const Stream& stream = {});

// A norm runs along the last axis, of size N, and gives (x - mean) * rstd * weight + bias. For rms_norm the mean is 0.
struct NormOptions {
  std::optional<ArrayView> weight, bias;  // [N], each in any of the three dtypes
  std::optional<double> eps;              // added to the variance: 1e-5 by default, and 1e-6 for rms_norm
  bool return_statistics = false;         // what the backward pass needs
  Stream stream;
};

// The results, in the caller's memory. The backward pass needs all but `out`.
struct NormOutputs {
  ArrayView out;  // in x's dtype
  // float32, of out's shape less its last axis, so one-dimensional beside a matrix. rms_norm has no mean.
  std::optional<ArrayView> mean, rstd;
};

struct NormResult {
  Array out;
  Array mean, rstd;  // if `return_statistics` asks for them
};

NormResult layer_norm(const ArrayView& x, const NormOptions& options = {});
void layer_norm_into(const NormOutputs& outputs, const ArrayView& x, const NormOptions& options = {});

NormResult rms_norm(const ArrayView& x, const NormOptions& options = {});
void rms_norm_into(const NormOutputs& outputs, const ArrayView& x, const NormOptions& options = {});

// layer_norm(x @ w) for x [..., K] and w [K, N]. The product stays in float32.
NormResult matmul_layer_norm(const ArrayView& x, const ArrayView& w, const NormOptions& options = {});
void matmul_layer_norm_into(const NormOutputs& outputs, const ArrayView& x, const ArrayView& w,
                            const NormOptions& options = {});

struct NormGradients {
  Array x;
  Array w;             // of matmul_layer_norm
  Array weight, bias;  // if the options have them
};
struct NormGradientViews {
  std::optional<ArrayView> x, w, weight, bias;
};

// The cotangent has the shape of `out`. `mean` and `rstd` are the forward pass's, for the same inputs and options.
NormGradients layer_norm_backward(const ArrayView& cotangent, const ArrayView& x, const ArrayView& mean,
                                  const ArrayView& rstd, const NormOptions& options = {});
void layer_norm_backward_into(const NormGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                              const ArrayView& mean, const ArrayView& rstd, const NormOptions& options = {});

NormGradients rms_norm_backward(const ArrayView& cotangent, const ArrayView& x, const ArrayView& rstd,
                                const NormOptions& options = {});
void rms_norm_backward_into(const NormGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                            const ArrayView& rstd, const NormOptions& options = {});

// It computes the product again, so the forward pass need not keep it.
NormGradients matmul_layer_norm_backward(const ArrayView& cotangent, const ArrayView& x, const ArrayView& w,
                                         const ArrayView& mean, const ArrayView& rstd, const NormOptions& options = {});
void matmul_layer_norm_backward_into(const NormGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                                     const ArrayView& w, const ArrayView& mean, const ArrayView& rstd,
                                     const NormOptions& options = {});

}  // namespace zellige
