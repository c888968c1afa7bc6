#include "language/lists.h"

#include "language/extents.h"
#include "language/tracer.h"

namespace zellige::lang {

// No entry counts as either end of the clamp.
Expr ListQuery::block_of(const Expr& at) const {
  return cast(clamp(floor_div(at, size), kStrayEntry - 1, kNoLength), DType::I32);
}

Expr ListQuery::meaning_of(const Expr& entry) const {
  const Expr wide = cast(entry, DType::I64);
  const Expr exists = (wide >= kUnusedEntry) & (wide <= block_of(minimum(length, kNoLength) - 1));
  return where(exists, cast(wide, DType::I32), kStrayEntry);
}

Expr is_listed(const Ref& table, const ListQuery& query) {
  Tracer& tracer = Tracer::current();
  std::vector<Expr> operands = query.indices;
  operands.insert(operands.end(), {query.position, query.size, query.length});
  if (tracer.is_function()) {
    std::vector<ir::Value> values = tracer.values_of(operands);
    values.insert(values.begin(), tracer.value_of(table));
    return tracer.expr_of(tracer.emit(ir::OpKind::Listed, std::move(values), ir::Type::scalar(DType::Bool)));
  }

  const Expr wanted = Tracer::without_extents(query.block_of(query.position));
  Expr is_inside = constant(true, DType::Bool);
  std::vector<Expr> place;
  for (int axis = 0; axis < query.indices.size(); ++axis) {
    place.push_back(Tracer::without_extents(query.indices[axis]));
    is_inside = is_inside & (place.back() >= 0) & (place.back() < table.size(axis));
  }
  Var is_found(is_inside & (wanted > kNoLength));  // false, in the result's shape
  loop(0, table.size(table.rank() - 1), [&](const Expr& slot) {
    std::vector<Expr> entry = place;
    entry.push_back(slot);
    is_found = is_found | (query.meaning_of(table.at(entry)) == wanted);
  });
  return inherit_extents(is_found & is_inside, operands);
}

}  // namespace zellige::lang
