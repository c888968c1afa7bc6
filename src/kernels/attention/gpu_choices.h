// Other schedules for attention on Hopper, each of which wins at some sizes. ZELLIGE_GPU_SCHEDULE switches them on by
// name, so that one process can time them all. A choice becomes the default only once it has been timed.
#pragma once

#include <span>
#include <string_view>

#include "attention/schedule.h"

namespace zellige::attend {

enum class Pass : uint8_t { Forward, Backward };

struct GpuChoice {
  std::string_view name;
  Pass pass;
  int narrowest, widest;  // the head sizes that it applies to; the wider of the two counts
  void (*apply)(Schedule& schedule);
};

// A name may have an entry for each of several ranges of head sizes.
std::span<const GpuChoice> gpu_choices();

// Throws std::invalid_argument if the variable holds an unknown name.
void apply_gpu_choices(Pass pass, int64_t head_size, Schedule& schedule);

}  // namespace zellige::attend
