#include "linear/site.h"

#include "zellige/memory.h"
#include "zellige/target.h"

namespace zellige::linear {

Site::Site(Device device, const Stream& stream)
    : device(device),
      stream(stream),
      target(Target::of(device, stream)),
      launch([stream](const Kernel& kernel, Arguments arguments) { kernel(arguments, stream); }) {}

ProductSchedule Site::schedule_for(const ProductShape& shape) const {
  return is_cpu() ? cpu_product_schedule(target, shape) : gpu_product_schedule(target, shape);
}

NormSchedule Site::schedule_for(const NormShape& shape) const {
  return is_cpu() ? cpu_norm_schedule(target, shape) : gpu_norm_schedule(target, shape);
}

std::optional<ProductSchedule> Site::fused_schedule_for(const ProductShape& shape) const {
  if (shape.n == 0) return std::nullopt;
  return is_cpu() ? cpu_fused_schedule(target, shape) : gpu_fused_schedule(target, shape);
}

Array Site::scratch(DType dtype, const std::vector<int64_t>& shape) const {
  return scratch_array(dtype, shape, device, stream);
}

}  // namespace zellige::linear
