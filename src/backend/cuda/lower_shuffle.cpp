// A shuffle, by the route that shuffle_route.h finds.
#include "backend/cuda/elements.h"
#include "backend/cuda/lower.h"
#include "backend/cuda/shuffle_route.h"
#include "ir/shuffles.h"

namespace zellige::cuda {
namespace {

using ir::Value;

class ShuffleLowering {
 public:
  ShuffleLowering(Emitter& emitter, const ir::Op& shuffle)
      : emitter_(emitter),
        op_(shuffle),
        operands_(emitter.facts.program(), shuffle),
        axis_(operands_.axis),
        layout_(emitter.layout(shuffle)),
        dtype_(emitter.facts.type(shuffle.result()).dtype),
        zero_(concat(type_name(dtype_), "{}")) {}

  // NVRTC keeps only the moves, since every subscript becomes a constant.
  void in_registers(const ShuffleRoute& route) {
    const Registers result = emitter_.declare(op_.result());
    emitter_.line("{");
    unpack(operands_.indices, "indices");
    for (int i = 0; i < operands_.tiles.size(); ++i) unpack(operands_.tiles[i], concat("tile", i));
    emitter_.line(type_name(dtype_), " taken[", layout_.size(), "];");
    emitter_.line("#pragma unroll");
    emitter_.line("for (u32 line = 0; line < ", layout_.slots(1 - axis_), "; ++line) {");
    for (int slot = 0; slot < route.slots.size(); ++slot) fill(slot, route.slots[slot]);
    emitter_.line("}");
    ElementLoop loop(emitter_, layout_);
    loop.assign(result, "taken[i]");
    loop.close();
    emitter_.line("}");
    emitter_.finish(emitter_.facts.describe(op_));
  }

  void through_shared() {
    Extents room = emitter_.facts.extents(operands_.tiles[0]);
    room[axis_] = operands_.starts.back();
    const int buffer = emitter_.new_buffer(emitter_.name(op_.result()) + "_tiles", {dtype_, room});
    emitter_.add(low::Statement::Kind::Allocate, buffer);
    for (size_t i = 0; i < operands_.tiles.size(); ++i) {
      ElementLoop write(emitter_, layout_of(operands_.tiles[i]));
      std::array at = {write.position(0), write.position(1)};
      if (i > 0) at[axis_] += concat(" + ", operands_.starts[i]);
      const std::string element = write.element(operands_.tiles[i]);
      write.line_if(write.is_owner(),
                    concat("store_shared(", emitter_.address(buffer, at[0], at[1]), ", ", element, ");"));
      write.close();
    }
    emitter_.effects().buffers.writes.insert(buffer);
    emitter_.finish(concat("the tiles of %", emitter_.facts.number(op_.result()), " go to shared memory"));

    const Registers result = emitter_.declare(op_.result());
    ElementLoop read(emitter_, layout_);
    read.line("const u32 at = ", read.element(operands_.indices), ";");
    std::array<std::string, 2> at;
    at[axis_] = concat("op_min(at, ", room[axis_] - 1, "u)");
    at[1 - axis_] = room[1 - axis_] == 1 ? "0" : read.clamped_position(1 - axis_);
    read.assign(result, concat("at < ", room[axis_], " ? ", emitter_.read_buffer(buffer, at[0], at[1]), " : ", zero_));
    read.close();
    emitter_.finish(emitter_.facts.describe(op_));
  }

 private:
  RegisterLayout layout_of(Value value) const { return {layout_.distribution(), emitter_.facts.extents(value)}; }

  void unpack(Value value, const std::string& name) {
    emitter_.line(type_name(emitter_.facts.type(value).dtype), " ", name, "[", layout_of(value).size(), "];");
    ElementLoop loop(emitter_, layout_of(value));
    loop.line(name, "[i] = ", loop.element(value), ";");
    loop.close();
  }

  std::string element(const std::string& name, Value value, int slot) const {
    const RegisterLayout layout = layout_of(value);
    return concat(name, "[", axis_ == 0 ? layout.element(concat(slot), "line") : layout.element("line", concat(slot)),
                  "]");
  }

  // All lanes take part in each warp shuffle, whether or not they want what it gives.
  void fill(int number, const ShuffleRoute::Slot& slot) {
    const std::string to = element("taken", op_.result(), number),
                      index = element("indices", operands_.indices, number);
    const bool chooses = slot.may_be_zero || slot.origins.size() != 1;
    if (chooses) emitter_.line(to, " = ", zero_, ";");
    for (const ShuffleRoute::Origin& origin : slot.origins) {
      const Value tile = operands_.tiles[origin.tile];
      const RegisterLayout from = layout_of(tile);
      const int start = operands_.starts[origin.tile];
      const std::string at = start == 0 ? concat("u32(", index, ")") : concat("(u32(", index, ") - ", start, ")");
      std::string got = element(concat("tile", origin.tile), tile, origin.slot);
      if (origin.crosses_lanes) got = concat("shuffle(", got, ", ", from.lane_holding(axis_, at), ")");
      if (!chooses) {
        emitter_.line(to, " = ", got, ";");
        continue;
      }
      const std::string in_slot =
          from.slots(axis_) == 1 ? "" : concat(from.slot_holding(axis_, at), " == ", origin.slot);
      emitter_.line("if (const ", type_name(dtype_), " got = ", got, "; ",
                    join({concat(at, " < ", from.extent(axis_)), in_slot}, " && "), ") ", to, " = got;");
    }
  }

  Emitter& emitter_;
  const ir::Op& op_;
  const ir::ShuffleOperands operands_;
  const int axis_;
  const RegisterLayout layout_;
  const DType dtype_;
  const std::string zero_;
};

}  // namespace

void lower_shuffle(Emitter& emitter, const ir::Op& shuffle) {
  const ShuffleRoute route(emitter.facts, shuffle, emitter.layout(shuffle).distribution());
  ShuffleLowering lowering(emitter, shuffle);
  route.is_in_registers() ? lowering.in_registers(route) : lowering.through_shared();
}

}  // namespace zellige::cuda
