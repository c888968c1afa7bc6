#pragma once

#include <functional>
#include <vector>

#include "linear/schedule.h"
#include "zellige/cache.h"
#include "zellige/named_arguments.h"

namespace zellige::linear {

// Where a call's kernels go. Changing `target` and `launch` runs or lists them for another machine.
struct Site {
  Site(Device device, const Stream& stream);

  bool is_cpu() const { return !target.is_gpu(); }
  ProductSchedule schedule_for(const ProductShape& shape) const;
  NormSchedule schedule_for(const NormShape& shape) const;
  std::optional<ProductSchedule> fused_schedule_for(const ProductShape& shape) const;

  void run(const Kernel& kernel, NamedArguments& arguments) const { launch(kernel, arguments.line_up(kernel)); }
  Array scratch(DType dtype, const std::vector<int64_t>& shape) const;

  Device device;
  Stream stream;
  Target target;
  std::function<void(const Kernel&, Arguments)> launch;
};

}  // namespace zellige::linear
