#include <algorithm>
#include <map>
#include <set>

#include "ir/verify.h"
#include "passes/view_rewriter.h"
#include "passes/views.h"
#include "support/check.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

enum class Route : uint8_t { Plain, Strided, NotStrided, Aliased };
struct Access {
  const Op* op;
  Route route;
};

// All memory ops, in order. A back end keeps accesses in order only within one array value.
std::vector<Access> route_accesses(const ir::Program& program) {
  const std::vector<const Op*> definitions = ir::definitions(program);
  const auto root_of = [&](Value array) { return passes::root_of(definitions, array); };
  std::vector<Access> accesses;
  for (const Op* grid : ir::grids(program)) {
    const size_t first = accesses.size();
    std::map<Value, std::set<Value>> ways;
    std::set<Value> written;
    ir::walk(grid->blocks[0], [&](const Op& op) {
      if (!ir::reads_memory(op.kind) && !ir::writes_memory(op.kind)) return;
      const Value array = op.operands[0], root = root_of(array);
      const Route route = array == root                 ? Route::Plain
                          : program.type(array).strided ? Route::Strided
                                                        : Route::NotStrided;
      accesses.push_back({&op, route});
      if (op.kind == LoadPages) {
        const Value table = ir::PagedAccess(op).table;
        if (table != root_of(table) && !program.type(table).strided) accesses.back().route = Route::NotStrided;
      }
      ways[root].insert(array);
      if (ir::writes_memory(op.kind)) written.insert(root);
    });
    for (Access& access : std::span(accesses).subspan(first)) {
      const Value root = root_of(access.op->operands[0]);
      if (access.route == Route::Strided && written.contains(root) && ways[root].size() > 1)
        access.route = Route::Aliased;
    }
  }
  return accesses;
}

// Elements of an array, of which those count that meet all the conditions.
struct Elements {
  Value array;
  std::vector<Value> indices, conditions;
};

class Gatherer : public ViewRewriter {
 public:
  explicit Gatherer(const ir::Program& source) : ViewRewriter(source), accesses_(route_accesses(source)) {}

 private:
  std::vector<Value> rewrite_access(const Op& op, std::vector<Value> operands, int number) override {
    if (accesses_[number].route <= Route::Strided) return copy(op, std::move(operands));
    const int rank = result_.type(operands[0]).rank();
    Elements elements{operands[0], {}, {}};
    for (int axis = 0; axis < rank; ++axis) elements.indices.push_back(cast(operands[1 + axis]));
    if (op.kind == Load || op.kind == Store || op.kind == AtomicAdd) spread(op, operands, elements);
    if (op.kind == Scatter || op.kind == ScatterAdd) elements.conditions.push_back(operands.back());
    while (const Op* view = view_of(elements.array)) descend(*view, elements);

    if (ir::reads_memory(op.kind)) return {gather(elements, source_.type(op.result()))};
    const Value value = operands[op.kind == Store || op.kind == AtomicAdd ? rank + 3 : rank + 1];
    std::vector<Value> all{elements.array};
    all.insert(all.end(), elements.indices.begin(), elements.indices.end());
    all.insert(all.end(), {value, all_of(elements.conditions)});
    if (op.kind == ScatterAdd) return copy(op, std::move(all));
    append({op.kind == AtomicAdd ? ScatterAdd : Scatter, std::move(all), {}, {}, {}});
    return {};
  }

  // From a tile's origin to all its elements.
  void spread(const Op& op, const std::vector<Value>& operands, Elements& elements) {
    const Type& tile = source_.type(ir::TileAccess(op).tile);
    for (const int side : {0, 1}) {
      const Type line = Type::tile(DType::I32, side == 0 ? tile.rows() : 1, side == 0 ? 1 : tile.cols());
      const Value offsets = tile.extent(side) == 1 ? constant(0) : cast(make(Iota, {}, line, {.axis = side}));
      elements.conditions.push_back(compute(Lt, {offsets, cast(operands[1 + elements.indices.size() + side])}));
      const int axis = side == 0 ? op.attributes.row_axis : op.attributes.col_axis;
      if (axis != ir::kNoAxis) elements.indices[axis] = compute(Add, {elements.indices[axis], offsets});
    }
  }

