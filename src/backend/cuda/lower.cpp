// Roles, loops, branches and elementwise ops.
#include "backend/cuda/lower.h"

#include <algorithm>

#include "backend/cuda/elements.h"
#include "backend/cuda/lookahead.h"
#include "backend/cuda/pipeline.h"
#include "backend/cuda/scratch.h"

namespace zellige::cuda {

using ir::Op;
using ir::OpKind;
using ir::Value;
using Kind = low::Statement::Kind;

namespace {

// Writes the ops of one slice: the consumers' or the producer's.
class RoleLowering {
 public:
  RoleLowering(Emitter& emitter, Slice slice, bool producer)
      : emitter_(emitter), facts_(emitter.facts), slice_(std::move(slice)), producer_(producer) {}

  void lower_ops(const ir::Block& block) {
    for (const Op& op : block.ops) {
      if (slice_.has(op)) lower_op(op);
    }
  }

 private:
  bool is_tile(Value value) const { return facts_.type(value).is_tile(); }
  std::string_view type_of(Value value) const { return type_name(facts_.type(value).dtype); }

  void lower_op(const Op& op) {
    switch (op.kind) {
      case OpKind::Constant:
      case OpKind::Size:
        return;
      case OpKind::Scratch:
        return lower_scratch(emitter_, op);
      case OpKind::For:
        return lower_for(op);
      case OpKind::If:
        return lower_if(op);
      case OpKind::Load:
      case OpKind::LoadPages:
        return producer_ ? lower_fill(emitter_, op) : lower_load(emitter_, op);
      case OpKind::Store:
      case OpKind::AtomicAdd:
        return emitter_.placement.staged_stores.contains(&op) ? lower_staged_store(emitter_, op)
                                                              : lower_store(emitter_, op);
      case OpKind::Scatter:
      case OpKind::ScatterAdd:
        return lower_scatter(op);
      case OpKind::Dot:
        lower_dot(emitter_, op);
        break;
      case OpKind::Reduce:
        lower_reduce(emitter_, op);
        break;
      case OpKind::Shuffle:
        lower_shuffle(emitter_, op);
        break;
      case OpKind::Transpose:
        lower_transpose(emitter_, op);
        break;
      default:
        lower_elementwise(op);
    }
    share(emitter_, op.result());
  }

  // Another block may be writing the element. If threads then saw different values, they could miss each other's
  // barriers.
  std::string agree_on(Value scalar, const std::string& read) {
    const int buffer = emitter_.new_buffer(concat("s", facts_.number(scalar)), {facts_.type(scalar).dtype});
    emitter_.add(Kind::Allocate, buffer);
    emitter_.line("if (thread == 0) store_shared(", emitter_.address(buffer, "0", "0"), ", ", read, ");");
    emitter_.effects().buffers.writes.insert(buffer);
    emitter_.finish(concat("one thread reads %", facts_.number(scalar)));
    return emitter_.read_buffer(buffer, "0", "0");
  }

  // Most loops count their steps as -floor(-x / n), for a constant n. ptxas 13.0 and 13.2 can rebuild such a
  // bound inside its loop and negate its register before writing it, so the quotient is spelt with no negation.
  std::optional<std::string> rounded_up_quotient(const Op& op) {
    const auto operand_from = [&](const Op* user, OpKind kind) {
      const Op* source = user ? facts_.definition(user->operands[0]) : nullptr;
      return source && source->kind == kind ? source : nullptr;
    };
    if (op.kind != OpKind::Neg) return std::nullopt;
    const Op* shift = operand_from(&op, OpKind::Shr);
    const Op* division = shift ? shift : operand_from(&op, OpKind::FloorDiv);
    const Op* negation = operand_from(division, OpKind::Neg);
    if (!negation || !is_integer(facts_.type(op.result()).dtype)) return std::nullopt;
    int64_t divisor = facts_.constant(division->operands[1]).value_or(0);
    if (shift) divisor = divisor >= 1 && divisor <= 30 ? int64_t{1} << divisor : 0;
    if (divisor < 2) return std::nullopt;
    return concat("divide_rounding_up<", type_of(op.result()), ", ", divisor, ">(",
                  emitter_.scalar(negation->operands[0]), ")");
  }

