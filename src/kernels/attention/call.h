#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/attention/forward.h"
#include "kernels/attention/planner.h"
#include "kernels/attention/problem.h"

namespace zellige::attend {

// A problem made ready for a target: its mask planned, its kernel chosen and its arguments lined up. It keeps alive
// whatever they point to.
class Call {
 public:
  Call(const Problem& problem, const ArrayView& out, const std::optional<ArrayView>& lse, const std::string& target,
       int64_t bit_pool_bytes = masking::kBitPoolBytes);

  Kernel kernel() const { return forward_kernel(variant_); }
  Arguments arguments() const { return arguments_; }

 private:
  void add_visits(const Problem& problem, const masking::MaskData& mask, int64_t bit_pool_bytes);

  Variant variant_;
  std::vector<Argument> arguments_;
  std::shared_ptr<const masking::Visits> visits_;
  std::optional<masking::Reading> reading_;
};

}  // namespace zellige::attend
