// The norms' public calls: they check their arguments and allocate their results.
#include <cfloat>

#include "linear/checks.h"
#include "linear/norm.h"

namespace zellige {
namespace {

using namespace linear;

constexpr double kLayerNormEps = 1e-5, kRmsNormEps = 1e-6;

class Call {
 public:
  Call(const ArrayView& x, const std::optional<ArrayView>& w, const NormOptions& options, bool centres)
      : options_(options),
        norm_{x, w, options.weight, options.bias, centres, options.eps.value_or(centres ? kLayerNormEps : kRmsNormEps)},
        checks_(norm_.name(), "x", x) {
    if (x.rank == 0) checks_.refuse("x needs an axis to normalise, but it is ", to_string(x));
    checks_.input("w", w);
    if (w && (w->rank != 2 || w->shape[0] != x.shape[x.rank - 1]))
      checks_.refuse("x must be [..., K] and w [K, N], but x is ", to_string(x), " and w is ", to_string(*w));
    checks_.input("weight", options.weight, {norm_.width()});
    checks_.input("bias", options.bias, {norm_.width()});
    if (!(norm_.eps >= 0 && norm_.eps <= FLT_MAX)) checks_.refuse("eps must be finite and at least 0, not ", norm_.eps);
  }

  NormResult forward() {
    NormResult result{allocate(norm_.x.dtype, norm_.out_shape())};
    NormOutputs outputs{result.out};
    if (options_.return_statistics) {
      if (norm_.centres) outputs.mean = result.mean = allocate(DType::F32, shape_of(norm_.x, 1));
      outputs.rstd = result.rstd = allocate(DType::F32, shape_of(norm_.x, 1));
    }
    forward_into(outputs);
    return result;
  }

  void forward_into(const NormOutputs& outputs) {
    if (outputs.mean && !norm_.centres) checks_.refuse("it has no mean to write; leave that out");
    checks_.output("out", outputs.out, norm_.out_shape(), norm_.x.dtype);
    checks_.output("mean", outputs.mean, shape_of(norm_.x, 1), DType::F32);
    checks_.output("rstd", outputs.rstd, shape_of(norm_.x, 1), DType::F32);
    run(site(), norm_, outputs);
  }

  NormGradients backward(const NormOutputs& saved) {
    NormGradients gradients;
    const auto like = [&](const std::optional<ArrayView>& input, Array& gradient) -> std::optional<ArrayView> {
      if (!input) return std::nullopt;
      return gradient = allocate(input->dtype, shape_of(*input));
    };
    backward_into({like(norm_.x, gradients.x), like(norm_.w, gradients.w), like(norm_.weight, gradients.weight),
                   like(norm_.bias, gradients.bias)},
                  saved);
    return gradients;
  }

  void backward_into(const NormGradientViews& gradients, const NormOutputs& saved) {
    checks_.input("the cotangent", saved.out, norm_.out_shape());
    checks_.input("mean", saved.mean, shape_of(norm_.x, 1), DType::F32);
    checks_.input("rstd", saved.rstd, shape_of(norm_.x, 1), DType::F32);
    checks_.gradient("x", gradients.x, norm_.x);
    checks_.gradient("w", gradients.w, norm_.w);
    checks_.gradient("weight", gradients.weight, norm_.weight);
    checks_.gradient("bias", gradients.bias, norm_.bias);
    run_backward(site(), norm_, saved, gradients);
  }

 private:
  Site site() const { return {norm_.x.device, options_.stream}; }
  Array allocate(DType dtype, const Shape& shape) const {
    return Array::empty(dtype, shape, norm_.x.device, options_.stream);
  }

  const NormOptions& options_;
  const Norm norm_;
  Checks checks_;
};

}  // namespace

NormResult layer_norm(const ArrayView& x, const NormOptions& options) { return Call(x, {}, options, true).forward(); }

void layer_norm_into(const NormOutputs& outputs, const ArrayView& x, const NormOptions& options) {
  Call(x, {}, options, true).forward_into(outputs);
}

NormResult rms_norm(const ArrayView& x, const NormOptions& options) { return Call(x, {}, options, false).forward(); }

void rms_norm_into(const NormOutputs& outputs, const ArrayView& x, const NormOptions& options) {
  Call(x, {}, options, false).forward_into(outputs);
}

NormResult matmul_layer_norm(const ArrayView& x, const ArrayView& w, const NormOptions& options) {
  return Call(x, w, options, true).forward();
}

void matmul_layer_norm_into(const NormOutputs& outputs, const ArrayView& x, const ArrayView& w,
                            const NormOptions& options) {
  Call(x, w, options, true).forward_into(outputs);
}

NormGradients layer_norm_backward(const ArrayView& cotangent, const ArrayView& x, const ArrayView& mean,
                                  const ArrayView& rstd, const NormOptions& options) {
  return Call(x, {}, options, true).backward({cotangent, mean, rstd});
}

void layer_norm_backward_into(const NormGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                              const ArrayView& mean, const ArrayView& rstd, const NormOptions& options) {
  Call(x, {}, options, true).backward_into(gradients, {cotangent, mean, rstd});
}

NormGradients rms_norm_backward(const ArrayView& cotangent, const ArrayView& x, const ArrayView& rstd,
                                const NormOptions& options) {
  return Call(x, {}, options, false).backward({cotangent, {}, rstd});
}

void rms_norm_backward_into(const NormGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                            const ArrayView& rstd, const NormOptions& options) {
  Call(x, {}, options, false).backward_into(gradients, {cotangent, {}, rstd});
}

NormGradients matmul_layer_norm_backward(const ArrayView& cotangent, const ArrayView& x, const ArrayView& w,
                                         const ArrayView& mean, const ArrayView& rstd, const NormOptions& options) {
  return Call(x, w, options, true).backward({cotangent, mean, rstd});
}

void matmul_layer_norm_backward_into(const NormGradientViews& gradients, const ArrayView& cotangent, const ArrayView& x,
                                     const ArrayView& w, const ArrayView& mean, const ArrayView& rstd,
                                     const NormOptions& options) {
  Call(x, w, options, true).backward_into(gradients, {cotangent, mean, rstd});
}

}  // namespace zellige
