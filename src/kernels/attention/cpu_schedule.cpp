#include "attention/schedule.h"
#include "zellige/target.h"

namespace zellige::attend {

// 64 x 64 is as fast as any larger block, and finer for masks. If it knows that a block has few visits, the back end
// keeps the sums as they will be stored, which costs a little in each visit and saves more at the end. A few queries
// get a smaller block, in which it runs its lanes along the keys, unless those are few too.
Schedule cpu_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView&) {
  constexpr int kSide = 64, kFewVisits = 4;
  const int64_t length = q.shape[2], visits = ceil_div(k.shape[2], kSide);
  const bool narrow = q.dtype == DType::BF16 && target.has_bfloat16_products();
  if (length > kFewQueries || (length > 4 && visits <= 1)) {
    return {.blocks = {kSide, kSide},
            .narrow_weights = narrow,
            .cuts_short_blocks = true,
            .most_visits = visits <= kFewVisits && !narrow ? kFewVisits : 0,
            .overlaps_steps = false};
  }
  const int queries = length == 1 ? 1 : length <= 4 ? 4 : 8;
  return {.blocks = {queries, kSide}, .heads_packed = heads_to_pack(q, k, queries, 64), .indices_wanted = 128};
}

}  // namespace zellige::attend
