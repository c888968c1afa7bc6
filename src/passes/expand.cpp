// Moving elements about within a tile is what a back end's loads and stores already do well, so these ops go through a
// block's scratch.
#include "ir/shuffles.h"
#include "ir/verify.h"
#include "passes/passes.h"
#include "passes/rewriter.h"

namespace zellige::passes {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

constexpr size_t kMaxShuffledTiles = 16;  // a back end may have to look for each element in every one
const ir::Attributes kWholeTile{.row_axis = 0, .col_axis = 1};

class Expander : public Rewriter {
 public:
  Expander(const ir::Program& source, size_t most_tiles) : Rewriter(source), most_tiles_(most_tiles) {}

 private:
  std::vector<Value> rewrite(const Op& op, std::vector<Value> operands) override {
    switch (op.kind) {
      case Observe:
        return {};
      case Extract:
        return {emit(Gather, {spill(operands[0]), number(0), number(0)}, source_.type(op.result()))};
      case Reshape:
        return {reshape(operands[0], source_.type(op.result()))};
      case Scan:
        return {scan(operands[0], op.attributes.axis)};
      case Shuffle:
        if (operands.size() - 1 > most_tiles_) return {shuffle(op, operands)};
        [[fallthrough]];
      default:
        return copy(op, std::move(operands));
    }
  }

  Value number(int value) {
    return emit(Constant, {}, Type::scalar(DType::I32), {.value = ir::Scalar::from_int(value)});
  }

  Value binary(ir::OpKind kind, Value a, Value b) {
    const std::vector<Value> operands{a, b};
    return emit(kind, operands, ir::elementwise_type(result_, kind, operands));
  }

  void store(Value buffer, Value tile, int row = 0, int col = 0) {
    const Type type = result_.type(tile);
    append({Store,
            {buffer, number(row), number(col), number(type.rows()), number(type.cols()), tile},
            {},
            kWholeTile,
            {}});
  }

  Value spill(Value tile) {
    const Value buffer = emit(Scratch, {}, ir::scratch_type(result_.type(tile).dtype, result_.type(tile).shape));
    store(buffer, tile);
    return buffer;
  }

  Value reshape(Value tile, const Type& to) {
    const Type from = result_.type(tile);
    if (from == to) return tile;
    if ((from.rows() == 1 && to.cols() == 1) || (from.cols() == 1 && to.rows() == 1))
      return emit(Transpose, {tile}, to);
    const Value row = emit(Iota, {}, Type::tile(DType::I32, to.rows(), 1), {.axis = 0});
    const Value col = emit(Iota, {}, Type::tile(DType::I32, 1, to.cols()), {.axis = 1});
    const Value place = binary(Add, binary(Mul, row, number(to.cols())), col), width = number(from.cols());
    return emit(Gather, {spill(tile), binary(TruncDiv, place, width), binary(Rem, place, width)}, to);
  }

  Value shuffle(const Op& op, const std::vector<Value>& operands) {
    const ir::ShuffleOperands parts(source_, op);
    const bool down = parts.axis == 0;
    const int lines = source_.type(parts.tiles[0]).extent(1 - parts.axis);
    const Type& type = source_.type(op.result());
    std::vector<int64_t> shape{lines, lines};
    shape[parts.axis] = parts.starts.back();
    const Value buffer = emit(Scratch, {}, ir::scratch_type(type.dtype, shape));
    for (size_t i = 0; i < parts.tiles.size(); ++i)
      store(buffer, operands[1 + i], down ? parts.starts[i] : 0, down ? 0 : parts.starts[i]);
    const Value line =
        emit(Iota, {}, Type::tile(DType::I32, down ? 1 : lines, down ? lines : 1), {.axis = 1 - parts.axis});
    return emit(Gather, {buffer, down ? operands[0] : line, down ? line : operands[0]}, type);
  }

  // Each step adds the sums from twice as far back. What lies before the start loads as zero.
  Value scan(Value tile, int axis) {
    const Type type = result_.type(tile);
    const Value buffer = emit(Scratch, {}, ir::scratch_type(type.dtype, type.shape));
    for (int distance = 1; distance < type.extent(axis); distance *= 2) {
      store(buffer, tile);
      const Value row = number(axis == 0 ? -distance : 0), col = number(axis == 1 ? -distance : 0);
      tile =
          binary(Add, emit(Load, {buffer, row, col, number(type.rows()), number(type.cols())}, type, kWholeTile), tile);
    }
    return tile;
  }

  const size_t most_tiles_;  // of a shuffle that stays
};

}  // namespace

ir::Program expand(const ir::Program& program) { return Expander(program, kMaxShuffledTiles).run(); }

ir::Program expand_shuffles(const ir::Program& program) { return Expander(program, 0).run_keeping_ids(); }

}  // namespace zellige::passes
