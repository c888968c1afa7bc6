#include "backend/cuda/emitter.h"

#include <bit>
#include <cmath>
#include <utility>

#include "backend/cuda/primitives.h"
#include "backend/cuda/scratch.h"

namespace zellige::cuda {

using ir::OpKind;
using ir::Value;

std::string literal(ir::Scalar value, DType dtype) {
  if (dtype == DType::Bool) return value.as_int() ? "true" : "false";
  if (dtype == DType::I32) return value.as_int() == INT32_MIN ? "i32(1u << 31)" : concat(value.as_int());
  if (dtype == DType::I64) return value.as_int() == INT64_MIN ? "i64(1ull << 63)" : concat(value.as_int(), "ll");
  const double number = value.as_float();
  if (!std::isfinite(number)) {
    const std::string top = concat(std::signbit(number) ? "0xF" : "0x7", "F");
    if (dtype == DType::F32) return concat("bit_cast<f32>(", top, std::isnan(number) ? "C" : "8", "00000u)");
    return concat("bit_cast<f64>(", top, std::isnan(number) ? "F8" : "F0", "000000000000ull)");
  }
  std::string text = concat(number);
  if (text.find_first_of(".e") == text.npos) text += ".0";
  return dtype == DType::F32 ? text + "f" : text;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (!part.empty()) text += concat(text.empty() ? "" : separator, part);
  }
  return text;
}

bool is_unrolled(const RegisterLayout& layout) { return layout.size() <= (layout.distribution().fragment ? 256 : 128); }

void Emitter::begin_role(low::Role& role) {
  role_ = &role;
  block_ = &role.body;
  thread_constants_.clear();
}

low::Block* Emitter::switch_to(low::Block* block) { return std::exchange(block_, block); }

low::Statement& Emitter::finish(std::string summary, low::Statement::Kind kind) {
  open_.kind = kind;
  open_.summary = std::move(summary);
  return block_->emplace_back(std::exchange(open_, {}));
}

void Emitter::add(low::Statement::Kind kind, int buffer) { block_->push_back({.kind = kind, .buffer = buffer}); }

std::string Emitter::scalar(Value value) {
  const ir::Op* op = facts.definition(value);
  const DType dtype = facts.type(value).dtype;
  if (op && op->kind == OpKind::Constant) return literal(op->attributes.value, dtype);
  if (op && op->kind == OpKind::Size) return size(op->operands[0], op->attributes.axis);
  if (facts.block_of(value)) return name(value);
  return parameter({Parameter::Kind::Scalar, value}, type_name(dtype), name(value));
}

std::string Emitter::thread_constant(std::string_view stem, const std::string& expression) {
  if (expression.find(' ') == expression.npos) return expression;
  const auto [entry, added] = thread_constants_.try_emplace(expression, concat(stem, thread_constants_.size()));
  if (added) role_->constants.push_back(concat("const u32 ", entry->second, " = ", expression, ";"));
  return entry->second;
}

std::string Emitter::parameter(const Parameter& parameter, std::string_view type, const std::string& name) {
  if (parameters_.insert(name).second) {
    kernel.launch.parameters.push_back(parameter);
    kernel.parameters.push_back(concat(type, " ", name));
  }
  return name;
}

std::string Emitter::pointer(Value array) {
  if (facts.is_scratch(array)) return name(array);
  const std::string type = concat(facts.is_written(array) ? "" : "const ", type_name(facts.type(array).dtype), "*");
  return parameter({Parameter::Kind::Pointer, array}, type, name(array));
}

std::string Emitter::size(Value array, int axis) {
  const int64_t pinned = facts.type(array).shape[axis];
  if (pinned != ir::kDynamic) return concat(pinned);
  return parameter({Parameter::Kind::Size, array, axis}, "i32", concat(name(array), "_size", axis));
}

std::string Emitter::inside(Value array, int axis, Value index, const std::string& element) {
  const int64_t known = facts.constant(index).value_or(-1);
  return known >= 0 && known < facts.type(array).shape[axis] ? ""
                                                             : concat("inside(", element, ", ", size(array, axis), ")");
}

std::string Emitter::steps(Value array, int axis, const std::string& index) {
  if (axis == ir::kNoAxis || index == "0") return "";
  if (axis == facts.type(array).unit_axis) return concat("u64(", index, ")");
  if (facts.is_scratch(array)) return concat("u64(", index, ") * ", scratch_stride(facts.type(array), axis));
  const std::string stride = concat(name(array), "_stride", axis);
  return concat("u64(", index, ") * ", parameter({Parameter::Kind::Stride, array, axis}, "i64", stride));
}

