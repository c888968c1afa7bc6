// Kernels, grids, loops and branches.
#include <algorithm>
#include <map>
#include <utility>

#include "ir/verify.h"
#include "language/dependence.h"
#include "language/extents.h"
#include "language/held.h"
#include "language/ranks.h"
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/front_end.h"

namespace zellige::lang {
namespace {

using ir::OpKind;
using ir::Value;

// The Vars that are alive where a loop or a branch starts. Each is a run of IR values: its parts, and then the first,
// end and length of each axis.
class State {
 public:
  explicit State(Tracer& tracer)
      : tracer_(tracer), vars_(tracer.vars), older_axes_(static_cast<int>(tracer.loop_axes.size())) {
    for (const Var* var : vars_) {
      runs_.push_back({is_bound_.size(), var->rank() > 2 ? carried_parts(*var).size() : 1});
      is_bound_.resize(is_bound_.size() + runs_.back().parts, false);
      is_bound_.resize(is_bound_.size() + 3 * size_t(var->rank()), true);
    }
  }

  size_t size() const { return vars_.size(); }
  int rank(size_t var) const { return vars_[var]->rank(); }
  bool is_bound(size_t place) const { return is_bound_[place]; }
  size_t bounds_at(size_t var, int axis) const { return runs_[var].start + runs_[var].parts + 3 * size_t(axis); }

  // With no extents.
  Expr get(size_t var, std::span<const Value> values) const {
    if (rank(var) <= 2) return tracer_.expr_of(values[runs_[var].start]);
    std::vector<Expr> parts;
    for (const Value part : values.subspan(runs_[var].start, runs_[var].parts)) parts.push_back(tracer_.expr_of(part));
    return from_carried_parts(parts, vars_[var]->sides());
  }

  void set(size_t var, const Expr& tile, std::vector<Value>& values) const {
    size_t place = runs_[var].start;
    for (const Expr& part : carried_parts(tile)) values[place++] = tracer_.value_of(part);
  }

  // Also learns which loops the Vars' axes run along, but for the loops that begin inside.
  std::vector<Value> read() {
    require_alive();
    std::vector<Value> values(is_bound_.size());
    for (size_t i = 0; i < vars_.size(); ++i) {
      set(i, *vars_[i], values);
      for (int axis = 0; axis < rank(i); ++axis) {
        const Extent extent = extent_of(*vars_[i], axis);
        const int side = vars_[i]->side(axis);
        size_t place = bounds_at(i, axis);
        for (const Expr& bound : {extent.first.value_or(0), extent.end.value_or(side), extent.length.value_or(side)})
          values[place++] = tracer_.value_of(bound);
        if (extent.axis != Extent::kAnyAxis && extent.axis < older_axes_) runs_[i].loops[axis] = extent.axis;
      }
    }
    return values;
  }

  void write(std::span<const Value> values) const {
    require_alive();
    for (size_t i = 0; i < vars_.size(); ++i) {
      Expr value = get(i, values);
      for (int axis = 0; axis < rank(i); ++axis) {
        const auto bound = [&](int which) { return tracer_.expr_of(values[bounds_at(i, axis) + which]); };
        value =
            with_extent(value, axis, {bound(0), bound(1), bound(2), runs_[i].loops[axis].value_or(Extent::kAnyAxis)});
      }
      static_cast<Expr&>(*vars_[i]) = value;
    }
  }

 private:
  struct Run {
    size_t start, parts;
    std::optional<int> loops[kMaxTileRank] = {};
  };

  void require_alive() const {
    if (tracer_.vars.size() < vars_.size() || !std::equal(vars_.begin(), vars_.end(), tracer_.vars.begin()))
      fail<CompileError>("a Var from outside a loop or branch was destroyed inside it");
  }

