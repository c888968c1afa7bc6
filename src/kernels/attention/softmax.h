#pragma once

#include <cmath>
#include <limits>
#include <numbers>
#include <optional>

#include "zellige/language.h"

namespace zellige::attend {

// A softmax over scores that arrive a tile at a time. The true scores are `unit` times those given, so that a positive
// scale costs nothing by itself.
class OnlineSoftmax {
 public:
  // If it `fuses_exponent`, a score takes one operation less, but the largest weight is only close to 1. That suits
  // weights which are about to be rounded.
  // If it also `lets_peak_lag`, the peak stays put while a higher score would still have a small share of its row.
  OnlineSoftmax(int rows, const lang::Expr& unit, bool fuses_exponent = false, bool lets_peak_lag = false)
      : unit_(unit),
        peak_(lang::full(rows, 1, -INFINITY)),
        total_(lang::full(rows, 1, 0.0)),
        fuses_exponent_(fuses_exponent),
        lets_peak_lag_(fuses_exponent && lets_peak_lag) {}

  // Goes on from another's peak and total.
  OnlineSoftmax(const lang::Expr& peak, const lang::Expr& total, const lang::Expr& unit)
      : unit_(unit), peak_(peak), total_(total) {}

  struct Step {
    lang::Expr weights;
    lang::Expr decay;  // what earlier weights, and sums over them, must be multiplied by
  };

  // With `counts`, each score stands for that many equal ones: another softmax joins as its peak and its total.
  Step add(const lang::Expr& scores, const std::optional<lang::Expr>& counts = {}) {
    lang::Expr peak = maximum(peak_, nan_max(scores, 1));
    if (lets_peak_lag_) peak = where((peak - peak_) * to_base_2() > slack(), peak, peak_);
    const Step step = fuses_exponent_ ? fused_step(scores, peak) : subtracting_step(scores, peak);
    total_ = fma(total_, step.decay, sum(counts ? step.weights * *counts : step.weights, 1));
    peak_ = peak;
    return step;
  }

  const lang::Expr& peak() const { return peak_; }
  // These two are as if the peak had a weight of exactly 1.
  lang::Expr total() const { return trimmed(total_); }
  lang::Expr trimmed(const lang::Expr& sums) const { return fuses_exponent_ ? sums * exp2(-excess()) : sums; }

  struct Result {
    lang::Expr factor;  // turns sums over the weights into means
    lang::Expr is_empty;
    lang::Expr lse;
    lang::Expr lse_remainder;  // what rounding took from the lse
  };

  Result finish() const { return result(1.0, peak_ * unit_, total()); }

  // With one more score in each row, whose weight goes to no value.
  Result finish(const lang::Expr& sink) const {
    const lang::Expr own = peak_ * unit_, peak = maximum(own, sink);
    const lang::Expr decay = exp(own - finite(peak));
    return result(decay, peak, fma(total(), decay, exp(sink - finite(peak))));
  }

 private:
  lang::Expr to_base_2() const { return unit_ * std::numbers::log2e; }

  // The log2 of the largest weight that leaves the peak where it is: at most 16, and a quarter of the total. Only the
  // peak's own weight is exact in 16 bits, so one that outweighs the rest must become it.
  lang::Expr slack() const { return clamp(fma(total_, 1 / 15.0, -4 / 15.0), 0.0, 4.0); }

  Step subtracting_step(const lang::Expr& scores, const lang::Expr& peak) const {
    const lang::Expr shift = finite(peak), slope = to_base_2();
    return {exp2((scores - shift) * slope), exp2((peak_ - shift) * slope)};
  }

  // An exponent is `score * slope - peak * slope`. Rounding the second product adds the same excess to the whole row,
  // which is known exactly and is taken out again. Where the peak is not moderate, the slope is a power of two, which
  // leaves no excess. It is steep enough to give all lower scores nothing, and does not overflow.
  Step fused_step(const lang::Expr& scores, const lang::Expr& peak) const {
    const lang::Expr shift = maximum(peak, std::numeric_limits<float>::lowest());
    const lang::Expr steep = where(abs(shift) < 0x1p31, lang::constant(0x1p96, DType::F32), 1.0);
    const lang::Expr slope = where(is_moderate(shift), to_base_2(), steep), offset = -(shift * slope);
    return {exp2(fma(scores, slope, offset)), exp2(fma(peak_, slope, offset) - excess())};
  }

  // Then the excess is at most 8, so float16 holds the weights. If not, the next float below the peak has at most 2^-16
  // of its weight.
  lang::Expr is_moderate(const lang::Expr& peak) const { return abs(peak) < 0x1p28 / to_base_2(); }

  // The log2 of the peak's own weight. Carrying it from step to step would make mma.sync spill.
  lang::Expr excess() const { return where(is_moderate(peak_), fma(peak_, to_base_2(), -(peak_ * to_base_2())), 0.0); }

  Result result(const lang::Expr& decay, const lang::Expr& peak, const lang::Expr& total) const {
    const lang::Expr log_total = log(total), lse = peak + log_total;
    return {trimmed(decay / total), total_ == 0.0, lse, where(total == 0.0, 0.0, (peak - lse) + log_total)};
  }

  static lang::Expr finite(const lang::Expr& peak) { return where(peak == -INFINITY, 0.0, peak); }

  lang::Expr unit_;
  lang::Var peak_, total_;
  bool fuses_exponent_ = false, lets_peak_lag_ = false;
};

}  // namespace zellige::attend
