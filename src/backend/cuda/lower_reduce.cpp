// A reduction runs within each thread, then among the lanes of a warp, and then among warps through shared memory.
#include <limits>

#include "backend/cuda/elements.h"
#include "backend/cuda/lower.h"
#include "ir/evaluate.h"

namespace zellige::cuda {
namespace {

std::string identity(ir::Reduction reduction, DType dtype) {
  if (reduction == ir::Reduction::Sum) return literal({}, dtype);
  const bool least = reduction == ir::Reduction::Min;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (is_float(dtype)) return literal(ir::Scalar::from_float(least ? kInfinity : -kInfinity), dtype);
  return literal(ir::Scalar::from_int(least ? ir::highest(dtype) : ir::lowest(dtype)), dtype);
}

std::string combine(const ir::Op& reduce, const std::string& into, const std::string& element) {
  constexpr std::string_view kFunctions[] = {"op_add", "op_min", "op_max", "op_nan_max"};
  return concat(into, " = ", kFunctions[static_cast<int>(reduce.attributes.reduction)], "(", into, ", ", element, ");");
}

// Every thread combines the parts in the same order, so that all get the same bits.
void combine_warps(Emitter& emitter, const ir::Op& reduce, const Registers& result) {
  const int axis = reduce.attributes.axis;
  const RegisterLayout layout = emitter.layout(reduce), vector = layout.reduced(axis);
  const int buffer =
      emitter.new_buffer(result.name + "_parts", {result.dtype, {layout.parts(axis), vector.covered(1 - axis)}});
  emitter.add(low::Statement::Kind::Allocate, buffer);

  int lanes = 0;
  for (int mask : layout.lane_masks(axis)) lanes |= mask;
  ElementLoop write(emitter, vector);
  const std::string once = vector.extent(1 - axis) == 1 ? concat(layout.start(1 - axis), " == 0") : "";
  write.line_if(join({lanes ? concat("(thread & ", lanes, ") == 0") : "", once}, " && "),
                concat("store_shared(", emitter.address(buffer, layout.part(axis), write.position(1 - axis)), ", ",
                       write.element(result, vector.extents()), ");"));
  write.close();
  emitter.effects().buffers.writes.insert(buffer);
  emitter.finish(concat("each warp's part of %", emitter.facts.number(reduce.result())));

  ElementLoop read(emitter, vector);
  read.assign(result, emitter.read_buffer(buffer, "0", read.position(1 - axis)));
  read.line("for (u32 part = 1; part < ", layout.parts(axis), "; ++part) ",
            combine(reduce, result.name + "[i]", emitter.read_buffer(buffer, "part", read.position(1 - axis))));
  read.close();
  emitter.finish(concat("all parts of %", emitter.facts.number(reduce.result())));
}

}  // namespace

void lower_reduce(Emitter& emitter, const ir::Op& reduce) {
  const int axis = reduce.attributes.axis;
  const RegisterLayout layout = emitter.layout(reduce), vector = layout.reduced(axis);
  ElementLoop start(emitter, vector), fold(emitter, layout);
  const Registers result = emitter.declare(reduce.result());
  start.assign(result, identity(reduce.attributes.reduction, result.dtype));
  start.close();

  const std::string element = fold.element(reduce.operands[0]);
  fold.line_if(fold.exists(axis), combine(reduce, concat(result.name, "[", fold.slot(1 - axis), "]"), element));
  fold.close();

  const bool spread = layout.extent(axis) > 1;
  if (spread && !layout.lane_masks(axis).empty()) {
    ElementLoop lanes(emitter, vector);
    for (int mask : layout.lane_masks(axis)) {
      lanes.line(combine(reduce, result.name + "[i]", concat("shuffle_xor(", result.name, "[i], ", mask, ")")));
    }
    lanes.close();
  }
  emitter.finish(emitter.facts.describe(reduce));
  if (spread && layout.parts(axis) > 1) combine_warps(emitter, reduce, result);
}

}  // namespace zellige::cuda
