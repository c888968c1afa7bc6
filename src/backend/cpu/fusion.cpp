#include "backend/cpu/fusion.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/orient.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

constexpr size_t kMaxFused = 200;  // in one loop body
constexpr int kMaxCopiesUnderShuffles = 16;

bool is_single_instruction(OpKind kind) {
  using enum OpKind;
  return kind == Add || kind == Sub || kind == Mul || kind == Neg || kind == Fma || kind == Select;
}

// Works backwards, so that all the readers of a value have their steps before the value gets its own.
class Fuser {
 public:
  Fuser(const ir::Program& program, const Target& target, const std::vector<bool>& stops_late)
      : program_(program), stops_late_(stops_late), has_dot_(has_dot(program)), uses_(program.types.size()) {
    fusion_.definitions = ir::definitions(program);
    fusion_.in_memory.resize(program.types.size());
    fusion_.read_as_vectors.resize(program.types.size());
    fusion_.read_by_columns.resize(program.types.size());
    fusion_.written.resize(program.types.size());
    fusion_.outlasts_a_write.resize(program.types.size());
    fusion_.under_shuffle.resize(program.types.size());
    const auto definition = [&](Value value) { return fusion_.definitions[value.id]; };
    ir::walk(program.body, [&](const Op& op) {
      if (op.kind == OpKind::Shuffle) fusion_.shuffles.try_emplace(&op, program, definition, op, target);
      if (writes_memory(op.kind)) fusion_.written[op.operands[0].id] = true;
      if (op.kind == OpKind::Dot && op.attributes.transpose_a) fusion_.read_by_columns[op.operands[0].id] = true;
      for (size_t i = op.kind == OpKind::Dot ? 1 : 0; i < op.operands.size(); ++i) {
        fusion_.read_as_vectors[op.operands[i].id] = true;
      }
    });
  }

  Fusion run() && {
    fusion_.steps = fuse(program_.body);
    find_loads_that_outlast_writes(fusion_.steps);
    return std::move(fusion_);
  }

 private:
  struct Reader {
    Steps* steps = nullptr;  // of its block
    size_t index = 0;
    Step& step() const { return (*steps)[index]; }
    bool operator==(const Reader&) const = default;
  };

  struct Uses {
    Reader reader;  // the earliest so far
    Reader reduction;
    bool several_readers = false;
    bool needs_memory = false;
    bool is_broadcast = false;
    int copies = 0;  // of its code, if it is fused: 1, or more under a shuffle
  };

  bool is_free(const Op& op) const {
    return op.kind == OpKind::Iota || op.kind == OpKind::Broadcast || is_alias(program_, op);
  }

  // `copies` is that of `op`.
  void note_reads(const Op& op, Reader reader, int copies = 1) {
    const ShufflePlan* plan = op.kind == OpKind::Shuffle ? &fusion_.shuffles.at(&op) : nullptr;
    const ir::Type domain = op.blocks.empty() && !op.operands.empty() ? domain_of(program_, op) : ir::Type();
    for (size_t i = plan && plan->path == ShufflePlan::Path::Shuffles ? 1 : 0; i < op.operands.size(); ++i) {
      Uses& uses = uses_[op.operands[i].id];
      uses.several_readers |= uses.reader.steps && uses.reader != reader;
      uses.reader = reader;
      const bool is_shuffled = plan && i > 0;
      const int own = is_shuffled ? copies * std::max(plan->copies, 2) : copies;
      uses.needs_memory |= is_shuffled ? plan->copies == 0 : !reads_pointwise(op, i);
      uses.is_broadcast |= !is_shuffled && program_.type(op.operands[i]).shape != domain.shape;
      // What is read at two places would be computed at both.
      uses.several_readers |= own > kMaxCopiesUnderShuffles || (uses.copies != 0 && uses.copies != own);
      uses.copies = own;
    }
  }

