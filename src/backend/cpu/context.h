// What the emitters of one grid share.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "backend/cpu/buffers.h"
#include "backend/cpu/builder.h"
#include "backend/cpu/demand.h"
#include "backend/cpu/fusion.h"
#include "backend/cpu/layout.h"
#include "backend/cpu/orient.h"
#include "backend/cpu/prefetch.h"

namespace zellige::cpu {

// All that is decided about a grid before any code is emitted.
struct GridPlan {
  GridPlan(const ir::Program& program, const ir::Op& grid, const Target& target);
  GridPlan(const GridPlan&) = delete;  // the steps point into the program

  const Target& target;
  std::vector<ir::Value> parameters;
  OrientedGrid oriented;
  Demands demands;
  Fusion fusion;
  Buffers buffers;
  Prefetches prefetches;
};

// For a count that is not negative.
inline Expr whole_steps(Expr count, int step) { return count.builder->binary(LLVMUDiv, count, count.like(step)); }
inline Expr rounded_up(Expr count, int step) {
  return step == 1 ? count : whole_steps(count + (step - 1), step) * step;
}

// A tile with dense rows, in the arena or in a caller's array.
struct View {
  Expr base;
  Expr pitch;  // bytes from row to row
  int element_bytes = 0;

  Expr at(Expr row, Expr col) const;
  // Where `count` rows start, from `first` on, which is below `end`. The last row before `end` stands for any past it.
  Exprs rows_up_to(Expr end, Expr first, int count) const;
};

class Context {
 public:
  Context(Builder& builder, const GridPlan& plan, Expr arguments, Expr arena, Expr locks);

  const ir::Type& type(ir::Value value) const { return program.type(value); }
  Layout layout(ir::Value tile) const { return {type(tile), target}; }
  Layout domain(const Step& step) const { return {domain_of(program, *step.op), target}; }

  Expr scalar(ir::Value value) const;
  void set_scalar(ir::Value value, Expr scalar) { scalars_[value.id] = scalar; }

  // Where a tile is written, and where it is read. They differ for a load, which may be read in the caller's array.
  View buffer(ir::Value tile) const { return in_arena(buffers_.offsets[tile.id], layout(tile)); }
  View view(ir::Value tile) const;
  void set_view(ir::Value tile, const View& view) { views_[tile] = view; }
  bool shares_buffer(ir::Value written, ir::Value read) const;  // so they may share bytes
  bool shares_bytes(ir::Value written, ir::Value read) const;   // for certain
  View staging(const Layout& layout) const { return in_arena(buffers_.staging, layout); }
  Expr arena(int64_t offset) const { return builder.advance(arena_, offset); }

  Expr data(ir::Value array) const;
  Expr size(ir::Value array, int axis) const;    // int64
  Expr stride(ir::Value array, int axis) const;  // in bytes

  // The furthest of the edges, as an int64 from 0 to `extent`.
  Expr count(const Edges& edges, int extent) const;
  void prepare_count(const Edges& edges, int extent);  // once for all the steps that follow in this block
  // The same from 1 on, and rounded up to the granule.
  Expr reach(const Edges& edges, int extent, int granule = 1) const;
  Expr demanded(ir::Value tile, int side, int granule = 1) const;

  Builder& builder;
  const GridPlan& plan;
  const Target& target;
  const ir::Program& program;
  const Demands& demands;
  const Fusion& fusion;
  const Prefetches& prefetches;
  const Expr locks;
  std::vector<const ir::Op*> open_loops;  // outermost first
  int row_copies = 0;                     // the loads and stores so far that may copy row by row
  std::map<std::pair<Edges, int>, Expr> known_counts;

 private:
  View in_arena(int64_t offset, const Layout& layout) const;
  Expr count_of(const Bound& bound) const;
  Expr argument(ir::Value parameter, int slot, LLVMTypeRef type) const;

  const Buffers& buffers_;
  Expr arguments_, arena_;
  std::map<ir::Value, int> first_slots_;
  Exprs scalars_;
  std::map<ir::Value, View> views_;
};

// The columns that a vector takes as its loop goes round, which a shuffle has to know. Each is `number * step +
// offset`, for the number `counter / unit`, which is known to lie in [first, end). In shuffle.cpp, as is Trip.
struct Sweep {
  // Of a loop that counts in steps over as many whole ones as fit in `cols`, or of the constant that it ends with.
  static Sweep of_loop(Expr counter, int step, int cols, int offset);
  Expr number() const;
  Expr col() const;

  Expr counter;
  int unit = 1, first = 0, end = 1, step = 0, offset = 0;
};

class Trip;

// One vector of a step's domain: `lanes` elements of a row, from `col` on. Making one emits the step's fused ops there.
// A value that is the same in every lane stays a scalar.
class Point {
 public:
  using Known = std::map<ir::Value, Expr>;
  Point(const Context& context, const Step& step, Expr row, Expr col, Known known = {}, const Sweep& sweep = {},
        Trip* trip = nullptr);
  // Of a shuffle's tile. It emits only what is read.
  Point(const Context& context, const Layout& domain, Expr row, const Sweep& sweep, Trip& trip)
      : context(context), domain(domain), row(row), col(sweep.col()), sweep(sweep), trip(&trip) {}

  Expr read(ir::Value value);
  Expr read_lanes(ir::Value value) { return context.builder.splat(read(value), domain.lanes); }
  Expr compute(const ir::Op& op);
  // False in the lanes that only pad the row.
  Expr is_live() const;

  const Context& context;
  const Layout domain;
  const Expr row, col;
  Expr cols;          // where the live lanes of the row end
  const Sweep sweep;  // these two only in a loop nest
  Trip* const trip;

 private:
  Expr read_tile(ir::Value tile);
  Expr unpack_bits(const ir::Op& op);

  Known known_;
};

// The points that shuffles have read in one trip of a loop, so that neighbouring vectors share them.
class Trip {
 public:
  Point& point(const Context& context, const Layout& domain, Expr row, const Sweep& sweep);

 private:
  std::map<std::tuple<int, int, LLVMValueRef, int, int, int>, Point> points_;
};

}  // namespace zellige::cpu
