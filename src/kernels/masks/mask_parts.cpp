#include "masks/plan_cache.h"
#include "zellige/plan.h"

namespace zellige {

using masking::MaskData;

bool Mask::needs_host() const { return data_ && !data_->host_masks.empty(); }

MaskParts Mask::parts() const {
  if (needs_host()) fail("a mask that is evaluated on the host cannot be taken apart; plan it first");
  const MaskData data = MaskData::copy_of(*this);
  return {data.functions(), data.dense_shapes, data.holds_host_answers, data.seeks_sort_keys};
}

Mask Mask::from_parts(MaskParts parts) {
  const std::vector<lang::Function>& functions = parts.functions;
  if ((functions.size() != 1 && functions.size() != 3) || functions[0].result_dtype() != DType::Bool)
    fail("a mask is a boolean function, with two keys to sort by or none");
  MaskData data{functions[0], {}, std::move(parts.dense_shapes), parts.holds_host_answers};
  data.sort_keys.assign(functions.begin() + 1, functions.end());
  data.seeks_sort_keys = parts.seeks_sort_keys;
  return MaskData::wrap(std::move(data));
}

Mask Mask::with_tables(const std::function<Array(const Array&)>& replace) const {
  if (!data_) return *this;
  MaskData data = *data_;
  bool has_changed = false;
  data.replace_tables([&](const Array& table) {
    Array other = replace(table);
    has_changed |= other != table;
    return other;
  });
  if (!has_changed) return *this;
  if (data.plan) data.plan = std::make_shared<masking::PlanState>(data.plan->extents);
  return MaskData::wrap(std::move(data));
}

MaskParts Plan::parts() const {
  const Reading reading(MaskData::of(mask_)->buffers, {});
  MaskParts parts = mask_.parts();
  for (lang::Function& function : parts.functions) function = masking::moved_to(Device::cpu(), function, {});
  return parts;
}

}  // namespace zellige