  void lower_elementwise(const Op& op) {
    const Value result = op.result();
    if (!is_tile(result)) {
      std::string expression = rounded_up_quotient(op).value_or(apply(emitter_, op, scalar_operands(emitter_, op)));
      const bool may_change =
          op.kind == OpKind::Gather && facts_.is_written(op.operands[0]) && !facts_.is_scratch(op.operands[0]);
      if (may_change && !emitter_.placement.thread_per_index) expression = agree_on(result, expression);
      emitter_.line("const ", type_of(result), " ", emitter_.name(result), " = ", expression, ";");
      emitter_.finish();
    } else if (emitter_.placement.home(result).kind == Home::Kind::Registers) {
      if (tries_short_tanh(facts_, emitter_.placement, op)) return lower_short_tanh(op);
      if (const auto column = mostly_ones(facts_, emitter_.placement, op)) return lower_rare_scaling(op, *column);
      ElementLoop loop(emitter_, emitter_.layout(result));
      loop.assign(emitter_.declare(result), result, true);
      loop.close();
      emitter_.finish(facts_.describe(op));
    }
  }

  // The arguments wait in the result's registers. Both paths give an element the same bits.
  void lower_short_tanh(const Op& tanh) {
    const RegisterLayout layout = emitter_.layout(tanh);
    const Registers result = emitter_.declare(tanh.result());
    const std::string far = result.name + "_far", element = result.name + "[i]";
    emitter_.line("bool ", far, " = false;");
    ElementLoop arguments(emitter_, layout);
    arguments.assign(result, arguments.element(tanh.operands[0]));
    arguments.line(far, " |= is_far_from_zero(", element, ");");
    arguments.close();
    const auto apply_to_all = [&](std::string_view function) {
      ElementLoop loop(emitter_, layout);
      loop.assign(result, concat(function, "(", element, ")"));
      loop.close();
    };
    emitter_.line("if (vote_any(", far, ")) {");
    apply_to_all("op_tanh");
    emitter_.line("} else {");
    apply_to_all("tanh_near_zero");
    emitter_.line("}");
    emitter_.finish(facts_.describe(tanh));
  }

  void lower_rare_scaling(const Op& multiply, int column) {
    const RegisterLayout layout = emitter_.layout(multiply);
    const Registers result = emitter_.declare(multiply.result());
    const std::string scales = result.name + "_scales";
    emitter_.line("bool ", scales, " = false;");
    ElementLoop factors(emitter_, layout.reduced(1)), copy(emitter_, layout), scale(emitter_, layout);
    factors.line(scales, " |= ", factors.element(multiply.operands[column]), " != 1;");
    factors.close();
    copy.assign(result, multiply.operands[1 - column]);
    copy.close();
    emitter_.line("if (vote_any(", scales, ")) {");
    scale.assign(result, concat("op_mul(", result.name, "[i], ", scale.element(multiply.operands[column]), ")"));
    scale.close();
    emitter_.line("}");
    emitter_.finish(facts_.describe(multiply));
  }

  void lower_fetch(const Op& op) {
    std::string old = scatter(emitter_, op, scalar_operands(emitter_, op), "");
    if (!emitter_.placement.thread_per_index) old = agree_on(op.result(), old);
    emitter_.line("const ", type_of(op.result()), " ", emitter_.name(op.result()), " = ", old, ";");
    emitter_.finish(facts_.describe(op));
  }

  void lower_scatter(const Op& op) {
    if (!op.results.empty()) return lower_fetch(op);
    if (std::ranges::any_of(op.operands, [&](Value operand) { return is_tile(operand); })) {
      ElementLoop loop(emitter_, emitter_.layout(op));
      const std::vector<std::string> operands = loop.operands(op);
      loop.line(scatter(emitter_, op, operands, loop.is_owner()));
      loop.close();
    } else {
      emitter_.line(scatter(emitter_, op, scalar_operands(emitter_, op),
                            emitter_.placement.thread_per_index ? "" : "thread == 0"));
    }
    emitter_.finish(facts_.describe(op));
  }

