#include "backend/interpreter/interpreter.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backend/interpreter/audit.h"
#include "backend/interpreter/views.h"
#include "ir/evaluate.h"
#include "support/check.h"
#include "support/interrupt.h"

namespace zellige::interpreter {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Scalar;
using ir::Value;

// A scalar is a 1 x 1 tile here.
struct Tile {
  int rows = 1, cols = 1;
  std::vector<Scalar> elements;

  Scalar at(int row, int col) const { return elements[(rows == 1 ? 0 : row) * cols + (cols == 1 ? 0 : col)]; }
};

using Position = std::vector<int64_t>;

// Null outside the array.
void* address_of(const ArrayView& array, const Position& position) {
  int64_t offset = 0;
  for (int axis = 0; axis < array.rank; ++axis) {
    if (position[axis] < 0 || position[axis] >= array.shape[axis]) return nullptr;
    offset += position[axis] * array.strides[axis];
  }
  return static_cast<char*>(array.data) + offset * bytes_of(array.dtype);
}

Scalar combine(OpKind kind, DType dtype, Scalar a, Scalar b) {
  const Scalar operands[] = {a, b};
  return ir::evaluate(kind, dtype, dtype, operands);
}

OpKind combining(ir::Reduction reduction) {
  return reduction == ir::Reduction::Sum ? OpKind::Add : reduction == ir::Reduction::Min ? OpKind::Min : OpKind::Max;
}

class Interpreter {
 public:
  Interpreter(const ir::Program& program, ir::Frame frame, const Observer& observer, Audit& audit)
      : program_(program), frame_(std::move(frame)), observer_(observer), audit_(audit), tiles_(program.types.size()) {}

  void run_grid(const Op& grid, int number) {
    const ir::Block& body = grid.blocks[0];
    for (const Value value : ir::free_values(body))
      if (program_.type(value).is_scalar()) set(value, frame_.scalar(value));
    for (const Op& op : program_.body.ops)
      if (ir::is_view(op.kind)) add_view(op, [&](Value value) { return frame_.scalar(value).as_int(); });
    for (int64_t index = 0; index < frame_.scalar(grid.operands[0]).as_int(); ++index) {
      check_interrupt();
      audit_.start_step(number, index);
      set(body.arguments[0], Scalar::from_int(index));
      run(body);
    }
  }

 private:
  const Tile& tile(Value value) const { return tiles_[value.id]; }
  int64_t integer(Value value) const { return tile(value).at(0, 0).as_int(); }
  DType dtype(Value value) const { return program_.type(value).dtype; }
  void set(Value value, Scalar scalar) { tiles_[value.id] = {1, 1, {scalar}}; }

  std::vector<Tile> get_all(std::span<const Value> values) const {
    std::vector<Tile> tiles;
    tiles.reserve(values.size());
    for (const Value value : values) tiles.push_back(tile(value));
    return tiles;
  }
  void set_all(std::span<const Value> values, std::vector<Tile> tiles) {
    for (size_t i = 0; i < values.size(); ++i) tiles_[values[i].id] = std::move(tiles[i]);
  }

  std::vector<Tile> run(const ir::Block& block) {
    for (const Op& op : block.ops) run(op);
    return get_all(block.yields);
  }

  void run(const Op& op) {
    if (op.kind == OpKind::If) return set_all(op.results, run(op.blocks[integer(op.operands[0]) != 0 ? 0 : 1]));
    if (op.kind == OpKind::For) return run_loop(op);
    if (ir::writes_memory(op.kind)) return write(op);
    if (ir::is_view(op.kind)) return add_view(op, [&](Value value) { return integer(value); });
    if (op.kind == OpKind::Scratch) return clear_scratch(op.result());
    if (op.kind == OpKind::Observe) return observe(op);
    if (op.kind == OpKind::Scan) return scan(op);
    const ir::Type& type = program_.type(op.result());
    Tile result{type.rows(), type.cols(), {}};
    result.elements.reserve(result.rows * result.cols);
    for (int row = 0; row < result.rows; ++row)
      for (int col = 0; col < result.cols; ++col) result.elements.push_back(element(op, row, col));
    tiles_[op.result().id] = std::move(result);
  }

  void add_view(const Op& op, const std::function<int64_t(Value)>& integer) {
    views_.insert_or_assign(op.result(), View(program_, op, shape_of(op.operands[0]), integer));
  }

  std::vector<int64_t> shape_of(Value array) const {
    if (const auto view = views_.find(array); view != views_.end()) return view->second.shape();
    const ArrayView& memory = frame_.array(array);
    return {memory.shape.begin(), memory.shape.begin() + memory.rank};
  }

  // Null outside the array, or outside any view on the way to it.
  void* find(Value array, Position position) const {
    const auto view = views_.find(array);
    if (view == views_.end()) return address_of(frame_.array(array), position);
    return view->second.map(position) ? find(view->second.source(), std::move(position)) : nullptr;
  }