  bool can_fuse(const Op& op, const Steps& steps) const {
    const Uses& uses = uses_[op.result().id];
    if (uses.needs_memory || uses.several_readers || uses.reader.steps != &steps) return false;
    const Step& reader = uses.reader.step();
    // Anything smaller would be computed again for each row or column.
    if (uses.is_broadcast) return false;
    if (reader.op->kind == OpKind::Dot) return is_single_instruction(op.kind) && reader.fused.size() < kMaxFusedIntoDot;
    // At the end of a loop's body it would be a pass of its own; where it stands, it may share one.
    if (!has_dot_ && reader.op->kind == OpKind::Copy) return false;
    if (reader.fused.size() >= kMaxFused) return false;
    if (op.kind == OpKind::Gather) return !fusion_.written[op.operands[0].id] && uses.copies == 1;
    return is_elementwise(op.kind) || op.kind == OpKind::UnpackBits || op.kind == OpKind::Shuffle;
  }

  // A reduction with nothing fused into it would only read its operand back, so it moves into the loop that writes it.
  void absorb_reduction(Step& step, const Steps& steps) {
    const Reader reduction = uses_[step.op->result().id].reduction;
    if (reduction.steps == &steps) step.reduce = std::exchange(reduction.step().op, nullptr);
  }

  void note_if_optional(const Op& pack, const Steps& steps) {
    const Op* load = fusion_.definitions[pack.operands[0].id];
    const Uses& uses = uses_[pack.result().id];
    if (pack.attributes != ir::Attributes() || !load || load->kind != OpKind::Load) return;
    if (program_.type(load->result()).dtype != DType::F32 || fusion_.written[load->operands[0].id]) return;
    if (!uses.several_readers && uses.reader.steps == &steps && uses.reader.index + 1 == steps.size())
      fusion_.optional_packs[&pack] = uses.reader.step().op;
  }

  void keep_in_memory(const std::vector<Value>& values) {
    for (const Value value : values) fusion_.in_memory[value.id] = program_.type(value).is_tile();
  }

  void place(const Op& op, Steps& steps) {
    if (op.kind == OpKind::Scratch) return;
    if (op.blocks.empty() && !op.results.empty() && program_.type(op.result()).is_tile()) {
      const Uses& uses = uses_[op.result().id];
      if (!uses.reader.steps && !uses.needs_memory) return;
      if (is_alias(program_, op) || (is_free(op) && !uses.needs_memory)) {
        for (const Value operand : op.operands) {
          Uses& operand_uses = uses_[operand.id];
          operand_uses.needs_memory |= is_alias(program_, op);
          operand_uses.several_readers = true;
          operand_uses.reader = uses.reader;
        }
        return;
      }
      if (can_fuse(op, steps)) {
        uses.reader.step().fused.push_back(&op);
        fusion_.under_shuffle[op.result().id] = uses.copies > 1;
        return note_reads(op, uses.reader, uses.copies);
      }
    }
    if (op.kind == OpKind::Pack) note_if_optional(op, steps);
    Step step = {&op};
    for (const ir::Block& block : op.blocks) step.blocks.push_back(fuse(block));
    keep_in_memory(op.results);
    const Reader reader = {&steps, steps.size()};
    if (op.kind == OpKind::Reduce) {
      step.reduce = &op;
      if (!stops_late_[op.result().id]) uses_[op.operands[0].id].reduction = reader;
    } else if (is_elementwise(op.kind)) {
      absorb_reduction(step, steps);
    }
    steps.push_back(std::move(step));
    note_reads(op, reader);
  }

  Steps fuse(const ir::Block& block) {
    // Readers name their block by this address, so it must stay unique.
    Steps& steps = *lists_.emplace_back(std::make_unique<Steps>());
    keep_in_memory(block.arguments);
    for (const Value value : block.yields) uses_[value.id].needs_memory = true;
    for (auto op = block.ops.rbegin(); op != block.ops.rend(); ++op) place(*op, steps);
    std::erase_if(steps, [](const Step& step) { return !step.op; });
    std::ranges::reverse(steps);
    for (Step& step : steps) std::ranges::reverse(step.fused);
    return std::move(steps);
  }