  void descend(const Op& view, Elements& elements) {
    std::vector<Value>& indices = elements.indices;
    const ir::Attributes& attributes = view.attributes;
    const int first = attributes.axis, last = static_cast<int>(indices.size()) - 1;
    if (view.kind == ViewSlice) {
      indices[first] =
          multiply_add(flatten(elements, first, first + 1), constant(attributes.step), cast(view.operands[1]));
    } else if (view.kind == ViewPick) {
      indices.insert(indices.begin() + first, cast(view.operands[1]));
    } else if (view.kind == ViewPermute) {
      const std::vector<Value> seen = indices;
      for (size_t axis = 0; axis < seen.size(); ++axis) indices[attributes.order[axis]] = seen[axis];
    } else if (view.kind == ViewSwizzle) {
      const Value line = compute(FloorDiv, {flatten(elements, first, last), constant(128 / attributes.span)});
      const Value chunks = compute(And, {line, constant(attributes.span / 16 - 1)});
      const Value flipped = compute(Mul, {chunks, constant(16 / bytes_of(result_.type(elements.array).dtype))});
      indices[last] = compute(Xor, {flatten(elements, last, last + 1), flipped});
    } else {
      const int end = first + axes_made(view);
      const Value flat = flatten(elements, first, end);
      if (attributes.span == 0) elements.conditions.push_back(compute(Eq, {flat, constant(0)}));
      const std::vector<Value> position = unflatten(view, flat);
      indices.insert(indices.erase(indices.begin() + first, indices.begin() + end), position.begin(), position.end());
    }
    elements.array = view.operands[0];
  }

  // The row-major number of the elements among these axes, which they must be inside. Clamping them as well changes
  // nothing that counts, but gives the arithmetic ranges in which it narrows.
  Value flatten(Elements& elements, int first, int end) {
    Value flat = constant(0);
    for (int axis = first; axis < end; ++axis) {
      const Value index = elements.indices[axis], size = size_of(elements.array, axis);
      elements.conditions.push_back(is_inside(index, elements.array, axis));
      const Value clamped = compute(Max, {compute(Min, {index, compute(Sub, {size, constant(1)})}), constant(0)});
      flat = multiply_add(flat, size, clamped);
    }
    return flat;
  }

  Value all_of(const std::vector<Value>& conditions) {
    Value all = constant(1, DType::Bool);
    for (const Value condition : conditions) all = compute(And, {all, condition});
    return all;
  }

  // A gather has no predicate, so each condition sends an index outside: one that has its shape, if there is one.
  Value gather(Elements elements, const Type& type) {
    std::vector<Value> operands = std::move(elements.indices);
    for (size_t i = 0; i < elements.conditions.size() && !operands.empty(); ++i) {
      const Type shape = result_.type(elements.conditions[i]);
      const auto wide_enough = std::ranges::find_if(operands, [&](Value index) {
        return result_.type(index).rows() >= shape.rows() && result_.type(index).cols() >= shape.cols();
      });
      Value& index = wide_enough != operands.end() ? *wide_enough : operands[0];
      index = compute(Select, {elements.conditions[i], index, constant(-1)});
    }
    const Type gathered = ir::broadcast_type(result_, operands, type.dtype);
    operands.insert(operands.begin(), elements.array);
    Value value = emit(Gather, operands, gathered);
    if (operands.size() == 1) {
      const DType computed = ir::computed_as(type.dtype);
      value = compute(Select, {all_of(elements.conditions), cast(value, computed), constant(0, computed)});
      value = cast(value, type.dtype);
    }
    return result_.type(value) == type ? value : emit(Broadcast, {value}, type);
  }

  std::vector<Access> accesses_;
};

std::string outcome_of(const Access& access, const std::string& obstacle) {
  const ir::OpKind kind = access.op->kind;
  if (access.route == Route::Plain) return "simplified to an access of the array itself";
  if (access.route == Route::Strided) return "simplified to strides";
  if (!ir::loads_tile(kind) && kind != Store && kind != AtomicAdd) return "its indices are mapped one by one";
  const std::string fallback =
      concat("not simplified, so it ", ir::loads_tile(kind) ? "gathers" : "scatters", ", because ");
  if (access.route == Route::Aliased) return fallback + "the grid writes this memory and reaches it in another way too";
  if (!obstacle.empty()) return fallback + obstacle;
  return fallback + "a reshape joins axes that do not follow each other in memory, or a slice leaves its array";
}

}  // namespace

Value root_of(const std::vector<const Op*>& definitions, Value array) {
  while (definitions[array.id] != nullptr && ir::is_view(definitions[array.id]->kind))
    array = definitions[array.id]->operands[0];
  return array;
}

ir::Program gather_views(const ir::Program& program) { return Gatherer(program).run(); }

std::string explain_views(const ir::Program& classed, const std::vector<FoldedViews::Note>& notes) {
  const std::vector<Access> accesses = route_accesses(classed);
  std::string text = notes.empty() ? "" : "through views:\n";
  for (const FoldedViews::Note& note : notes)
    text += concat("  ", note.subject, ": ", outcome_of(accesses[note.access], note.obstacle), "\n");
  return text;
}

}  // namespace zellige::passes
