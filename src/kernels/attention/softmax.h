#pragma once

#include <cmath>
#include <numbers>
#include <optional>

#include "zellige/language.h"

namespace zellige::attend {

// A softmax over scores that arrive a tile at a time. The true scores are `unit` times those given, so that a positive
// scale costs nothing by itself.
class OnlineSoftmax {
 public:
  OnlineSoftmax(int rows, const lang::Expr& unit)
      : unit_(unit), peak_(lang::full(rows, 1, -INFINITY)), total_(lang::full(rows, 1, 0.0)) {}

  // Goes on from another's peak and total.
  OnlineSoftmax(const lang::Expr& peak, const lang::Expr& total, const lang::Expr& unit)
      : unit_(unit), peak_(peak), total_(total) {}

  struct Step {
    lang::Expr weights;
    lang::Expr decay;  // what earlier weights, and sums over them, must be multiplied by
  };

  // With `counts`, each score stands for that many equal ones: another softmax joins as its peak and its total.
  Step add(const lang::Expr& scores, const std::optional<lang::Expr>& counts = {}) {
    const lang::Expr peak = maximum(peak_, nan_max(scores, 1));
    const lang::Expr shift = finite(peak), to_base_2 = unit_ * std::numbers::log2e;
    // Subtracting first keeps huge scores exact; a fused multiply-add would overflow on the rounding of its addend.
    const Step step{exp2((scores - shift) * to_base_2), exp2((peak_ - shift) * to_base_2)};
    total_ = fma(total_, step.decay, sum(counts ? step.weights * *counts : step.weights, 1));
    peak_ = peak;
    return step;
  }

  const lang::Expr& peak() const { return peak_; }
  const lang::Expr& total() const { return total_; }

  struct Result {
    lang::Expr factor;  // turns sums over the weights into means
    lang::Expr is_empty;
    lang::Expr lse;
    lang::Expr lse_remainder;  // what rounding took from the lse
  };

  Result finish() const { return result(1.0, peak_ * unit_, total_); }

  // With one more score in each row, whose weight goes to no value.
  Result finish(const lang::Expr& sink) const {
    const lang::Expr own = peak_ * unit_, peak = maximum(own, sink);
    const lang::Expr decay = exp(own - finite(peak));
    const lang::Expr total = fma(total_, decay, exp(sink - finite(peak)));
    return result(decay, peak, total);
  }

 private:
  Result result(const lang::Expr& decay, const lang::Expr& peak, const lang::Expr& total) const {
    const lang::Expr log_total = log(total), lse = peak + log_total;
    return {decay / total, total_ == 0.0, lse, where(total == 0.0, 0.0, (peak - lse) + log_total)};
  }

  static lang::Expr finite(const lang::Expr& peak) { return where(peak == -INFINITY, 0.0, peak); }

  lang::Expr unit_;
  lang::Var peak_, total_;
};

}  // namespace zellige::attend
