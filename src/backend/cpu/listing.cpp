// The back end's decisions as text, for ZELLIGE_DUMP.
#include <map>
#include <sstream>

#include "backend/cpu/compile.h"
#include "backend/cpu/context.h"
#include "ir/text.h"
#include "zellige/support.h"

namespace zellige::cpu {
namespace {

// As a program of its own, which takes the grid's parameters and then its index.
std::string print_oriented(const GridPlan& plan) {
  ir::Program program = plan.oriented.program;
  program.body.arguments.insert(program.body.arguments.begin(), plan.parameters.begin(), plan.parameters.end());
  return ir::print(program);
}

// What to say beside each op that gives or stores a tile.
class Remarks {
 public:
  explicit Remarks(const GridPlan& plan) : plan_(plan) { add(plan.fusion.steps); }

  std::string of(const ir::Op& op) const {
    const auto found = remarks_.find(&op);
    if (found != remarks_.end()) return found->second;
    return gives_tile(op) ? "no step" : "";
  }

 private:
  bool gives_tile(const ir::Op& op) const {
    return op.blocks.empty() && !op.results.empty() && plan_.oriented.program.type(op.result()).is_tile();
  }

  void add(const Steps& steps) {
    for (const Step& step : steps) {
      for (const Steps& block : step.blocks) add(block);
      if (!gives_tile(*step.op) && !writes_memory(step.op->kind)) continue;
      const std::string name = concat("step ", ++count_);
      for (const ir::Op* op : step.fused) remarks_[op] = "fused into " + name;
      remarks_[step.op] = name + place_of(*step.op);
      if (step.reduce != nullptr && step.reduce != step.op)
        remarks_[step.reduce] = "in the loop of " + name + place_of(*step.reduce);
    }
  }

  std::string place_of(const ir::Op& op) const {
    if (op.results.empty()) return "";
    return concat(", at byte ", plan_.buffers.offsets[op.result().id]);
  }

  const GridPlan& plan_;
  std::map<const ir::Op*, std::string> remarks_;
  int count_ = 0;
};

std::string print_steps(const GridPlan& plan, const std::string& oriented) {
  std::vector<const ir::Op*> ops;
  ir::walk(plan.oriented.program.body, [&](const ir::Op& op) { ops.push_back(&op); });
  const Remarks remarks(plan);
  std::string text = concat("// The arena has ", plan.buffers.arena_bytes, " bytes.\n");
  std::istringstream lines(oriented);
  auto op = ops.begin();
  for (std::string line; std::getline(lines, line);) {
    const std::string_view words = std::string_view(line).substr(line.find_first_not_of(' '));
    const bool is_op = line.starts_with(' ') && !words.starts_with('}') && !words.starts_with("yield");
    const std::string remark = is_op ? remarks.of(**op++) : "";
    text += concat(line, remark.empty() ? "" : "  // ", remark, "\n");
  }
  return text;
}

}  // namespace

Stages list_stages(const ir::Program& program, const Target& target) {
  Stages stages;
  for (const ir::Op* grid : ir::grids(program)) {
    const GridPlan plan(program, *grid, target);
    const std::string oriented = print_oriented(plan);
    stages.oriented += concat("// Tiles are ", plan.oriented.transposed ? "transposed" : "as written", ".\n", oriented);
    stages.steps += print_steps(plan, oriented);
  }
  return stages;
}

}  // namespace zellige::cpu
