#include <set>

#include "ir/verify.h"
#include "passes/passes.h"
#include "passes/rewriter.h"
#include "passes/views.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

class PageGatherer : public Rewriter {
 public:
  PageGatherer(const ir::Program& source, const TakesPages& takes)
      : Rewriter(source), takes_(takes), definitions_(ir::definitions(source)) {}

 private:
  std::vector<Value> rewrite(const Op& op, std::vector<Value> operands) override {
    if (op.kind == Grid) find_written(op);
    if (op.kind != LoadPages) return copy(op, std::move(operands));
    const ir::PagedAccess access(op);
    if (takes_ && is_plain(access.array) && is_plain(access.table) && takes_(source_, op))
      return copy(op, std::move(operands));
    return {gather({LoadPages, std::move(operands), op.results, op.attributes, {}}, source_.type(op.result()))};
  }

  void find_written(const Op& grid) {
    written_.clear();
    ir::walk(grid.blocks[0], [&](const Op& op) {
      if (op.kind == Scratch) written_.insert(op.result());
      if (ir::writes_memory(op.kind)) written_.insert(root_of(definitions_, op.operands[0]));
    });
  }

  bool is_plain(Value array) const {
    const Value root = root_of(definitions_, array);
    return !written_.contains(root) && (array == root || source_.type(array).strided);
  }

  Value number(int64_t value) {
    return emit(Constant, {}, Type::scalar(DType::I64), {.value = ir::Scalar::from_int(value)});
  }
  Value wide(Value index) { return emit(Cast, {index}, result_.type(index).with_dtype(DType::I64)); }
  Value compute(ir::OpKind kind, const std::vector<Value>& operands) {
    return emit(kind, operands, ir::elementwise_type(result_, kind, operands));
  }
  Value elements(Value array, std::vector<Value> indices) {
    const Type type = ir::broadcast_type(result_, indices, result_.type(array).dtype);
    indices.insert(indices.begin(), array);
    return emit(Gather, std::move(indices), type);
  }
  // A gather has no predicate, so an index that must not be read is sent outside.
  Value only_if(Value condition, Value index) { return compute(Select, {condition, index, number(-1)}); }

  Value gather(const Op& op, const Type& tile) {
    const ir::PagedAccess access(op);
    std::vector<Value> indices = access.origin;
    Value live[2];
    for (const int side : {0, 1}) {
      const Type line = Type::tile(DType::I32, side == 0 ? tile.rows() : 1, side == 0 ? 1 : tile.cols());
      const Value offsets = wide(emit(Iota, {}, line, {.axis = side}));
      live[side] = compute(Lt, {offsets, wide(side == 0 ? access.valid_rows : access.valid_cols)});
      const int axis = side == 0 ? op.attributes.row_axis : op.attributes.col_axis;
      if (axis != ir::kNoAxis) indices[axis] = compute(Add, {wide(indices[axis]), offsets});
    }

    const Value slots = number(result_.type(access.array).shape[access.slot_axis]);
    const Value position = indices[access.slot_axis], entry = compute(FloorDiv, {position, slots});
    const Value entries = wide(emit(Size, {access.table}, Type::scalar(DType::I32), {.axis = op.attributes.span}));
    const Value is_listed = compute(And, {compute(Le, {number(0), entry}), compute(Lt, {entry, entries})});
    std::vector<Value> place(access.table_indices.begin(), access.table_indices.end());
    place.push_back(entry);
    indices[access.page_axis] = elements(access.table, std::move(place));
    indices[access.slot_axis] = only_if(compute(And, {live[access.side], is_listed}), compute(Mod, {position, slots}));

    const int across = access.side == 0 ? op.attributes.col_axis : op.attributes.row_axis;
    Value& index = indices[across == ir::kNoAxis ? access.slot_axis : across];
    index = only_if(live[1 - access.side], index);
    return elements(access.array, std::move(indices));
  }

  const TakesPages& takes_;
  std::vector<const Op*> definitions_;
  std::set<Value> written_;  // by the current grid
};

}  // namespace

ir::Program gather_pages(const ir::Program& program, const TakesPages& takes) {
  return PageGatherer(program, takes).run();
}

}  // namespace zellige::passes
