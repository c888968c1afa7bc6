// A call over sorted tokens: the same kernels run on sorted copies of its arrays, or look rows up in them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "attention/problem.h"
#include "masks/sorting.h"

namespace zellige::attend {

class SortedProblem {
 public:
  enum class Pass : uint8_t { Forward, Backward };

  // Null if the call is to run as it is.
  static std::unique_ptr<SortedProblem> if_it_pays(const Problem& given, Pass pass, const Target& target);
  // Sorts q, k and v.
  SortedProblem(const Problem& given, std::shared_ptr<const masking::Sorting> sorting, Pass pass, const Target& target);

  const Problem& problem() const { return problem_; }

  // These take the caller's arrays, and give those for `problem()`.
  AttentionOutputs copy_of(const AttentionOutputs& outputs);
  AttentionCotangents copy_of(const AttentionCotangents& cotangents);
  AttentionOutputs room_for(const AttentionOutputs& outputs);
  AttentionGradientViews room_for(const AttentionGradientViews& gradients);
  // Fills the caller's arrays from the room that was made for them.
  void unsort_results() const;

 private:
  // These take canonical arrays. One that `stays`, or whose side does not move, is used where it lies.
  ArrayView copy_of(masking::Side side, const ArrayView& array, bool stays);
  ArrayView room_for(masking::Side side, const ArrayView& array, bool stays);
  ArrayView allocate_like(const ArrayView& array);
  // An order's table as [B, Hq, Sq] or [B, Hkv, Sk].
  ArrayView for_each_head(masking::Side side, const ArrayView& table) const;

  struct Result {
    masking::Side side;
    ArrayView sorted, unsorted;
  };

  const Problem& given_;
  std::shared_ptr<const masking::Sorting> sorting_;
  masking::Sorting::Upload upload_;
  Reading reading_;
  Problem problem_;
  std::vector<Array> scratch_;
  std::vector<Result> results_;
};

}  // namespace zellige::attend
