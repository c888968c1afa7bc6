#include "masks/mask_data.h"
#include "masks/plan_cache.h"
#include "zellige/support.h"

namespace zellige::masking {

void check_plan(const PlanState& plan, const Extents& extents, std::string_view op) {
  const Extents& planned = plan.extents;
  if (planned.q_len != extents.q_len || planned.kv_len != extents.kv_len) {
    fail("[", op, "] the plan is for ", planned.q_len, " queries and ", planned.kv_len, " keys, not ", extents.q_len,
         " and ", extents.kv_len, "; make a plan for these lengths, or pass the mask itself");
  }
  for (const auto& [name, size] : {std::pair("batch", &Extents::batch), std::pair("heads", &Extents::heads)}) {
    if (planned.*size && extents.*size && planned.*size != extents.*size) {
      fail("[", op, "] the plan is for ", name, "=", *(planned.*size), ", not ", *(extents.*size), "; leave `", name,
           "` out of the plan if the mask is the same for all");
    }
  }
}

void check_mask(const MaskData& mask, const Extents& extents, std::optional<int64_t> offset, std::string_view op) {
  bool reads_batch = mask.function.reads(kBatch), reads_head = mask.function.reads(kHead);
  for (const HostMask& host : mask.host_masks) {
    reads_batch |= host.reads_batch;
    reads_head |= host.reads_head;
  }
  if (reads_batch && !extents.batch) fail("[", op, "] the mask reads b, so the plan needs `batch`");
  if (reads_head && !extents.heads) fail("[", op, "] the mask reads h, so the plan needs `heads`");
  for (const lang::Function& key : mask.sort_keys) {
    if (key.reads(kBatch) && !extents.batch) fail("[", op, "] sort_by reads b, so the plan needs `batch`");
    if (key.reads(kHead) && !extents.heads) fail("[", op, "] sort_by reads h, so the plan needs `heads`");
  }
  if (mask.holds_host_answers && offset != 0) {
    fail("[", op, "] a plan of a mask that is evaluated on the host holds only its own positions, so it takes no ",
         "q_offset; pass the mask itself");
  }

  const std::optional<int64_t> sizes[] = {extents.batch, extents.heads, extents.q_len, extents.kv_len};
  for (const std::array<int64_t, 4>& shape : mask.dense_shapes) {
    for (int axis = 0; axis < 4; ++axis) {
      if (shape[axis] == 1 || shape[axis] == sizes[axis].value_or(shape[axis])) continue;
      if (axis < 2 && shape[2] == 1 && shape[3] == 1) {  // as for lists of blocks
        fail("[", op, "] a mask for [B, Hq] = [", shape[0], ", ", shape[1], "] does not broadcast to [",
             sizes[0].value_or(1), ", ", sizes[1].value_or(1), "]");
      }
      fail("[", op, "] a mask of shape [", shape[0], ", ", shape[1], ", ", shape[2], ", ", shape[3],
           "] does not broadcast to [B, Hq, Sq, Sk] = [", sizes[0].value_or(1), ", ", sizes[1].value_or(1), ", ",
           extents.q_len, ", ", extents.kv_len, "]");
    }
  }
}

}  // namespace zellige::masking
