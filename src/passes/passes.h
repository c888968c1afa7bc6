// Each pass is one function from IR to IR. None reorders dots or memory accesses: their order is the kernel's pipeline.
#pragma once

#include <functional>
#include <string_view>

#include "ir/ir.h"

namespace zellige::passes {

// Writes the ops that no back end knows (reshape, extract and scan) in terms of those that they do, and drops
// `observe`. A shuffle of more than 16 tiles becomes a gather from scratch.
ir::Program expand(const ir::Program& program);
// The same for every shuffle, for a back end: all other values keep their ids.
ir::Program expand_shuffles(const ir::Program& program);

// Whether a back end takes this `load_pages` as it is.
using TakesPages = std::function<bool(const ir::Program&, const ir::Op&)>;

// Writes as two gathers each `load_pages` that `takes` refuses, or whose array or table is scratch, a view that is no
// strides, or written by its grid.
ir::Program gather_pages(const ir::Program& program, const TakesPages& takes);

// Folds constants, identities, and whatever value ranges decide. Turns flooring divisions of non-negative values into
// truncating ones or shifts, and transposed operands of a dot into its flags.
ir::Program simplify(const ir::Program& program);

// Computes int64 values as int32 where their ranges allow, which doubles the lanes on a CPU and halves the registers on
// a GPU.
ir::Program narrow_integers(const ir::Program& program);

// Computes equal values once, and moves scalar arithmetic out of the loops that do not change it. Tiles stay where they
// are: only a back end knows whether keeping one is cheaper than computing it again. Constants are copied to the start
// of each grid that uses them.
ir::Program share_and_hoist(const ir::Program& program);

// Drops the ops, and the carried values, that nothing needs.
ir::Program remove_dead_code(const ir::Program& program);

// Runs all of them. `observe` sees the program after each. Without `takes_pages`, no `load_pages` is left.
using Observer = std::function<void(std::string_view pass, const ir::Program&)>;
ir::Program optimize(const ir::Program& program, const Observer& observe = {}, const TakesPages& takes_pages = {});

}  // namespace zellige::passes