  struct Accesses {
    std::map<Value, size_t> last_read;    // of a tile, by the number of the step
    std::map<Value, size_t> first_write;  // of an array
  };

  Accesses find_loads_that_outlast_writes(const Steps& steps) {
    Accesses later;
    for (size_t i = steps.size(); i-- > 0;) {
      const Op& op = *steps[i].op;
      if (op.kind == OpKind::Load && later.last_read.contains(op.result()) &&
          later.first_write.contains(op.operands[0]))
        fusion_.outlasts_a_write[op.result().id] = later.first_write[op.operands[0]] <= later.last_read[op.result()];
      if (writes_memory(op.kind)) later.first_write[op.operands[0]] = i;
      for (const Op* reader : steps[i].ops()) {
        for (const Value operand : reader->operands) later.last_read.emplace(fusion_.source_of(operand), i);
      }
      for (const Steps& block : steps[i].blocks) {
        const Accesses inside = find_loads_that_outlast_writes(block);
        for (const auto& [tile, step] : inside.last_read) later.last_read.emplace(tile, i);
        for (const auto& [array, step] : inside.first_write) later.first_write[array] = i;
      }
    }
    return later;
  }

  const ir::Program& program_;
  const std::vector<bool>& stops_late_;
  const bool has_dot_;
  std::vector<Uses> uses_;
  std::vector<std::unique_ptr<Steps>> lists_;
  Fusion fusion_;
};

}  // namespace

std::vector<const Op*> Step::ops() const {
  std::vector<const Op*> all = fused;
  all.push_back(op);
  return all;
}

bool Step::is_map_or_reduction() const {
  using enum OpKind;
  const OpKind kind = op->kind;
  return reduce || is_elementwise(kind) || kind == Copy || kind == Iota || kind == Broadcast || kind == UnpackBits ||
         kind == Gather || kind == Shuffle;
}

bool Step::shuffles() const { return std::ranges::count(ops(), OpKind::Shuffle, &Op::kind) > 0; }

bool Fusion::is_packed(Value tile) const { return definitions[tile.id] && definitions[tile.id]->kind == OpKind::Pack; }

Value Fusion::source_of(Value value) const {
  while (!in_memory[value.id]) {
    const Op* op = definitions[value.id];
    if (!op || (op->kind != OpKind::Broadcast && op->kind != OpKind::Transpose)) break;
    value = op->operands[0];
  }
  return value;
}

Fusion fuse(const ir::Program& program, const Target& target, const std::vector<bool>& stops_late) {
  return Fuser(program, target, stops_late).run();
}

ir::Type domain_of(const ir::Program& program, const Op& op) {
  if (op.kind == OpKind::Reduce) return program.type(op.operands[0]);
  if (!op.results.empty()) return program.type(op.result());
  ir::Type domain = ir::Type::tile(program.type(op.operands[0]).dtype, 1, 1);
  for (const Value operand : op.operands) {
    for (const int axis : {0, 1})
      domain.shape[axis] = std::max(domain.extent(axis), program.type(operand).extent(axis));
  }
  return domain;
}

bool is_alias(const ir::Program& program, const Op& op) {
  return op.kind == OpKind::Transpose &&
         std::min(program.type(op.result()).rows(), program.type(op.result()).cols()) == 1;
}

bool reads_pointwise(const Op& op, size_t operand) {
  using enum OpKind;
  if (op.kind == Dot) return operand == 2;
  if (op.kind == Shuffle) return operand == 0;
  return op.kind != Transpose && op.kind != Pack && op.kind != UnpackBits && op.kind != For;
}

}  // namespace zellige::cpu