  Tracer& tracer_;
  std::vector<Var*> vars_;
  int older_axes_;
  std::vector<Run> runs_;
  std::vector<bool> is_bound_;
};

Value value_like(Tracer& tracer, Value value) { return tracer.new_value(tracer.program().type(value)); }

// The places, among a State's values, of the bounds that each step would cut down to its own: those of `sum += tile`,
// where the tile may be shorter in one step than in another.
std::vector<size_t> bounds_cut_by_steps(const State& state, Value counter, const std::vector<Value>& carried,
                                        const std::vector<Value>& next) {
  std::vector<size_t> places;
  std::vector<Value> moving{counter};
  for (size_t i = 0; i < carried.size(); ++i) {
    if (next[i] == carried[i]) continue;
    state.is_bound(i) ? places.push_back(i) : moving.push_back(carried[i]);
  }
  const Facts& facts = Tracer::current().facts();
  std::erase_if(places, [&](size_t i) { return !facts.is_computed_from(next[i], carried[i]); });
  if (places.empty()) return {};
  Dependence dependence(Tracer::current().open_block());
  std::erase_if(places, [&](size_t i) { return !dependence.is_computed_from(next[i], carried[i]); });
  for (size_t i = 0; i < carried.size(); ++i)
    if (state.is_bound(i)) dependence.add(carried[i], next[i]);
  std::erase_if(places, [&](size_t i) {
    const std::set<Value> sources = dependence.sources_of(next[i]);
    return std::ranges::none_of(moving, [&](Value value) { return sources.contains(value); });
  });
  return places;
}

// A short step updates only its own part of such a tile, and leaves the rest as it was.
void keep_what_short_steps_miss(const State& state, Value counter, const std::vector<Value>& carried,
                                std::vector<Value>& next) {
  const std::vector<size_t> cut = bounds_cut_by_steps(state, counter, carried, next);
  const auto take = [&](size_t place) -> std::optional<Expr> {
    if (!std::ranges::binary_search(cut, place)) return {};
    return Tracer::current().expr_of(std::exchange(next[place], carried[place]));
  };
  for (size_t var = 0; var < state.size(); ++var) {
    for (int axis = 0; axis < state.rank(var); ++axis) {
      const size_t place = state.bounds_at(var, axis);
      const Extent step{take(place), take(place + 1), take(place + 2)};
      if (!step.first && !step.end) continue;
      state.set(var, fill_outside(state.get(var, next), axis, step, state.get(var, carried)), next);
    }
  }
}

bool is_computed_from(const Expr& after, const Expr& before) {
  Tracer& tracer = Tracer::current();
  // A Var gets a new recipe over the same parts in every loop and branch.
  std::vector<Expr> sources = before.rank() > 2 ? tracer.recipe_of(before).parts : std::vector<Expr>();
  sources.push_back(before);
  return std::ranges::any_of(sources, [&](const Expr& source) {
    return tracer.facts().is_computed_from(tracer.token_of(after), tracer.token_of(source));
  });
}

Value as_count(Tracer& tracer, const Expr& x, std::string_view what) {
  if (!x.is_scalar() || !is_integer(x.dtype())) fail<CompileError>(what, " must be an integer scalar");
  return tracer.value_of(cast(x, DType::I64));
}

}  // namespace

Var::Var(const Expr& initial) : Expr(as_carried(cast(initial, initial.dtype()))) {
  Tracer::current().vars.push_back(this);
}

Var::~Var() {
  if (Tracer* tracer = Tracer::current_or_null()) std::erase(tracer->vars, this);
}

Var& Var::operator=(const Expr& value) {
  const bool adapts = Tracer::is_number(value) && (is_float(dtype()) || !is_float(value.dtype()));
  const Expr next = adapts ? cast(value, dtype()) : value;
  if (next.dtype() != dtype())
    fail<CompileError>("a Var of ", name_of(dtype()), " is assigned ", name_of(next.dtype()), "; cast one of them");
  if (is_scalar() && !next.is_scalar()) fail<CompileError>("a scalar Var is assigned a tile; start it with `full`");
  Expr::operator=(is_scalar() ? next : as_carried(broadcast_to(next, sides())));
  return *this;
}

Var& Var::operator+=(const Expr& value) {
  const Expr total = *this + value;
  return *this = is_integer(dtype()) && is_integer(total.dtype()) ? cast(total, dtype()) : total;
}

// Tile ranges differ only between the steps of a loop that is traced, so here only slices can.
Expr UnrolledTile::after_step(const Expr& before, const Expr& after) {
  if (before.is_scalar() || before.sides() != after.sides()) return after;
  Expr tile = after;
  for (int axis = 0; axis < after.rank(); ++axis) {
    const Extent old = extent_of(before, axis), cut = extent_of(after, axis);
    if (cut.has_bounds_of(old) || cut.has_bounds_of({{}, cut.length, cut.length})) continue;
    if (!is_computed_from(after, before)) {
      steps_[axis].clear();
      continue;
    }
    const Expr end = minimum(old.end.value_or(after.side(axis)), cut.length.value_or(after.side(axis)));
    const Expr kept = fill_outside(tile, axis, cut, cast(before, after.dtype()));
    tile = with_extent(TileShape::of(tile).given_to(kept), axis, {old.first, end, cut.length, cut.axis});
    steps_[axis].push_back(cut);
  }
  return tile;
}

// What every step missed alike is padding.
Expr UnrolledTile::after_loop(const Expr& tile) const {
  Expr result = tile;
  for (int axis = 0; axis < tile.rank(); ++axis) {
    if (steps_[axis].empty()) continue;
    const Extent own = extent_of(tile, axis);
    const auto if_shared = [&](std::optional<Expr> Extent::*bound, int unbounded) {
      const Expr first = (steps_[axis].front().*bound).value_or(unbounded);
      Expr is_shared = true;
      for (const Extent& step : steps_[axis]) is_shared = is_shared & ((step.*bound).value_or(unbounded) == first);
      return where(is_shared, first, unbounded);
    };
    const int side = tile.side(axis);
    result = with_extent(result, axis,
                         {maximum(own.first.value_or(0), if_shared(&Extent::first, 0)),
                          minimum(own.end.value_or(side), if_shared(&Extent::end, side)), own.length, own.axis});
  }
  return result;
}

Kernel trace_kernel(const std::string& name, const std::function<void()>& body) {
  Tracer tracer(name, Tracer::Mode::Kernel);
  body();
  return tracer.finish_kernel();
}

Ref input(DType dtype, const std::vector<int64_t>& shape) {
  Tracer::current().require_top_level_of_kernel("input");
  return Tracer::current().add_array(ir::Type::array(dtype, shape));
}

Ref output(DType dtype, const std::vector<int64_t>& shape) {
  Tracer::current().require_top_level_of_kernel("output");
  return Tracer::current().add_array(ir::Type::array(dtype, shape, true));
}

Expr parameter(DType dtype) {
  Tracer::current().require_top_level_of_kernel("parameter");
  return Tracer::current().add_scalar(dtype);
}

Ref scratch(DType dtype, const std::vector<Expr>& shape) {
  Tracer& tracer = Tracer::current();
  if (tracer.is_in_grid()) {
    std::vector<int64_t> sizes;
    for (const Expr& size : shape) {
      const ir::Op* op = tracer.definition(tracer.value_of(size));
      if (op == nullptr || op->kind != OpKind::Constant || !is_integer(size.dtype()))
        fail<CompileError>("the sizes of scratch inside a grid must be plain integers");
      sizes.push_back(op->attributes.value.as_int());
    }
    return tracer.ref_of(tracer.emit(OpKind::Scratch, {}, ir::scratch_type(dtype, sizes)));
  }
  tracer.require_top_level_of_kernel("scratch");
  const int rank = static_cast<int>(shape.size());
  return tracer.ref_of(tracer.emit(OpKind::Alloc, tracer.values_of(shape), ir::allocation_type(dtype, rank)));
}

void require(const Expr& condition, const std::string& message, const std::vector<Expr>& numbers) {
  Tracer& tracer = Tracer::current();
  tracer.require_top_level_of_kernel("require");
  ir::Op op{OpKind::Require, {tracer.value_of(condition)}, {}, {.text = message}, {}};
  for (const Expr& number : numbers) op.operands.push_back(as_count(tracer, number, "a number in a message"));
  tracer.append(std::move(op));
}

void observe(const std::string& name, const Expr& value) {
  Tracer& tracer = Tracer::current();
  if (!tracer.is_in_grid()) fail<CompileError>("only a value inside a grid can be observed");
  const std::vector<Value> operands = tracer.values_of(
      {value, extent_of(value, 0).end.value_or(value.rows()), extent_of(value, 1).end.value_or(value.cols())});
  tracer.append({OpKind::Observe, operands, {}, {.text = name}, {}});
}

void grid(const Expr& count, const std::function<void(const Expr&)>& body, const Schedule& schedule) {
  Tracer& tracer = Tracer::current();
  tracer.require_top_level_of_kernel("grid");
  ir::Op op{OpKind::Grid, {as_count(tracer, count, "a grid's count")}, {}, {}, {}};
  op.attributes.schedule = {schedule.dynamic, schedule.warpgroups, schedule.stages,        schedule.brief,
                            schedule.rare,    schedule.skips_ones, schedule.blocks_at_once};
  State state(tracer);
  const std::vector<Value> before = state.read();
  const Value index = tracer.new_value(ir::Type::scalar(DType::I32));
  tracer.facts().note_not_negative(index);
  op.blocks.push_back(tracer.block({index}, [&] {
    body(cast(tracer.expr_of(index), DType::I64));
    return std::vector<Value>();
  }));
  if (state.read() != before)
    fail<CompileError>("a grid's indices run in parallel, so it cannot change a Var from outside; use atomic_add");
  settle_reads(op.blocks[0]);
  tracer.append(std::move(op));
}

void loop(const Expr& begin, const Expr& end, const std::function<void(const Expr&)>& body) {
  Tracer& tracer = Tracer::current();
  ir::Op op{
      OpKind::For, {as_count(tracer, begin, "a loop's begin"), as_count(tracer, end, "a loop's end")}, {}, {}, {}};
  State state(tracer);
  std::vector<Value> values = state.read();
  std::vector<Value> carried = values;
  for (size_t i = 0; i < carried.size(); ++i)
    tracer.facts().note_carried(carried[i] = value_like(tracer, values[i]), values[i]);
  const Value counter = value_like(tracer, op.operands[0]);
  if (tracer.facts().is_not_negative(op.operands[0])) tracer.facts().note_not_negative(counter);
  ir::Block block = tracer.block({counter}, [&] {
    state.write(carried);
    body(tracer.expr_of(counter));
    std::vector<Value> next = state.read();
    keep_what_short_steps_miss(state, counter, carried, next);
    return next;
  });

  // Only now is it known which of them the body changes.
  const std::vector<Value> next = std::exchange(block.yields, {});
  std::map<Value, Value> unchanged;
  for (size_t i = 0; i < values.size(); ++i) {
    if (next[i] == carried[i] || next[i] == values[i]) {
      unchanged[carried[i]] = values[i];
      continue;
    }
    op.operands.push_back(values[i]);
    block.arguments.push_back(carried[i]);
    block.yields.push_back(next[i]);
    op.results.push_back(values[i] = value_like(tracer, values[i]));
  }
  substitute(block, unchanged);
  op.blocks.push_back(std::move(block));
  tracer.append(std::move(op));
  state.write(values);
}

// The IR's loops cannot be left, so the steps run in rounds, each as long as all before it times three, and a round
// after the end has none. The steps that idle are thus at most three times those that run.
void loop_until(const Var& is_done, const Expr& steps, const std::function<void(const Expr&)>& body) {
  constexpr int kRounds = 31;
  if (!is_done.is_scalar() || is_done.dtype() != DType::Bool) fail<CompileError>("`loop_until` needs a bool scalar");
  loop(0, kRounds, [&](const Expr& round) {
    const Expr end = 4 << (2 * round);
    const Expr begin = where(round == 0, 0, end >> 2);
    loop(maximum(begin, 0), where(is_done, 0, minimum(end, steps)),
         [&](const Expr& step) { when(!is_done, [&] { body(step); }); });
  });
}

void loop_while(const std::function<Expr()>& condition, const std::function<void()>& body) {
  Var is_done(false);
  loop_until(is_done, INT64_MAX, [&](const Expr&) { when(condition(), body, [&] { is_done = true; }); });
}

void unrolled_loop(int begin, int end, const std::function<void(int)>& body) {
  const std::vector<Var*> vars = Tracer::current().vars;
  std::vector<UnrolledTile> tiles(vars.size());
  State state(Tracer::current());
  for (int step = begin; step < end; ++step) {
    std::vector<Expr> before;
    before.reserve(vars.size());
    for (const Var* var : vars) before.push_back(*var);
    body(step);
    state.read();  // which checks that they are still alive
    for (size_t i = 0; i < vars.size(); ++i) *vars[i] = tiles[i].after_step(before[i], *vars[i]);
  }
  for (size_t i = 0; i < vars.size(); ++i) *vars[i] = tiles[i].after_loop(*vars[i]);
}

void when(const Expr& condition, const std::function<void()>& then, const std::function<void()>& otherwise) {
  Tracer& tracer = Tracer::current();
  if (!condition.is_scalar() || condition.dtype() != DType::Bool)
    fail<CompileError>("`when` needs a bool scalar; to choose element by element, use `where`");
  ir::Op op{OpKind::If, {tracer.value_of(condition)}, {}, {}, {}};
  State state(tracer);
  std::vector<Value> values = state.read();
  for (const auto* branch : {&then, &otherwise}) {
    op.blocks.push_back(tracer.block({}, [&] {
      state.write(values);
      if (*branch) (*branch)();
      return state.read();
    }));
  }
  const std::vector<Value> first = std::exchange(op.blocks[0].yields, {});
  const std::vector<Value> second = std::exchange(op.blocks[1].yields, {});
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = first[i];
    if (first[i] == second[i]) continue;
    op.blocks[0].yields.push_back(first[i]);
    op.blocks[1].yields.push_back(second[i]);
    op.results.push_back(values[i] = value_like(tracer, values[i]));
  }
  tracer.append(std::move(op));
  state.write(values);
}

}  // namespace zellige::lang
