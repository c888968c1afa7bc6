#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/linear/schedule.h"

namespace zellige::linear {

// Where a call's kernels go. Changing `target` and `launch` runs or lists them for another machine.
struct Site {
  Site(Device device, const Stream& stream);

  bool is_cpu() const { return !target.starts_with("sm_"); }
  ProductSchedule schedule_for(const ProductShape& shape) const;
  NormSchedule schedule_for(const NormShape& shape) const;
  std::optional<ProductSchedule> fused_schedule_for(const ProductShape& shape) const;

  Array scratch(DType dtype, const std::vector<int64_t>& shape) const;

  Device device;
  Stream stream;
  std::string target;
  std::function<void(const Kernel&, Arguments)> launch;
};

// The kernel that `body` traces, kept under its name and a `key` that holds all else that `body` depends on.
Kernel cached_kernel(const std::string& name, const std::string& key, const std::function<void()>& body);

std::string key_of(const ProductSchedule& schedule);
std::string key_of(const NormSchedule& schedule);
std::string key_of(const std::optional<ArrayView>& array);  // its dtype and rank

}  // namespace zellige::linear
