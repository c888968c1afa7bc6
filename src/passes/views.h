// How views leave a program. docs/views.md tells the whole of it.
//
// `fold_views` runs once for a kernel. Each call then classes the top-level views that are left, as it classes its
// arguments, and `gather_views` takes the rest. A back end sees only views whose type is `strided`, which it may treat
// as it does arguments.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/ir.h"

namespace zellige::passes {

struct FoldedViews {
  ir::Program program;  // with each memory op on a simpler array, where there is one
  struct Note {
    int access;            // counts the memory ops
    std::string subject;   // such as "line 7: load of float32[64x64]"
    std::string obstacle;  // why it cannot be strides, if that is known already
  };
  std::vector<Note> notes;  // one for each access through a view
};

// Joins the loads, or the stores, that between them take every step of an array's last axis, such as x[r, 0::2] and
// x[r, 1::2], into one access with shuffles. None if there are no such. `fold_views` starts with it.
std::optional<ir::Program> join_steps(const ir::Program& program);

// Moves each tile access down its stack of views as far as it stays a rectangle, and moves what is left of the stack to
// the top level if it can.
FoldedViews fold_views(const ir::Program& program);

// Turns each access through a view into a gather or a scatter on the array at the bottom of the stack, unless the view
// is `strided` and is either never written in that grid or the grid's only way to its memory. `gather_pages`
// runs first.
ir::Program gather_views(const ir::Program& program);

// A line in plain words for each note. `classed` is the folded program with its classes filled in.
std::string explain_views(const ir::Program& classed, const std::vector<FoldedViews::Note>& notes);

bool has_views(const ir::Program& program);
// The array at the bottom of a stack of views.
ir::Value root_of(const std::vector<const ir::Op*>& definitions, ir::Value array);

}  // namespace zellige::passes
