// From one grid and its placement to the low-level form, before the passes of low.h.
#pragma once

#include <optional>
#include <string>

#include "backend/cuda/emitter.h"
#include "backend/cuda/window.h"

namespace zellige::cuda {

low::Kernel lower(const Facts& facts, const Placement& placement, const Budget& budget, const std::string& name);

// The ops with files of their own.
void lower_load(Emitter& emitter, const ir::Op& load);
void lower_store(Emitter& emitter, const ir::Op& store);
void lower_fill(Emitter& emitter, const ir::Op& load);  // the producer's side of a ring load
void lower_staged_store(Emitter& emitter, const ir::Op& store);
void lower_copy(Emitter& emitter, const ir::Op& load);  // by cp.async, if no loop starts it ahead
void lower_dot(Emitter& emitter, const ir::Op& dot);
void lower_reduce(Emitter& emitter, const ir::Op& reduce);
void lower_shuffle(Emitter& emitter, const ir::Op& shuffle);
void lower_transpose(Emitter& emitter, const ir::Op& transpose);

// Adds the mma.sync of a dot to the open statement. Its left operand is `held` in registers, or else in shared memory.
void multiply_by_warps(Emitter& emitter, const ir::Op& dot, const Registers& result,
                       const std::optional<Registers>& held);

// Makes a tile's copy in shared memory, if it is to have one.
void share(Emitter& emitter, ir::Value tile);

// The bytes from a swizzled buffer's start to a fragment's pair, at `row` and `col` past the thread's first. Adds a
// declaration to the open statement.
std::string pair_offset(Emitter& emitter, const SharedLayout& shared, const RegisterLayout& layout,
                        const std::string& row, const std::string& col, const std::string& move = "");
// The same for the line that a lane names to stmatrix, of the 16 x 16 piece that starts there.
std::string matrices_offset(Emitter& emitter, const SharedLayout& shared, const RegisterLayout& layout,
                            const std::string& row, const std::string& col);

// Opens a loop in which `threads` threads, counted by `thread`, take the `row` and `col` of a box in turn.
void open_box_loop(Emitter& emitter, const std::string& thread, int threads, const Extents& box, int inner,
                   int unroll = 1);

}  // namespace zellige::cuda
