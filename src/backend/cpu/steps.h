// The code of each kind of step.
#pragma once

#include <array>
#include <functional>

#include "backend/cpu/context.h"

namespace zellige::cpu {

// In steps.cpp.
void emit_steps(Context& context, const Steps& steps);

// In nest.cpp.
void for_each_point(const Context& context, const Step& step, const std::function<void(Point&)>& visit);
// Maps and reductions over one shape, the latter all along one axis.
void emit_nest(const Context& context, const std::vector<const Step*>& steps);

// In dot.cpp.
void emit_dot(const Context& context, const Step& step);
Expr skips_pack(const Context& context, const ir::Op& pack);  // whether its dot reads the array in its place

// In thin_dot.cpp.
bool is_thin_dot(const GridPlan& plan, const ir::Op& dot);
void emit_thin_dot(const Context& context, const Step& step);
Expr some_lanes(Expr vector, int first, int count);
Exprs totals_of(Exprs vectors);  // the sum of each one's lanes, in as few vectors as hold them

// In long_dot.cpp.
bool is_long_dot(const GridPlan& plan, const ir::Op& dot);
void emit_long_dot(const Context& context, const Step& step);

inline constexpr int kGroup = 4;  // lanes, within which shuffles are cheap

// In transpose.cpp. Picks count from 0 in each group of four lanes of `a`, and from 4 in the same group of `b`.
Expr shuffle_groups(Expr a, Expr b, std::array<int, 4> picks);
Exprs transpose_groups(const Exprs& rows);  // of four vectors
Expr concatenate(Exprs pieces);             // as many as a power of two
void emit_transpose(const Context& context, const ir::Op& op);
void emit_pack(const Context& context, const ir::Op& op);

// In narrow_pack.cpp.
void emit_narrow_pack(const Context& context, const ir::Op& op);

// In tile_access.cpp.
View view_in_array(const Context& context, const ir::Op& op);  // whether or not the tile is inside it
void emit_load(Context& context, const ir::Op& op);
void emit_store(Context& context, const Step& step);  // also AtomicAdd

// In atomic_add.cpp. Adds a run of float32 or int32 elements to another.
void emit_locked_add(const Context& context, Expr to, Expr from, Expr bytes, DType dtype);

// In shuffle.cpp.
Expr emit_shuffle(Point& point, const ir::Op& op);

// In element_access.cpp. The first two give zero where `inside` is false.
Expr load_or_zero(const Context& context, Expr address, Expr inside, DType dtype);
Expr gather_lanes(const Context& context, Expr base, Expr offsets, Expr inside, DType dtype);
Expr emit_gather(Point& point, const ir::Op& op);
Expr emit_fetch(Point& point, const ir::Op& op);    // a ScatterAdd that gives the old value
void emit_scatter(Point& point, const ir::Op& op);  // also ScatterAdd

}  // namespace zellige::cpu
