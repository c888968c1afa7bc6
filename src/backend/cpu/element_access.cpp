#include "backend/cpu/access_path.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

// The elements that the lanes of a point address. Each part stays a scalar if its indices are.
struct Elements {
  Elements(Point& point, const ir::ElementAccess& access) {
    const Context& context = point.context;
    Builder& builder = context.builder;
    base = context.data(access.array);
    base_inside = builder.constant(builder.type_of(DType::Bool), 1);
    for (int axis = 0; axis < access.indices.size(); ++axis) {
      const Expr index = point.read(access.indices[axis]);
      const Expr size = builder.resize(context.size(access.array, axis), index.element_type());
      const Expr stride = context.stride(access.array, axis);
      if (index.lanes() > 1) {
        varying.push_back({axis, index, size, stride});
      } else {
        base = builder.advance(base, builder.resize(index, DType::I64) * stride);
        base_inside = base_inside & below(index, size);
      }
    }
  }

  Expr inside() const {
    Expr mask = base_inside;
    for (const Axis& axis : varying) mask = mask & below(axis.index, axis.size);
    return mask;
  }

  Expr offsets() const {
    Expr sum = base.builder->int64(0);
    for (const Axis& axis : varying) sum = sum + base.builder->resize(axis.index, DType::I64) * axis.stride;
    return sum;
  }

  bool may_be_in_order(const ir::Type& array) const {
    return varying.size() == 1 && varying[0].number == array.unit_axis;
  }

  // Whether the lanes are `step` apart and inside the array. It is tested as it runs, so that it holds however the
  // index was worked out: clamped, wrapped or read from a table.
  Expr are_in_order(int step = 1) const {
    Builder& builder = *base.builder;
    const Expr index = varying[0].index, first = builder.lane(index, 0);
    const Expr steps = builder.resize(builder.lane_numbers(DType::I32, index.lanes()), first.type()) * step;
    return base_inside & builder.all(equal(index, first + steps) & below(index, varying[0].size));
  }

  Expr first_address() const {
    Builder& builder = *base.builder;
    return builder.advance(base, builder.resize(builder.lane(varying[0].index, 0), DType::I64) * varying[0].stride);
  }

  struct Axis {
    int number;
    Expr index, size, stride;
  };

  Expr base, base_inside;     // from the indices that all lanes share
  std::vector<Axis> varying;  // the others
};

// Lets a loop read the lanes of a vector.
class SpilledVector {
 public:
  SpilledVector(Expr value, DType dtype, int lanes)
      : dtype_(dtype), slot_(value.builder->stack_slot(lanes * bytes_of(dtype))) {
    value.builder->store(slot_, value.builder->splat(value, lanes));
  }

  Expr address_of(Expr lane) const { return slot_.builder->advance(slot_, lane * bytes_of(dtype_)); }
  Expr operator[](Expr lane) const { return slot_.builder->load(address_of(lane), dtype_); }

 private:
  DType dtype_;
  Expr slot_;
};

// Gives the old value.
Expr update(const ir::Op& op, Expr address, Expr value) {
  const ir::Reduction reduction = op.attributes.reduction;
  return reduction == ir::Reduction::Sum
             ? address.builder->atomic_add(address, value)
             : address.builder->atomic_extreme(address, value, reduction == ir::Reduction::Max);
}

}  // namespace

Expr load_or_zero(const Context& context, Expr address, Expr inside, DType dtype) {
  return select(inside, context.builder.load(select(inside, address, context.arena(0)), dtype), 0);
}

Expr gather_lanes(const Context& context, Expr base, Expr offsets, Expr inside, DType dtype) {
  Builder& builder = context.builder;
  if (context.target.has_gather && bytes_of(dtype) >= 4) return builder.gather(base, offsets, inside, dtype);
  const int lanes = offsets.lanes();
  const SpilledVector places(offsets, DType::I64, lanes), mask(inside, DType::Bool, lanes);
  const SpilledVector values(builder.zero(dtype), dtype, lanes);
  builder.repeat(lanes, 1, [&](Expr lane) {
    const Expr address = builder.advance(base, places[lane]);
    builder.store(values.address_of(lane), load_or_zero(context, address, mask[lane], dtype));
  });
  return builder.load(values.address_of(builder.int64(0)), dtype, lanes);
}

Expr emit_fetch(Point& point, const ir::Op& op) {
  Builder& builder = point.context.builder;
  const ir::ElementAccess access(op);
  const Elements element(point, access);
  const Expr value = point.read(access.value);
  return builder.branch(
      element.inside() & point.read(access.predicate), [&] { return Exprs{update(op, element.base, value)}; },
      [&] { return Exprs{builder.zero(point.context.type(access.value).dtype)}; })[0];
}

Expr emit_gather(Point& point, const ir::Op& op) {
  const Context& context = point.context;
  Builder& builder = context.builder;
  const ir::ElementAccess access(op);
  const ir::Type& array = context.type(access.array);
  const Elements elements(point, access);
  if (elements.varying.empty()) return load_or_zero(context, elements.base, elements.base_inside, array.dtype);

  const int lanes = point.domain.lanes;
  const auto any_order = [&] {
    return Exprs{gather_lanes(context, elements.base, elements.offsets(), elements.inside(), array.dtype)};
  };
  if (!elements.may_be_in_order(array)) return any_order()[0];
  if (const auto found = context.prefetches.gathers.find(&op); found != context.prefetches.gathers.end()) {
    const Expr history = context.arena(found->second);
    builder.when(equal(point.row | point.col, 0), [&] { guess_next(elements.first_address(), history); });
    builder.prefetch(guess_from_last(elements.first_address(), history));
  }
  const auto as_vector = [&] { return Exprs{builder.load(elements.first_address(), array.dtype, lanes)}; };
  return builder.branch(elements.are_in_order(), as_vector, any_order)[0];
}

void emit_scatter(Point& point, const ir::Op& op) {
  Builder& builder = point.context.builder;
  const ir::ElementAccess access(op);
  const Elements elements(point, access);
  const Expr wanted = elements.inside() & point.read(access.predicate) & point.is_live();
  const Expr value = point.read(access.value);
  const auto write = [&](Expr offset, Expr element) {
    const Expr address = builder.advance(elements.base, offset);
    if (op.kind == ir::OpKind::Scatter) return builder.store(address, element);
    update(op, address, element);
  };
  const int lanes = point.domain.lanes;
  if (lanes == 1) return builder.when(wanted, [&] { write(elements.offsets(), value); });

  const auto any_order = [&] {
    const SpilledVector offsets(elements.offsets(), DType::I64, lanes), mask(wanted, DType::Bool, lanes);
    const SpilledVector values(value, point.context.type(access.value).dtype, lanes);
    builder.repeat(lanes, 1, [&](Expr lane) { builder.when(mask[lane], [&] { write(offsets[lane], values[lane]); }); });
  };
  if (op.kind != ir::OpKind::Scatter || !elements.may_be_in_order(point.context.type(access.array))) return any_order();
  const auto as_vector = [&] { builder.store(elements.first_address(), builder.splat(value, lanes)); };
  const auto by_twos_or_any_order = [&] {
    if (!moves_every_other(lanes, bytes_of(point.context.type(access.value).dtype), true)) return any_order();
    const auto by_twos = [&] { builder.store_every_other(elements.first_address(), builder.splat(value, lanes)); };
    builder.either(elements.are_in_order(2) & builder.all(wanted), by_twos, any_order);
  };
  builder.either(elements.are_in_order() & builder.all(wanted), as_vector, by_twos_or_any_order);
}

}  // namespace zellige::cpu