std::string Emitter::tensor_map(Value array, const TensorMapLayout& layout) {
  int earlier = 0;
  for (const Parameter& other : kernel.launch.parameters) {
    if (other.kind != Parameter::Kind::TensorMap || other.value != array) continue;
    if (other.map == layout) break;
    ++earlier;
  }
  return parameter({Parameter::Kind::TensorMap, array, 0, layout}, "const __grid_constant__ TensorMap",
                   concat(name(array), "_map", earlier));
}

std::string Emitter::read(Value array, const std::string& address, const std::string& live) {
  if (buffers_.contains(array)) {
    effects().buffers.reads.insert(buffer(array));
    return concat("load_scratch(", join({address, live}, ", "), ")");
  }
  if (facts.is_written(array)) effects().arrays.reads.insert(facts.number(array));
  // ptxas sinks a read-only load towards its use, which undoes a pipeline that hides it under a dot.
  const bool movable = !facts.is_written(array) && placement.tensor_dots.empty();
  return concat(movable ? "load_readonly(" : "load_global(", join({address, live}, ", "), ")");
}

std::string Emitter::write(const ir::Op& op, const std::string& address, const std::string& element,
                           const std::string& live) {
  const bool atomic = op.kind == OpKind::AtomicAdd || op.kind == OpKind::ScatterAdd;
  const bool shared = buffers_.contains(op.operands[0]);
  if (shared) {
    effects().buffers.writes.insert(buffer(op.operands[0]));
  } else {
    (atomic ? effects().atomics : effects().arrays.writes).insert(facts.number(op.operands[0]));
  }
  if (op.attributes.reduction != ir::Reduction::Sum || !op.results.empty()) {
    if (facts.is_scratch(op.operands[0])) fail<CompileError>("a block's scratch takes no atomic but a plain addition");
    effects().arrays.reads.insert(facts.number(op.operands[0]));  // so it does not commute with other atomics
    const std::string call = concat("fetch_", ir::name_of(op.attributes.reduction), "(", address, ", ", element, ")");
    if (!op.results.empty()) return concat("(", live.empty() ? "true" : live, " ? ", call, " : 0)");
    return concat(live.empty() ? "" : concat("if (", live, ") "), call, ";");
  }
  const std::string_view store = !shared                    ? "store_global"
                                 : op.kind == OpKind::Store ? "store_scratch"
                                                            : "scatter_scratch";
  if (!atomic) return concat(store, "(", join({address, element, live}, ", "), ");");
  return concat(live.empty() ? "" : concat("if (", live, ") "), "atomic_add(", address, ", ", element, ");");
}

Registers Emitter::declare(const std::string& name, DType dtype, const RegisterLayout& layout) {
  const bool packed = layout.has_pairs() && (dtype == DType::BF16 || dtype == DType::F16);
  const int size = layout.size() / (packed ? 2 : 1);
  line(packed ? "u32" : type_name(dtype), " ", name, "[", size, "];");
  kernel.variables.push_back({name, size, (packed || dtype == DType::F32) && is_unrolled(layout)});
  return {static_cast<int>(kernel.variables.size()) - 1, name, dtype, packed};
}

const Registers& Emitter::declare(Value tile) {
  return registers_[tile] = declare(name(tile), facts.type(tile).dtype, layout(tile));
}

int Emitter::new_buffer(const std::string& name, const SharedLayout& layout) {
  kernel.buffers.push_back({name, layout});
  return static_cast<int>(kernel.buffers.size()) - 1;
}

int Emitter::new_buffer(Value value, const SharedLayout& layout) {
  return buffers_[value] = new_buffer(concat("s", facts.number(value)), layout);
}

std::string Emitter::address(int buffer, const std::string& row, const std::string& col) const {
  return concat(kernel.buffers[buffer].name, " + ", kernel.buffers[buffer].layout.offset(row, col));
}

std::string Emitter::read_buffer(int buffer, const std::string& row, const std::string& col) {
  effects().buffers.reads.insert(buffer);
  return concat("load_shared<", type_name(kernel.buffers[buffer].layout.dtype), ">(", address(buffer, row, col), ")");
}

}  // namespace zellige::cuda