  // The places of the results that this role needs.
  std::vector<int> needed(const Op& op) const {
    std::vector<int> places;
    for (int i = 0; i < op.results.size(); ++i) {
      if (slice_.has(op.results[i])) places.push_back(i);
    }
    return places;
  }

  void declare(Value value) {
    if (is_tile(value)) {
      emitter_.declare(value);
    } else {
      emitter_.line(type_of(value), " ", emitter_.name(value), ";");
    }
  }

  void copy(const Registers& to, const RegisterLayout& layout, Value from) {
    ElementLoop loop(emitter_, layout);
    loop.assign(to, from);
    loop.close();
    emitter_.finish(concat(to.name, " takes %", facts_.number(from)));
  }

  void assign(Value to, Value from) {
    if (is_tile(to)) return copy(emitter_.registers(to), emitter_.layout(to), from);
    emitter_.line(emitter_.name(to), " = ", emitter_.scalar(from), ";");
    emitter_.finish();
  }

  template <class Body>
  low::Block nested(Body body) {
    low::Block block;
    low::Block* outer = emitter_.switch_to(&block);
    body();
    emitter_.switch_to(outer);
    return block;
  }

  low::Statement& finish_nest(Kind kind, std::vector<low::Block> blocks) {
    low::Statement& statement = emitter_.finish("", kind);
    for (const low::Block& block : blocks) {
      for (const low::Statement& inner : block) statement.effects.add(inner.effects);
    }
    statement.blocks = std::move(blocks);
    return statement;
  }

  void lower_if(const Op& op) {
    const std::vector<int> places = needed(op);
    for (int i : places) declare(op.results[i]);
    if (!places.empty()) emitter_.finish();
    std::vector<low::Block> arms;
    arms.reserve(2);
    for (const ir::Block& arm : op.blocks) {
      arms.push_back(nested([&] {
        lower_ops(arm);
        for (int i : places) assign(op.results[i], arm.yields[i]);
      }));
    }
    emitter_.line("if (", emitter_.scalar(op.operands[0]), ")");
    finish_nest(Kind::If, std::move(arms));
    for (int i : places) share(emitter_, op.results[i]);
  }

  void lower_for(const Op& op) {
    const ir::Block& body = op.blocks[0];
    const std::vector<int> places = needed(op);
    std::set<int> carried;
    for (int i : places) {
      const Value argument = body.arguments[i + 1];
      declare(argument);
      assign(argument, op.operands[i + 2]);
      if (is_tile(argument)) carried.insert(emitter_.registers(argument).variable);
    }
    Pipeline pipeline(emitter_, op);
    std::vector<low::Block> blocks;
    blocks.push_back(nested([&] {
      for (int i : places) share(emitter_, body.arguments[i + 1]);
      lower_ops(body);
      carry(body, places);
    }));
    pipeline.weave(blocks[0]);
    const std::string counter = emitter_.name(body.arguments[0]);
    const std::string begin = emitter_.scalar(op.operands[0]), end = emitter_.scalar(op.operands[1]);
    emitter_.line("for (", type_of(body.arguments[0]), " ", counter, " = ", begin, "; ", counter, " < ", end, "; ++",
                  counter, ")");
    low::Statement& loop = finish_nest(Kind::For, std::move(blocks));
    loop.carried = std::move(carried);
    loop.not_first = concat(counter, " > ", begin);
    loop.not_empty = concat(end, " > ", begin);
    for (int i : places) {
      const Value result = op.results[i], argument = body.arguments[i + 1];
      if (is_tile(result)) {
        emitter_.bind(result, emitter_.registers(argument));
        share(emitter_, result);
      } else {
        emitter_.line("const ", type_of(result), " ", emitter_.name(result), " = ", emitter_.name(argument), ";");
        emitter_.finish();
      }
    }
  }

  // Gives `place` to the variables that the value reads, unless they have one.
  void note_reads(Value value, int place, std::map<int, int>& places, std::set<Value>& seen) const {
    if (!is_tile(value) || !seen.insert(value).second) return;
    if (emitter_.placement.home(value).kind == Home::Kind::Registers) {
      places.try_emplace(emitter_.registers(value).variable, place);
      return;
    }
    for (const Value operand : facts_.definition(value)->operands) note_reads(operand, place, places, seen);
  }