  // All ones is a NaN in every float dtype, so that reading what was never written shows.
  void clear_scratch(Value array) {
    const ir::Type& type = program_.type(array);
    const auto [memory, is_new] = scratch_.try_emplace(array);
    ArrayView view(nullptr, type.dtype, type.shape);
    memory->second.assign(view.size(), -1);
    view.data = memory->second.data();
    if (is_new) frame_.set(array, view);
  }

  void observe(const Op& op) const {
    if (!observer_) return;
    const Tile& value = tile(op.operands[0]);
    const int64_t rows = std::clamp<int64_t>(integer(op.operands[1]), 0, value.rows);
    const int64_t cols = std::clamp<int64_t>(integer(op.operands[2]), 0, value.cols);
    std::vector<int64_t> memory(value.elements.size());
    ArrayView view(memory.data(), dtype(op.operands[0]), {rows, cols}, {value.cols, 1});
    for (size_t i = 0; i < value.elements.size(); ++i)
      ir::write_element(static_cast<char*>(view.data) + i * bytes_of(view.dtype), view.dtype, value.elements[i]);
    observer_(op.attributes.text,
              program_.type(op.operands[0]).is_tile() ? view : ArrayView(view.data, view.dtype, {}));
  }

  void scan(const Op& op) {
    Tile sums = tile(op.operands[0]);
    const bool down = op.attributes.axis == 0;
    for (int i = 0; i < sums.elements.size(); ++i) {
      if (down ? i < sums.cols : i % sums.cols == 0) continue;
      const Scalar before = sums.elements[i - (down ? sums.cols : 1)];
      sums.elements[i] = combine(OpKind::Add, dtype(op.result()), before, sums.elements[i]);
    }
    tiles_[op.result().id] = std::move(sums);
  }

  Scalar shuffled(const Op& op, int row, int col) const {
    const bool down = op.attributes.axis == 0;
    int64_t index = tile(op.operands[0]).at(row, col).as_int();
    for (size_t i = 1; i < op.operands.size() && index >= 0; ++i) {
      const Tile& part = tile(op.operands[i]);
      const int length = down ? part.rows : part.cols;
      if (index < length) return down ? part.at(static_cast<int>(index), col) : part.at(row, static_cast<int>(index));
      index -= length;
    }
    return {};
  }

  void run_loop(const Op& op) {
    const ir::Block& body = op.blocks[0];
    std::vector<Tile> carried = get_all(std::span(op.operands).subspan(2));
    for (int64_t counter = integer(op.operands[0]); counter < integer(op.operands[1]); ++counter) {
      check_interrupt();
      set(body.arguments[0], Scalar::from_int(counter));
      set_all(std::span(body.arguments).subspan(1), std::move(carried));
      carried = run(body);
    }
    set_all(op.results, std::move(carried));
  }

  Scalar element(const Op& op, int row, int col) const {
    const ir::Attributes& attributes = op.attributes;
    switch (op.kind) {
      case OpKind::Constant:
        return attributes.value;
      case OpKind::Size:
        return Scalar::from_int(shape_of(op.operands[0])[attributes.axis]);
      case OpKind::Iota:
        return Scalar::from_int(row + col);
      case OpKind::Reshape:
        return tile(op.operands[0]).elements[row * program_.type(op.result()).cols() + col];
      case OpKind::Extract:
      case OpKind::Broadcast:
        return tile(op.operands[0]).at(row, col);
      case OpKind::Transpose:
        return tile(op.operands[0]).at(col, row);
      case OpKind::UnpackBits: {
        const int bit = attributes.axis == 0 ? row : col;
        return Scalar::from_int(tile(op.operands[bit / 32]).at(row, col).as_int() >> bit % 32 & 1);
      }
      case OpKind::Shuffle:
        return shuffled(op, row, col);
      case OpKind::Reduce:
        return reduce(op, row, col);
      case OpKind::Dot:
        return dot(op, row, col);
      case OpKind::Load:
      case OpKind::LoadPages:
      case OpKind::Gather: {
        const void* address = op.kind == OpKind::LoadPages ? locate_in_pages(op, row, col) : locate(op, row, col);
        return address == nullptr ? Scalar{} : ir::read_element(address, dtype(op.result()));
      }
      default: {
        ZL_ASSERT(ir::is_elementwise(op.kind));
        Scalar operands[3];
        for (size_t i = 0; i < op.operands.size(); ++i) operands[i] = tile(op.operands[i]).at(row, col);
        return ir::evaluate(op.kind, dtype(op.operands.back()), dtype(op.result()), {operands, op.operands.size()});
      }
    }
  }

  Scalar reduce(const Op& op, int row, int col) const {
    using enum ir::Reduction;
    const Tile& source = tile(op.operands[0]);
    const ir::Reduction reduction = op.attributes.reduction;
    const OpKind kind = combining(reduction);
    const bool down = op.attributes.axis == 0;
    Scalar total;
    for (int i = 0; i < (down ? source.rows : source.cols); ++i) {
      Scalar next = down ? source.at(i, col) : source.at(row, i);
      if (reduction == NanMax && std::isnan(next.as_float())) next = Scalar::from_float(-INFINITY);
      total = i == 0 ? next : combine(kind, dtype(op.result()), total, next);
    }
    return total;
  }

