#include <algorithm>
#include <map>
#include <numeric>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/orient.h"

namespace zellige::cpu {

using ir::Op;
using ir::OpKind;
using ir::Value;

std::vector<std::vector<Value>> clusters_of_dots(const ir::Program& program) {
  std::vector<int> leaders(program.types.size());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto leader_of = [&](int id) {
    while (leaders[id] != id) id = leaders[id] = leaders[leaders[id]];
    return id;
  };
  const auto join = [&](Value a, Value b) {
    if (is_matrix(program.type(a)) && is_matrix(program.type(b))) leaders[leader_of(a.id)] = leader_of(b.id);
  };
  std::vector<Value> dots;
  ir::walk(program.body, [&](const Op& op) {
    for (size_t i = 0; i < op.results.size(); ++i) {
      for (const ir::Block& block : op.blocks) join(op.results[i], block.yields[i]);
      if (op.kind != OpKind::For) continue;
      join(op.results[i], op.operands[2 + i]);
      join(op.results[i], op.blocks[0].arguments[1 + i]);
    }
    if (op.results.empty() || !op.blocks.empty() || op.kind == OpKind::Transpose) return;
    for (size_t i = op.kind == OpKind::Dot ? 2 : 0; i < op.operands.size(); ++i) join(op.result(), op.operands[i]);
    const ir::Type& type = program.type(op.result());
    if (op.kind == OpKind::Dot && std::min(type.rows(), type.cols()) > kMaxThinRows) dots.push_back(op.result());
  });

  std::map<int, std::vector<Value>> by_leader;
  for (const Value dot : dots) by_leader[leader_of(dot.id)];
  for (int id = 0; id < leaders.size(); ++id) {
    if (const auto found = by_leader.find(leader_of(id)); found != by_leader.end()) found->second.push_back({id});
  }
  std::vector<std::vector<Value>> clusters;
  clusters.reserve(by_leader.size());
  for (auto& [leader, members] : by_leader) clusters.push_back(std::move(members));
  return clusters;
}

}  // namespace zellige::cpu
