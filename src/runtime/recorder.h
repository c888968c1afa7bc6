// What the runtime does on the abstract device; see zellige/recording.h.
#pragma once

#include "zellige/recording.h"

namespace zellige::runtime {

const Target& recorded_target(const Stream& stream);
void* record_allocation(size_t bytes, const Stream& stream);
void record_upload(void* to, const void* from, size_t bytes, const Stream& stream);
void record_launch(const Kernel& kernel, Arguments arguments, const Stream& stream);

}  // namespace zellige::runtime