  Scalar dot(const Op& op, int row, int col) const {
    const Tile &a = tile(op.operands[0]), &b = tile(op.operands[1]);
    const bool flip_a = op.attributes.transpose_a, flip_b = op.attributes.transpose_b;
    double total = op.operands.size() == 3 ? tile(op.operands[2]).at(row, col).as_float() : 0;
    for (int k = 0; k < (flip_a ? a.rows : a.cols); ++k)
      total += (flip_a ? a.at(k, row) : a.at(row, k)).as_float() * (flip_b ? b.at(col, k) : b.at(k, col)).as_float();
    return Scalar::from_float(static_cast<float>(total));
  }

  // Where a memory op finds element (row, col); null if it is not live.
  void* locate(const Op& op, int row, int col) const {
    const Value array = op.operands[0];
    Position position(program_.type(array).rank());
    for (size_t axis = 0; axis < position.size(); ++axis)
      position[axis] = tile(op.operands[1 + axis]).at(row, col).as_int();
    if (op.kind == OpKind::Gather) return find(array, std::move(position));
    if (op.kind == OpKind::Scatter || op.kind == OpKind::ScatterAdd)
      return tile(ir::ElementAccess(op).predicate).at(row, col).as_int() != 0 ? find(array, std::move(position))
                                                                              : nullptr;

    const ir::TileAccess access(op);
    if (row >= integer(access.valid_rows) || col >= integer(access.valid_cols)) return nullptr;
    for (const auto& [axis, step] : {std::pair(op.attributes.row_axis, row), std::pair(op.attributes.col_axis, col)})
      if (axis != ir::kNoAxis) position[axis] = std::min(position[axis], kMaxAxisSize) + step;
    return find(array, std::move(position));
  }

  const void* locate_in_pages(const Op& op, int row, int col) const {
    const ir::PagedAccess access(op);
    if (row >= integer(access.valid_rows) || col >= integer(access.valid_cols)) return nullptr;
    Position position, entry;
    for (const Value index : access.origin) position.push_back(index ? integer(index) : 0);
    for (const auto& [axis, step] : {std::pair(op.attributes.row_axis, row), std::pair(op.attributes.col_axis, col)})
      if (axis != ir::kNoAxis) position[axis] = std::min(position[axis], INT64_MAX - step) + step;

    const int64_t slots = program_.type(access.array).shape[access.slot_axis], place = position[access.slot_axis];
    if (place < 0 || place / slots >= shape_of(access.table).back()) return nullptr;
    for (const Value index : access.table_indices) entry.push_back(integer(index));
    entry.push_back(place / slots);
    const void* page = find(access.table, std::move(entry));
    position[access.page_axis] = page == nullptr ? 0 : ir::read_element(page, dtype(access.table)).as_int();
    position[access.slot_axis] = place % slots;
    return find(access.array, std::move(position));
  }

  void write(const Op& op) {
    const bool adds = op.kind == OpKind::AtomicAdd || op.kind == OpKind::ScatterAdd;
    const bool whole_tile = op.kind == OpKind::Store || op.kind == OpKind::AtomicAdd;
    const Value source = whole_tile ? ir::TileAccess(op).tile : ir::ElementAccess(op).value;
    if (!op.results.empty()) set(op.result(), {});
    Value memory = op.operands[0];
    while (views_.contains(memory)) memory = views_.at(memory).source();
    int rows = 1, cols = 1;
    for (const Value operand : op.operands) {
      rows = std::max(rows, program_.type(operand).rows());
      cols = std::max(cols, program_.type(operand).cols());
    }
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        void* address = locate(op, row, col);
        if (address == nullptr) continue;
        Scalar value = tile(source).at(row, col);
        if (!scratch_.contains(memory)) audit_.note_write(op, memory, address, value);
        if (adds) {
          const Scalar old = ir::read_element(address, dtype(source));
          if (!op.results.empty()) set(op.result(), old);
          value = combine(combining(op.attributes.reduction), dtype(source), old, value);
        }
        ir::write_element(address, dtype(source), value);
      }
    }
  }

  const ir::Program& program_;
  ir::Frame frame_;
  const Observer& observer_;
  Audit& audit_;
  std::vector<Tile> tiles_;
  std::map<Value, std::vector<int64_t>> scratch_;
  std::map<Value, View> views_;
};

}  // namespace

void run(const ir::Program& program, const ir::Frame& frame, const Observer& observer) {
  Audit audit(program, frame);
  int number = 0;
  for (const Op* grid : ir::grids(program)) Interpreter(program, frame, observer, audit).run_grid(*grid, number++);
  audit.require_results_written();
}

}  // namespace zellige::interpreter
