// Nothing that is out of range may become a plausible number. The host refuses what it can see without waiting for a
// device. On a device the rows that are affected become NaN.
//
//                        first                  if that fails, on the host              or on a device
//   kv_lens, q_offset                           are read                                attention gives NaN
//   a mask's reads       a proof by intervals   are searched (masks/stray_search.h)     are searched after the pass
//   a score's reads      a proof by intervals   give NaN, which is then explained       give NaN
#pragma once

#include "attention/problem.h"
#include "masks/read_check.h"

namespace zellige::attend {

class RangeCheck {
 public:
  // Refuses the call, or makes it ready to run.
  explicit RangeCheck(Problem& problem);

  // After the pass has written them.
  void finish(const AttentionOutputs& outputs) const;
  void finish(const AttentionGradientViews& gradients) const;

  // Refuses now what `finish` would on the host, unless an index depends on the score.
  void search_score() const;

 private:
  void check_mask();
  void check_score();
  void evaluate_host_masks();
  void finish(const std::vector<ArrayView>& by_query, const std::vector<ArrayView>& by_key) const;
  void explain_nan(const ArrayView& rows) const;
  void check_score_at(const masking::Pair& pair, std::optional<double> score) const;

  Problem& problem_;
  masking::Pairs pairs_;
  bool searches_mask_ = false;  // on the device
};

}  // namespace zellige::attend
