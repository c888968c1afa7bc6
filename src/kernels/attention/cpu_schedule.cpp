#include "attention/schedule.h"
#include "zellige/target.h"

namespace zellige::attend {

// 64 x 64 is as fast as any larger block, and finer for masks. A few queries get a smaller one, in which the back end
// runs its lanes along the keys, unless those are few too.
Schedule cpu_schedule(const Target& target, const ArrayView& q, const ArrayView& k, const ArrayView&) {
  constexpr int kFewKeys = 64;
  const int64_t length = q.shape[2];
  const bool narrow = q.dtype == DType::BF16 && target.has_bfloat16_products();
  if (length > kFewQueries || (length > 4 && k.shape[2] <= kFewKeys))
    return {.blocks = {64, 64}, .narrow_weights = narrow, .cuts_short_blocks = true, .overlaps_steps = false};
  const int queries = length == 1 ? 1 : length <= 4 ? 4 : 8;
  return {.blocks = {queries, 64}, .heads_packed = heads_to_pack(q, k, queries, 64), .indices_wanted = 128};
}

}  // namespace zellige::attend
