#include "backend/cuda/pipeline.h"

#include <algorithm>
#include <map>

#include "backend/cuda/copies.h"
#include "backend/cuda/elements.h"
#include "backend/cuda/lookahead.h"

namespace zellige::cuda {

using ir::Op;
using ir::Value;
using Kind = low::Statement::Kind;

namespace {

std::string declaration(const Emitter& emitter, Value value, const std::string& prefix = "") {
  return concat(type_name(emitter.facts.type(value).dtype), " ", prefix, emitter.name(value));
}

}  // namespace

Pipeline::Pipeline(Emitter& emitter, const Op& loop) : emitter_(emitter), loop_(loop) {
  for (const Op& op : loop.blocks[0].ops) {
    if (!emitter.placement.pipelined_loads.contains(&op)) continue;
    loads_.push_back(&op);
    emitter.add(Kind::Allocate, emitter.new_buffer(op.result()));
  }
}

low::Buffer& Pipeline::buffer_of(const Op* load) const {
  return emitter_.kernel.buffers[emitter_.buffer(load->result())];
}

void Pipeline::plan(const low::Block& body) {
  struct Use {
    int stop = 0;
    size_t last = 0;
  };
  std::map<int, Use> uses;  // by buffer
  const auto is_matrix = [&](int buffer) { return emitter_.kernel.buffers[buffer].layout.swizzle != 0; };
  bool has_read = false;  // a matrix, since the last stop
  for (size_t i = 0; i < body.size(); ++i) {
    if (body[i].kind == Kind::Take) {
      if (stops_.empty() || (emitter_.budget.stages == 1 && has_read && is_matrix(body[i].buffer))) {
        stops_.push_back(i);
        has_read = false;
      }
      uses[body[i].buffer] = {static_cast<int>(stops_.size()) - 1, i};
    }
    for (int buffer : body[i].effects.buffers.reads) {
      if (!uses.contains(buffer)) continue;
      uses[buffer].last = i;
      has_read |= is_matrix(buffer);
    }
  }
  for (const Op* load : loads_) {
    const Use use = uses.at(emitter_.buffer(load->result()));
    const int stop = static_cast<int>((std::ranges::upper_bound(stops_, use.last) - stops_.begin()) % stops_.size());
    low::Buffer& buffer = buffer_of(load);
    buffer.stages = std::max(emitter_.budget.stages, stop == use.stop ? 2 : 1);
    buffer.lead = stop == 0 ? buffer.stages - 1 : buffer.stages;
    auto cursor =
        std::ranges::find_if(cursors_, [&](const Cursor& c) { return c.stop == stop && c.lead == buffer.lead; });
    if (cursor == cursors_.end())
      cursor = cursors_.insert(cursor, {emitter_.fresh_name("ahead") + "_", stop, buffer.lead, buffer.stages});
    cursor->loads.push_back(load);
    cursor->awaited_at.push_back(use.stop);
  }
}

bool Pipeline::commits_at(int stop) const { return std::ranges::count(cursors_, stop, &Cursor::stop) > 0; }

// How many groups are younger than all that a stop awaits.
int Pipeline::groups_in_flight(int stop) const {
  const auto commits_before = [&](size_t end) {
    int count = 0;
    for (int earlier = 0; earlier < end; ++earlier) count += commits_at(earlier);
    return count;
  };
  int fewest = INT32_MAX;
  for (const Cursor& cursor : cursors_) {
    if (std::ranges::count(cursor.awaited_at, stop) == 0) continue;
    fewest = std::min(
        fewest, cursor.lead * commits_before(stops_.size()) + commits_before(stop) - commits_before(cursor.stop + 1));
  }
  return fewest;
}

// The loop's counter and carried values as they will be, and the operands of the next copies.
void Pipeline::declare(const Cursor& cursor) {
  const Lookahead ahead(emitter_.facts, cursor.loads);
  const std::vector<Value>& arguments = loop_.blocks[0].arguments;
  const std::string next = cursor.name + "next_";
  emitter_.line(declaration(emitter_, arguments[0], next), " = ", emitter_.scalar(loop_.operands[0]), ";");
  for (int i : ahead.carried)
    emitter_.line(declaration(emitter_, arguments[i + 1], next), " = ", emitter_.scalar(loop_.operands[i + 2]), ";");
  for (Value operand : ahead.operands) emitter_.line(declaration(emitter_, operand, cursor.name), ";");
  emitter_.line("bool ", cursor.name, "live;");
  if (cursor.stages > 1) emitter_.line("u32 ", cursor.name, "stage = 0;");
  for (const Op* load : cursor.loads) {
    emitter_.line("const u32 ", buffer_of(load).name, "_stages = ", buffer_of(load).name, ";");
    TileCopy(emitter_, *load).declare_pages();
  }
}

// Within the braces, the body's own names mean a later iteration. Past the loop's end they may hold anything, which is
// harmless: no scalar op traps, and nothing is copied.
void Pipeline::advance(const Cursor& cursor) {
  const Lookahead ahead(emitter_.facts, cursor.loads);
  const ir::Block& body = loop_.blocks[0];
  const auto next = [&](Value argument) { return concat(cursor.name, "next_", emitter_.name(argument)); };
  const auto recall = [&](Value argument) {
    emitter_.line("const ", declaration(emitter_, argument), " = ", next(argument), ";");
  };
  emitter_.line("{");
  recall(body.arguments[0]);
  for (int i : ahead.carried) recall(body.arguments[i + 1]);
  for (const Op* op : ahead.ops)
    emitter_.line("const ", declaration(emitter_, op->result()), " = ",
                  cuda::apply(emitter_, *op, scalar_operands(emitter_, *op)), ";");
  for (Value operand : ahead.operands)
    emitter_.line(cursor.name, emitter_.name(operand), " = ", emitter_.name(operand), ";");
  for (const Op* load : cursor.loads) TileCopy(emitter_, *load).look_up_pages();
  emitter_.line(cursor.name, "live = ", emitter_.name(body.arguments[0]), " < ", emitter_.scalar(loop_.operands[1]),
                ";");
  emitter_.line(next(body.arguments[0]), " += ", cursor.name, "live;");
  for (int i : ahead.carried) emitter_.line(next(body.arguments[i + 1]), " = ", emitter_.scalar(body.yields[i]), ";");
  emitter_.line("}");
}

// The stage that the iteration before read is the next to fill.
void Pipeline::rotate(const Cursor& cursor) {
  if (cursor.stages == 1) return;
  const std::string stage = cursor.name + "stage";
  emitter_.line("const u32 ", cursor.name, "filled = ", stage, ";");
  emitter_.line(stage, " = ", stage, " == ", cursor.stages - 1, " ? 0 : ", stage, " + 1;");
  for (const Op* load : cursor.loads) {
    const low::Buffer& buffer = buffer_of(load);
    emitter_.line("const u32 ", buffer.name, " = ", buffer.name, "_stages + ", stage, " * ", buffer.layout.bytes(),
                  ";");
  }
}

void Pipeline::issue(const Cursor& cursor) {
  const std::string stage = cursor.name + "filled";
  emitter_.line("if (", cursor.name, "live) {");
  for (Value operand : Lookahead(emitter_.facts, cursor.loads).operands)
    emitter_.line("const ", declaration(emitter_, operand), " = ", cursor.name, emitter_.name(operand), ";");
  for (const Op* load : cursor.loads) {
    const low::Buffer& buffer = buffer_of(load);
    TileCopy(emitter_, *load)
        .issue(concat(buffer.name, "_stages",
                      cursor.stages > 1 ? concat(" + ", stage, " * ", buffer.layout.bytes()) : ""));
  }
  emitter_.line("}");
  advance(cursor);
}

// The copies of the iterations that would come before the first, with the same commits, so that all waits count alike.
void Pipeline::start() {
  for (const Cursor& cursor : cursors_) {
    declare(cursor);
    advance(cursor);
  }
  const int early = std::ranges::max(cursors_, {}, &Cursor::lead).lead;
  int groups = 0;
  emitter_.line("#pragma unroll 1");
  emitter_.line("for (u32 early = ", early, "; early > 0; --early) {");
  for (int stop = 0; stop < stops_.size(); ++stop) {
    for (const Cursor& cursor : cursors_) {
      if (cursor.stop != stop || cursor.lead == 0) continue;  // all that have a lead have the same
      rotate(cursor);
      issue(cursor);
    }
    if (commits_at(stop)) emitter_.line("copy_commit();");
    groups += commits_at(stop) ? early : 0;
  }
  emitter_.line("}");
  for (const Op* load : loads_) emitter_.effects().buffers.writes.insert(emitter_.buffer(load->result()));
  emitter_.finish("the first stages of the loop below", Kind::StartCopies).count = groups;
}

void Pipeline::stop(int number) {
  emitter_.finish("", Kind::AwaitCopies).count = groups_in_flight(number);
  emitter_.add(Kind::Barrier);
  for (const Cursor& cursor : cursors_) {
    if (cursor.stop == number) rotate(cursor);
  }
  emitter_.finish();
}

// The stop's barrier is all the order that these copies need, so they have no effects for place_barriers to see.
void Pipeline::refill(int stop) {
  if (!commits_at(stop)) return;
  std::vector<std::string> names;
  for (const Cursor& cursor : cursors_) {
    if (cursor.stop != stop) continue;
    issue(cursor);
    for (const Op* load : cursor.loads)
      names.push_back(concat("%", emitter_.facts.number(load->result()), " of iteration + ", cursor.lead));
  }
  emitter_.line("copy_commit();");
  emitter_.finish(join(names, ", "), Kind::StartCopies).count = 1;
}

// With stages to spare, the copies can wait for the first statement that reads one. Returns its place, or none.
std::optional<size_t> Pipeline::head_start(const low::Block& body) const {
  const auto first = std::ranges::find_if(body, [&](const low::Statement& statement) {
    return std::ranges::any_of(loads_, [&](const Op* load) {
      return buffer_of(load).layout.swizzle &&
             statement.effects.buffers.reads.contains(emitter_.buffer(load->result()));
    });
  });
  if (emitter_.budget.stages == 1 || first == body.end() || first->kind != Kind::Compute) return std::nullopt;
  return first - body.begin();
}

void Pipeline::weave(low::Block& body) {
  if (loads_.empty()) return;
  plan(body);
  start();
  const std::optional<size_t> late = head_start(body);
  low::Block woven;
  low::Block* outer = emitter_.switch_to(&woven);
  for (size_t i = 0, next = 0; i < body.size(); ++i) {
    if (next < stops_.size() && stops_[next] == i) {
      stop(static_cast<int>(next));
      if (!late) refill(static_cast<int>(next));
      ++next;
    }
    if (body[i].kind != Kind::Take) woven.push_back(std::move(body[i]));
    if (late == i) refill(0);
  }
  emitter_.switch_to(outer);
  body = std::move(woven);
}

}  // namespace zellige::cuda
