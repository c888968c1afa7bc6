#include "backend/cpu/context.h"

#include <utility>

#include "backend/cpu/compile.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/steps.h"
#include "support/check.h"

namespace zellige::cpu {

using ir::Op;
using ir::OpKind;
using ir::Value;

// Constants are added last, so that the neighbours of an element share its address register.
Expr View::at(Expr row, Expr col) const {
  Builder& builder = *base.builder;
  const auto [first_row, rows] = builder.split_constant(row);
  const auto [first_col, cols] = builder.split_constant(col);
  const Expr corner = builder.advance(base, first_row * pitch + first_col * element_bytes);
  return builder.advance(corner, rows * pitch + cols * element_bytes);
}

Exprs View::rows_up_to(Expr end, Expr first, int count) const {
  Exprs starts = {at(first, first.like(0))};
  for (int i = 1; i < count; ++i)
    starts.push_back(base.builder->advance(starts.back(), select(end - first > i, pitch, 0)));
  return starts;
}

GridPlan::GridPlan(const ir::Program& program, const Op& grid, const Target& target)
    : target(target),
      parameters(parameters_of(grid)),
      oriented(orient(program, grid, target)),
      demands(find_demands(oriented.program, EdgeReader(program, oriented.program, parameters), target)),
      fusion(fuse(oriented.program, target, demands.stops_late)),
      buffers(assign_buffers(oriented.program, fusion, target)),
      prefetches(plan_prefetches(oriented.program, fusion, buffers)) {
  if (buffers.arena_bytes > kMaxArenaBytes) {
    fail<CompileError>("kernel ", program.name, " keeps ", buffers.arena_bytes >> 20,
                       " MiB of tiles for each thread, and the limit on a CPU is ", kMaxArenaBytes >> 20,
                       " MiB; use smaller tiles");
  }
}

Context::Context(Builder& builder, const GridPlan& plan, Expr arguments, Expr arena, Expr locks)
    : builder(builder),
      plan(plan),
      target(plan.target),
      program(plan.oriented.program),
      demands(plan.demands),
      fusion(plan.fusion),
      prefetches(plan.prefetches),
      locks(locks),
      buffers_(plan.buffers),
      arguments_(arguments),
      arena_(arena),
      scalars_(program.types.size()) {
  int slot = 0;
  for (const Value parameter : plan.parameters) {
    first_slots_[parameter] = slot;
    slot += slots_of(type(parameter));
  }
}

// Arguments are read at each use, which spares the register allocator values that live through the whole function.
Expr Context::argument(Value parameter, int slot, LLVMTypeRef type) const {
  return builder.load_invariant(builder.advance(arguments_, 8 * (first_slots_.at(parameter) + slot)), type);
}

Expr Context::scalar(Value value) const {
  if (scalars_[value.id]) return scalars_[value.id];
  const DType dtype = type(value).dtype;
  if (dtype == DType::Bool) return unequal(argument(value, 0, builder.int_type(8)), 0);
  return argument(value, 0, builder.type_of(dtype));
}

Expr Context::data(Value array) const {
  return fusion.is_scratch(array) ? arena(buffers_.offsets[array.id]) : argument(array, 0, builder.address_type());
}

Expr Context::size(Value array, int axis) const {
  const int64_t pinned = type(array).shape[axis];
  return pinned == ir::kDynamic ? argument(array, 1 + axis, builder.int_type(64)) : builder.int64(pinned);
}

Expr Context::stride(Value array, int axis) const {
  if (fusion.is_scratch(array)) return builder.int64(dense_bytes_from(type(array), axis + 1));
  if (axis == type(array).unit_axis) return builder.int64(bytes_of(type(array).dtype));
  return argument(array, 1 + type(array).rank() + axis, builder.int_type(64));
}

Expr Context::count_of(const Bound& bound) const {
  constexpr int64_t kFarAway = int64_t{1} << 32;  // from any array, yet far from overflowing
  const bool is_scalar = bound.end && type(bound.end).is_scalar();
  const Expr end = is_scalar   ? builder.resize(scalar(bound.end), DType::I64)
                   : bound.end ? size(bound.end, bound.number)
                               : builder.int64(bound.number);
  if (!bound.origin) return end;
  const Expr origin = builder.resize(scalar(bound.origin), DType::I64);
  const bool may_overflow = !is_scalar && bound.number >= 0 && type(bound.origin).dtype == DType::I64;
  return end - (may_overflow ? at_least(origin, -kFarAway) : origin);
}

Expr Context::count(const Edges& edges, int extent) const {
  if (edges.empty()) return builder.int64(extent);
  if (const auto found = known_counts.find({edges, extent}); found != known_counts.end()) return found->second;
  Expr furthest = builder.int64(0);
  for (const Edge& edge : edges) {
    Expr least = builder.int64(extent);
    for (const Bound& bound : edge.bounds) least = at_most(least, count_of(bound));
    if (edge.granule > 1) least = at_most(rounded_up(at_least(least, 1), edge.granule), extent);
    furthest = at_least(furthest, least);
  }
  return furthest;
}

void Context::prepare_count(const Edges& edges, int extent) {
  if (!edges.empty()) known_counts.emplace(std::pair(edges, extent), count(edges, extent));
}

Expr Context::reach(const Edges& edges, int extent, int granule) const {
  const Expr positions = at_least(count(edges, extent), 1);
  return granule == 1 ? positions : at_most(rounded_up(positions, granule), extent);
}

Expr Context::demanded(Value tile, int side, int granule) const {
  return reach(demands.of_tiles[tile.id][side].edges, type(tile).extent(side), granule);
}

View Context::in_arena(int64_t offset, const Layout& layout) const {
  return {arena(offset), builder.int64(layout.pitch()), layout.element_bytes};
}

View Context::view(Value tile) const {
  if (!fusion.in_memory[tile.id]) {
    const Op& alias = *fusion.definitions[tile.id];
    ZL_ASSERT(is_alias(program, alias), "a ", name_of(alias.kind), " has no place in memory");
    return {view(alias.operands[0]).base, builder.int64(layout(tile).pitch()), layout(tile).element_bytes};
  }
  const auto loaded = views_.find(tile);
  return loaded == views_.end() ? buffer(tile) : loaded->second;
}

bool Context::shares_buffer(Value written, Value read) const {
  return fusion.in_memory[read.id] && buffers_.offsets[written.id] == buffers_.offsets[read.id];
}

bool Context::shares_bytes(Value written, Value read) const {
  return shares_buffer(written, read) && !views_.contains(read);
}

Point::Point(const Context& context, const Step& step, Expr row, Expr col, Known known, const Sweep& sweep, Trip* trip)
    : context(context),
      domain(context.domain(step)),
      row(row),
      col(col),
      cols(col.like(domain.cols)),
      sweep(sweep),
      trip(trip),
      known_(std::move(known)) {
  for (const Op* op : step.fused)
    if (!context.fusion.is_under_shuffle(*op)) known_[op->result()] = compute(*op);
}

Expr Point::read(Value value) {
  if (context.type(value).is_scalar()) return context.scalar(value);
  Expr& known = known_[value];
  if (!known) known = read_tile(value);
  return known;
}

Expr Point::read_tile(Value tile) {
  const Op* op = context.fusion.definitions[tile.id];
  if (!context.fusion.in_memory[tile.id] && op->kind != OpKind::Transpose) return compute(*op);
  const Layout layout = context.layout(tile);
  const Expr address = context.view(tile).at(layout.rows > 1 ? row : row.like(0), layout.cols > 1 ? col : col.like(0));
  return context.builder.load(address, context.type(tile).dtype, layout.lanes);
}

Expr Point::compute(const Op& op) {
  Builder& builder = context.builder;
  const ir::Type& type = context.type(op.result());
  switch (op.kind) {
    case OpKind::Constant:
      return is_float(type.dtype) ? builder.zero(type.dtype).like(op.attributes.value.as_float())
                                  : builder.zero(type.dtype).like(op.attributes.value.as_int());
    case OpKind::Size:
      return builder.resize(context.size(op.operands[0], op.attributes.axis), DType::I32);
    case OpKind::Iota:
      if (type.cols() > 1) return builder.resize(col, DType::I32) + builder.lane_numbers(DType::I32, domain.lanes);
      return type.rows() > 1 ? builder.resize(row, DType::I32) : builder.zero(DType::I32);
    case OpKind::Broadcast:
    case OpKind::Copy:
      return read(op.operands[0]);
    case OpKind::UnpackBits:
      return unpack_bits(op);
    case OpKind::Shuffle:
      return emit_shuffle(*this, op);
    case OpKind::ScatterAdd:
      return emit_fetch(*this, op);
    case OpKind::Gather:
      return emit_gather(*this, op);
    default: {
      Exprs operands;
      for (const Value operand : op.operands) operands.push_back(read(operand));
      return emit_elementwise(context.target, op.kind, context.type(op.operands.back()).dtype, type.dtype, operands);
    }
  }
}

Expr Point::unpack_bits(const Op& op) {
  Builder& builder = context.builder;
  const bool along_rows = op.attributes.axis == 0;
  const Expr position = along_rows ? row : col;
  Expr words = context.view(op.operands[0]).base;
  for (int i = 1; i < op.operands.size(); ++i)
    words = select(position >= 32 * i, context.view(op.operands[i]).base, words);
  const Expr bit = builder.resize(position, DType::I32) & 31;
  if (along_rows) {
    return unequal(builder.load(builder.advance(words, col * 4), DType::I32, domain.lanes) & (bit.like(1) << bit), 0);
  }
  const Expr lanes = builder.lane_numbers(DType::I32, domain.lanes);
  return unequal((builder.load(builder.advance(words, row * 4), DType::I32) >> bit) & (lanes.like(1) << lanes), 0);
}

Expr Point::is_live() const {
  Builder& builder = context.builder;
  if (!domain.is_padded() && cols.ref == cols.like(domain.cols).ref)
    return builder.constant(builder.type_of(DType::Bool, domain.lanes), 1);
  return builder.lane_numbers(DType::I32, domain.lanes) < builder.resize(cols - col, DType::I32);
}

}  // namespace zellige::cpu
