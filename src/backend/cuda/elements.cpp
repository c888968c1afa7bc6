#include "backend/cuda/elements.h"

#include "backend/cuda/primitives.h"
#include "backend/cuda/runs.h"

namespace zellige::cuda {

using ir::Op;
using ir::OpKind;
using ir::Value;

namespace {

struct Element {
  std::string inside, address;
};

Element locate(Emitter& emitter, const Op& op, const std::vector<std::string>& operands) {
  const Value array = op.operands[0];
  std::vector<std::string> checks, steps;
  for (int axis = 0; axis < emitter.facts.type(array).rank(); ++axis) {
    checks.push_back(emitter.inside(array, axis, op.operands[axis + 1], operands[axis + 1]));
    steps.push_back(emitter.steps(array, axis, operands[axis + 1]));
  }
  const std::string offset = join(steps, " + "), pointer = emitter.pointer(array);
  return {join(checks, " && "), offset.empty() ? pointer : concat("moved(", pointer, ", ", offset, ")")};
}

}  // namespace

std::string apply(Emitter& emitter, const Op& op, const std::vector<std::string>& operands) {
  const std::string_view type = type_name(emitter.facts.type(op.result()).dtype);
  if (op.kind == OpKind::Cast) return concat("cast<", type, ">(", operands[0], ")");
  if (op.kind != OpKind::Gather) return concat("op_", ir::name_of(op.kind), "(", join(operands, ", "), ")");
  const Element element = locate(emitter, op, operands);
  return emitter.read(op.operands[0], element.address, element.inside);
}

std::vector<std::string> scalar_operands(Emitter& emitter, const Op& op) {
  std::vector<std::string> all;
  all.reserve(op.operands.size());
  for (Value operand : op.operands)
    all.push_back(emitter.facts.type(operand).is_array() ? "" : emitter.scalar(operand));
  return all;
}

std::string scatter(Emitter& emitter, const Op& op, const std::vector<std::string>& operands,
                    const std::string& condition) {
  const Element element = locate(emitter, op, operands);
  return emitter.write(op, element.address, operands[operands.size() - 2],
                       join({condition, operands.back(), element.inside}, " && "));
}

ElementLoop::ElementLoop(Emitter& emitter, const RegisterLayout& layout) : emitter_(emitter), layout_(layout) {
  if (layout.size() <= kMaxElementsPerThread) return;
  fail<CompileError>("a ", layout.extent(0), " x ", layout.extent(1), " tile gives each of ", emitter.placement.threads,
                     " threads ", layout.size(), " elements, and the limit is ", kMaxElementsPerThread);
}

bool ElementLoop::is_inlined(Value value) const {
  const Home::Kind kind = emitter_.placement.home(value).kind;
  return kind == Home::Kind::Fused || kind == Home::Kind::Anywhere;
}

std::string ElementLoop::element(Value value) {
  const ir::Type& type = emitter_.facts.type(value);
  if (type.is_scalar()) return emitter_.scalar(value);
  if (!is_inlined(value)) return element(emitter_.registers(value), emitter_.facts.extents(value));
  if (const auto found = computed_.find(value); found != computed_.end()) return found->second;
  const std::string expression = compute(value);
  const OpKind kind = emitter_.facts.definition(value)->kind;
  if (kind == OpKind::Broadcast || kind == OpKind::Iota) return computed_[value] = expression;
  line("const ", type_name(type.dtype), " ", emitter_.name(value), " = ", expression, ";");
  return computed_[value] = emitter_.name(value);
}

std::string ElementLoop::element(const Registers& registers, const Extents& extents) {
  emitter_.effects().variables.reads.insert(registers.variable);
  const bool whole = extents == layout_.extents();
  const std::string index = whole ? "i" : extents[0] > 1 ? slot(0) : extents[1] > 1 ? slot(1) : "0";
  if (!registers.packed) return concat(registers.name, "[", index, "]");
  return concat("half_of<", type_name(registers.dtype), ">(", registers.name, "[", index, " / 2], ", index, " % 2)");
}

std::vector<std::string> ElementLoop::operands(const Op& op) {
  std::vector<std::string> all;
  all.reserve(op.operands.size());
  for (Value operand : op.operands) all.push_back(emitter_.facts.type(operand).is_array() ? "" : element(operand));
  return all;
}

std::string ElementLoop::compute(Value tile) {
  const Op& op = *emitter_.facts.definition(tile);
  switch (op.kind) {
    case OpKind::Iota:
      return emitter_.facts.extents(tile) == Extents{1, 1} ? "0" : concat("i32(", position(op.attributes.axis), ")");
    case OpKind::Broadcast:
      return element(op.operands[0]);
    case OpKind::UnpackBits:
      return unpack_bit(op);
    case OpKind::Load:
    case OpKind::LoadPages:
      return emitter_.placement.ring_loads.contains(&op) ? read_stage(op) : load(op);
    default:
      return apply(emitter_, op, operands(op));
  }
}

// Where it can, this shifts by the thread's start and tests a constant bit, so that all elements share the shift.
// NVRTC would undo a logical shift by shifting each bit instead.
std::string ElementLoop::unpack_bit(const Op& op) {
  const int axis = op.attributes.axis;
  const std::vector<std::string> words = operands(op);
  const bool several = emitter_.facts.extents(op.result())[axis] > 1;
  const bool apart = several && layout_.starts_within_word(axis);
  const std::string bit = emitter_.name(op.result()) + "_bit";
  line("const u32 ", bit, " = ", apart ? layout_.offset(axis, slot(axis)) : several ? position(axis) : "0", ";");
  std::string word;
  for (int i = 0; i + 1 < words.size(); ++i) word += concat(bit, " < ", 32 * (i + 1), " ? ", words[i], " : ");
  const std::string start = apart ? emitter_.thread_constant("first", layout_.start(axis)) : "0";
  return concat("(i32(", word, words.back(), ") >> ", start, " & 1u << ", bit, " % 32) != 0");
}

// For addresses. Added in 64 bits, the constant part goes into the instruction, and all elements share the rest.
std::string ElementLoop::wide_position(int axis) {
  if (layout_.slots(axis) == 1 || (layout_.distribution().fragment && !emitter_.placement.mma)) return position(axis);
  return concat("u64(", emitter_.thread_constant("first", layout_.start(axis)), ") + ",
                layout_.offset(axis, slot(axis)));
}

// A thread looks up each of its lines once, and all of them before its first load has to wait for one.
std::string ElementLoop::look_up_page(const Window& window, int side) {
  const std::string pages = window.name() + "_pages";
  const std::string line = layout_.extent(side) == 1 ? "0"
                                                     : concat(emitter_.thread_constant("first", layout_.start(side)),
                                                              " + ", layout_.offset(side, "j"));
  before_.push_back(concat("i32 ", pages, "[", layout_.slots(side), "];"));
  before_.emplace_back(is_unrolled(layout_) ? "#pragma unroll" : "#pragma unroll 4");
  before_.push_back(
      concat("for (u32 j = 0; j < ", layout_.slots(side), "; ++j) ", pages, "[j] = ", window.page(line), ";"));
  return concat(pages, "[", slot(side), "]");
}

std::string ElementLoop::read_stage(const Op& load) {
  const int buffer = emitter_.buffer(load.result()), run = emitter_.placement.run(load);
  const std::string row = clamped_position(0);
  if (run == 1) return emitter_.read_buffer(buffer, row, clamped_position(1));
  const std::string col =
      exists(1).empty() ? position(1) : concat("op_min(", position(1), ", ", layout_.extent(1) - run, "u)");
  const std::string type = concat("Vector<", type_name(emitter_.facts.type(load.result()).dtype), ", ", run, ">");
  const std::string held = emitter_.fresh_name("run");
  before_.push_back(concat(type, " ", held, ";"));
  line("if (i % ", run, " == 0) ", held, " = load_shared<", type, ">(", emitter_.address(buffer, row, col), ");");
  emitter_.effects().buffers.reads.insert(buffer);
  return concat(held, ".at[i % ", run, "]");
}

std::string ElementLoop::load(const Op& load) {
  const Value array = load.operands[0];
  const Window window(emitter_, load);
  const bool one_row = emitter_.facts.domain(load)[0] == 1;
  const std::string row = one_row ? "0" : position(0), col = position(1);
  const std::string page = load.kind == OpKind::LoadPages ? look_up_page(window, ir::PagedAccess(load).side) : "";
  const std::string address = window.address(one_row ? "0" : wide_position(0), wide_position(1), page),
                    live = window.is_live(row, col, page);
  const int run = emitter_.placement.run(load);
  if (run == 1) return emitter_.read(array, address, live);

  const std::string held = window.name() + "_run";
  std::string element = concat(held, ".at[i % ", run, "]");
  const bool rows_take_turns = layout_.distribution().fragment && one_row && layout_.extent(0) > 1;
  const int period = rows_take_turns ? 2 * run : run;
  conditions_.push_back(window.has_whole_runs(run));
  before_.push_back(concat("Vector<", type_name(emitter_.facts.type(array).dtype), ", ", run, "> ", held, ";"));
  body_.push_back(concat(element, " = ", emitter_.read(array, address, live), ";"));
  body_by_runs_.push_back(concat("if (i % ", period, " == 0) ", held, " = ",
                                 emitter_.read(array, concat("as_run<", run, ">(", address, ")"), live), ";"));
  return element;
}

void ElementLoop::store(const Op& store) {
  const Window window(emitter_, store);
  const Value tile = ir::TileAccess(store).tile;
  const std::string value = element(tile), row = position(0), col = position(1);
  if (adds_traded_pairs(emitter_.facts, store, layout_)) return add_traded_pairs(store, window, value);
  const std::string live = join({is_owner(), window.is_live(row, col)}, " && ");
  const std::string address = window.address(wide_position(0), wide_position(1));
  const std::string single = emitter_.write(store, address, value, live);
  const int run = emitter_.placement.run(store);
  if (run == 1) return line(single);

  const std::string held = window.name() + "_run";
  const std::string start = concat("as_run<", run, ">(moved(", address, ", -", run - 1, "))");
  conditions_.push_back(window.has_whole_runs(run));
  before_.push_back(concat("Vector<", type_name(emitter_.facts.type(tile).dtype), ", ", run, "> ", held, ";"));
  body_.push_back(single);
  body_by_runs_.push_back(concat(held, ".at[i % ", run, "] = ", value, ";"));
  if (run > layout_.run()) return store_traded_rows(store, window, held);
  body_by_runs_.push_back(concat("if (i % ", run, " == ", run - 1, ") ", emitter_.write(store, start, held, live)));
}

void ElementLoop::store_matrices(std::string_view instruction, const std::string& address, const std::string& pair) {
  declare("Vector<u32, 4> matrices;");
  line_if("i % 2", concat("matrices.at[i / 2 % 4] = ", pair, ";"));
  line_if("i % 8 == 7", concat(instruction, "(", address, ", matrices);"));
}

// Where lanes have traded elements: each one's start has a `move` of its own, and all go `back` from this element.
ElementLoop::Position ElementLoop::traded_position(int axis, const std::string& move, int back) {
  const std::string start = emitter_.fresh_name("start");
  before_.push_back(concat("const u32 ", start, " = unhoisted(",
                           emitter_.thread_constant("first", concat(layout_.start(axis), move)), ");"));
  const std::string offset = concat(" + (", layout_.offset(axis, slot(axis)), " - ", back, ")");
  return {start + offset, concat("u64(", start, ")", offset)};
}

// Eight elements of each thread are a pair from each of four 8 x 8 matrices. Of four lanes that share their rows, each
// ends with the whole row of one matrix.
void ElementLoop::store_traded_rows(const Op& store, const Window& window, const std::string& held) {
  const Position row = traded_position(0, " + thread % 2 * 8", 8);
  const Position col = traded_position(1, " - thread % 4 * 2 + thread / 2 % 2 * 8", 9);
  const std::string start = concat("as_run<8>(", window.address(row.wide, col.wide), ")");
  body_by_runs_.push_back("if (i % 8 == 7) " + emitter_.write(store, start, concat("trade_pairs(", held, ")"),
                                                              window.is_live(row.narrow, col.narrow)));
}

// A lane has two neighbours in a row, so each add of a warp would use half of every 32 bytes that it touches. Lanes of
// adjacent rows trade one element, and then each has two neighbours in a column.
void ElementLoop::add_traded_pairs(const Op& add, const Window& window, const std::string& value) {
  const std::string held = window.name() + "_pair";
  before_.push_back(concat("Vector<", type_name(emitter_.facts.type(add.operands[0]).dtype), ", 2> ", held, ";"));
  line(held, ".at[i % 2] = ", value, ";");
  line("if (i % 2 == 0) continue;");
  line(held, " = trade_corners(", held, ");");
  const Position row = traded_position(0, " - thread / 4 % 2", 0), col = traded_position(1, " + thread / 4 % 2", 1);
  // ptxas branches around each add that has a condition, so a whole tile gets a loop of its own.
  conditions_.push_back(window.is_whole());
  for (int down = 0; down < 2; ++down) {
    const std::string address = window.address(concat(row.wide, " + ", down), col.wide);
    const std::array<std::string, 2> at = {concat(row.narrow, " + ", down), col.narrow};
    const auto is_real = [&](int axis) {
      return layout_.covered(axis) == layout_.extent(axis) ? "" : concat(at[axis], " < ", layout_.extent(axis));
    };
    const std::string element = concat(held, ".at[", down, "]");
    body_.push_back(emitter_.write(add, address, element, window.is_live(at[0], at[1])));
    body_by_runs_.push_back(emitter_.write(add, address, element, join({is_real(0), is_real(1)}, " && ")));
  }
}

std::string ElementLoop::slot(int axis) {
  std::string expression = layout_.slot(axis, "i");
  if (expression == "0" || expression == "i") return expression;
  const char* name = axis == 0 ? "r" : "c";
  slots_[axis] = concat(name, " = ", expression);
  return name;
}

std::string ElementLoop::position(int axis) {
  if (layout_.extent(axis) == 1) return "0";
  const char* name = axis == 0 ? "row" : "col";
  const std::string start = emitter_.thread_constant("first", layout_.start(axis));
  const std::string offset = layout_.offset(axis, slot(axis));
  positions_[axis] = concat(name, " = ", start, offset == "0" ? "" : " + " + offset);
  return name;
}

std::string ElementLoop::clamped_position(int axis) {
  if (exists(axis).empty()) return position(axis);
  return concat("op_min(", position(axis), ", ", layout_.extent(axis) - 1, "u)");
}

std::string ElementLoop::exists(int axis) {
  return layout_.covered(axis) == layout_.extent(axis) ? "" : concat(position(axis), " < ", layout_.extent(axis));
}

std::string ElementLoop::is_owner() {
  std::vector<std::string> conditions;
  for (int axis = 0; axis < 2; ++axis) {
    const bool shared = layout_.extent(axis) == 1 && layout_.start(axis) != "0";
    conditions.push_back(shared ? emitter_.thread_constant("first", layout_.start(axis)) + " == 0" : exists(axis));
  }
  return join(conditions, " && ");
}

void ElementLoop::line_if(const std::string& condition, const std::string& text) {
  line(condition.empty() ? "" : concat("if (", condition, ") "), text);
}

std::string ElementLoop::pair_of(DType dtype, const std::string& element) {
  before_.push_back(concat(type_name(dtype), " pair[2];"));
  line("pair[i % 2] = ", element, ";");
  return dtype == DType::F32 ? "Vector<f32, 2>{{pair[0], pair[1]}}" : "pack(pair[0], pair[1])";
}

std::string ElementLoop::pair(Value tile, bool define) {
  const Facts& facts = emitter_.facts;
  const DType dtype = facts.type(tile).dtype;
  if (!define && !is_inlined(tile)) {
    const Registers& registers = emitter_.registers(tile);
    if (!registers.packed) return pair_of(dtype, element(tile));
    emitter_.effects().variables.reads.insert(registers.variable);
    return concat(registers.name, "[i / 2]");
  }
  const Op& op = *facts.definition(tile);
  const bool beside_product = !emitter_.placement.tensor_dots.empty();
  if (op.kind == OpKind::Cast && is_float8(facts.type(op.operands[0]).dtype) && dtype != DType::F32 && beside_product) {
    pair_of(facts.type(op.operands[0]).dtype, element(op.operands[0]));
    return concat("widen_pair<", type_name(dtype), ">(pair[0], pair[1])");
  }
  if (op.kind != OpKind::Cast || facts.type(op.operands[0]).dtype != DType::F32 || dtype == DType::F32) {
    return pair_of(dtype, compute(tile));
  }
  pair_of(DType::F32, element(op.operands[0]));
  return concat("pack_", type_name(dtype), "(pair[0], pair[1])");
}

void ElementLoop::assign(const Registers& to, Value tile, bool define) {
  if (!to.packed) return assign(to, define || is_inlined(tile) ? compute(tile) : element(tile));
  emitter_.effects().variables.writes.insert(to.variable);
  line_if("i % 2", concat(to.name, "[i / 2] = ", pair(tile, define), ";"));
}

void ElementLoop::assign(const Registers& to, const std::string& element) {
  emitter_.effects().variables.writes.insert(to.variable);
  if (!to.packed) return line(to.name, "[i] = ", element, ";");
  line_if("i % 2", concat(to.name, "[i / 2] = ", pair_of(to.dtype, element), ";"));
}

void ElementLoop::close(int first, int end) {
  if (!before_.empty()) emitter_.line("{");
  for (const std::string& text : before_) emitter_.line(text);
  if (!conditions_.empty()) {
    emitter_.line("if (", join(conditions_, " && "), ") {");
    write_loop(body_by_runs_, first, end);
    emitter_.line("} else {");
  }
  write_loop(body_, first, end);
  if (!conditions_.empty()) emitter_.line("}");
  if (!before_.empty()) emitter_.line("}");
}

void ElementLoop::write_loop(low::Lines body, int first, int end) {
  const std::string indices = join({slots_[0], slots_[1], positions_[0], positions_[1]}, ", ");
  if (!indices.empty()) body.insert(body.begin(), concat("const u32 ", indices, ";"));
  emitter_.line(is_unrolled(layout_) ? "#pragma unroll" : concat("#pragma unroll ", layout_.distribution().run));
  const std::string head = concat("for (u32 i = ", first, "; i < ", end, "; ++i) ");
  if (body.size() == 1) return emitter_.line(head, body[0]);
  emitter_.line(head, "{");
  for (const std::string& text : body) emitter_.line(text);
  emitter_.line("}");
}

}  // namespace zellige::cuda
