// A grid index's own arrays. They live in shared memory, or, if that runs short, in a workspace in global memory of
// which each block has a part.
#pragma once

#include <cstdint>

#include "ir/ir.h"

namespace zellige::cuda {

// Smaller ones never leave shared memory.
inline constexpr int kSmallScratchBytes = 1024;
// For each block, of which two are launched on a multiprocessor.
inline constexpr int kMaxWorkspaceBytes = 16 << 20;

// In elements. Nothing can tell where they lie, so rows that would all start in one bank are set apart.
int64_t scratch_stride(const ir::Type& scratch, int axis);

// A multiple of 16. Stops counting just past kMaxWorkspaceBytes.
int scratch_bytes(const ir::Type& scratch);

class Emitter;
void lower_scratch(Emitter& emitter, const ir::Op& scratch);

}  // namespace zellige::cuda
