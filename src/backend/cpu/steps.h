// The code of each kind of step.
#pragma once

#include <functional>

#include "backend/cpu/context.h"

namespace zellige::cpu {

// In steps.cpp.
void emit_steps(Context& context, const Steps& steps);

// In nest.cpp.
void for_each_point(const Context& context, const Step& step, const std::function<void(Point&)>& visit);
void emit_maps(const Context& context, const std::vector<const Step*>& steps);  // which compute tiles of one shape
void emit_reduction(const Context& context, const Step& step);  // and the tile that it reduces, if that is kept

// In dot.cpp. A dot keeps this many rows by this many vectors of its result in registers.
struct RegisterTile {
  int rows = 1;
  int vectors = 1;
};
RegisterTile choose_register_tile(const Layout& result, const Target& target);
void emit_dot(const Context& context, const Step& step);

// In transpose.cpp.
void emit_transpose(const Context& context, const ir::Op& op);

// In tile_access.cpp.
View view_in_array(const Context& context, const ir::Op& op);  // whether or not the tile is inside it
void emit_load(Context& context, const ir::Op& op);
void emit_store(const Context& context, const Step& step);  // also AtomicAdd

// In atomic_add.cpp. Adds a run of float32 or int32 elements to another.
void emit_locked_add(const Context& context, Expr to, Expr from, Expr bytes, DType dtype);

// In element_access.cpp.
Expr emit_gather(Point& point, const ir::Op& op);
void emit_scatter(Point& point, const ir::Op& op);  // also ScatterAdd

}  // namespace zellige::cpu