  // All carried values change at once, so one that a later yield still reads waits in a temporary. Tiles go straight to
  // their place where they can: that is what lets a dot's left operand be replaced without a second set of registers.
  void carry(const ir::Block& body, const std::vector<int>& places) {
    low::Lines scalars;
    std::vector<std::pair<Value, Registers>> delayed;
    std::map<int, int> last_reader;
    std::set<Value> seen;
    for (auto i = places.rbegin(); i != places.rend(); ++i) note_reads(body.yields[*i], *i, last_reader, seen);
    for (int i : places) {
      const Value to = body.arguments[i + 1], from = body.yields[i];
      if (!is_tile(to)) {
        emitter_.line("const ", type_of(to), " next_", emitter_.name(to), " = ", emitter_.scalar(from), ";");
        emitter_.finish();
        scalars.push_back(concat(emitter_.name(to), " = next_", emitter_.name(to), ";"));
        continue;
      }
      const Registers registers = emitter_.registers(to);
      const bool held = emitter_.placement.home(from).kind == Home::Kind::Registers;
      if (held && emitter_.registers(from).variable == registers.variable) continue;
      if (last_reader[registers.variable] > i) {
        delayed.emplace_back(to, emitter_.declare("next_" + registers.name, registers.dtype, emitter_.layout(to)));
        copy(delayed.back().second, emitter_.layout(to), from);
      } else {
        assign(to, from);
      }
    }
    for (const auto& [to, temporary] : delayed) {
      ElementLoop loop(emitter_, emitter_.layout(to));
      loop.assign(emitter_.registers(to), loop.element(temporary, facts_.extents(to)));
      loop.close();
      emitter_.finish(concat(emitter_.name(to), " takes ", temporary.name));
    }
    for (const std::string& text : scalars) emitter_.line(text);
    if (!scalars.empty()) emitter_.finish();
  }

  Emitter& emitter_;
  const Facts& facts_;
  Slice slice_;
  bool producer_;
};

low::Kernel::Work choose_work(const Facts& facts, const Placement& placement) {
  using enum low::Kernel::Work;
  if (placement.thread_per_index) return ThreadPerIndex;
  if (!placement.has_producer()) return placement.spilled_scratch.empty() ? BlockPerIndex : Strided;
  return facts.grid().attributes.schedule.dynamic ? Published : Strided;
}

}  // namespace

low::Kernel lower(const Facts& facts, const Placement& placement, const Budget& budget, const std::string& name) {
  low::Kernel kernel;
  Emitter emitter(facts, placement, budget, kernel);
  const ir::Block& body = facts.grid().blocks[0];
  kernel.launch.name = name;
  kernel.work = choose_work(facts, placement);
  kernel.index = emitter.name(body.arguments[0]);
  kernel.threads = placement.threads;
  kernel.has_dots = facts.has(OpKind::Dot);
  if (kernel.work != low::Kernel::Work::BlockPerIndex) emitter.parameter({Parameter::Kind::Count}, "i32", "count");
  if (kernel.work == low::Kernel::Work::Published) emitter.parameter({Parameter::Kind::WorkCounter}, "u32*", "drawn");

  OpSet roots = placement.ring_loads;
  for (const Op* op : facts.ops()) {
    if (ir::writes_memory(op->kind)) roots.insert(op);
  }
  emitter.begin_role(kernel.consumer);
  if (placement.mma) {
    std::vector<Value> wanted;
    for (const Op* load : placement.pipelined_loads) {
      const std::vector<Value> inputs = Lookahead(facts, {load}).inputs;
      wanted.insert(wanted.end(), inputs.begin(), inputs.end());
    }
    RoleLowering(emitter, facts.slice(roots, placement.pipelined_loads, wanted), false).lower_ops(body);
    return kernel;
  }
  RoleLowering(emitter, facts.slice(roots, placement.ring_loads), false).lower_ops(body);
  emitter.begin_role(kernel.producer);
  RoleLowering(emitter, facts.slice(placement.ring_loads), true).lower_ops(body);
  return kernel;
}

}  // namespace zellige::cuda
