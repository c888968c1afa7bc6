// Tiles that meet in an elementwise op, a shuffle, a reduction or a carried value form a family, and a family has one
// distribution. Nothing is ever converted between register layouts: families meet only at dots and transposes, in
// shared memory.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>

#include "backend/cuda/access.h"
#include "backend/cuda/placement.h"
#include "backend/cuda/runs.h"
#include "backend/cuda/shuffle_route.h"
#include "support/check.h"

namespace zellige::cuda {

using ir::Op;
using ir::OpKind;
using ir::Value;

namespace {

// Past kAccumulatorRegisters ptxas spills, which still beats multiply-adds from local memory by far.
constexpr int kMaxAccumulatorRegisters = 256;
constexpr int kBarrierCost = 50;
constexpr int kLoopWeight = 4;

// Disjoint sets of values, by id, and of ops, by their place among the live ones.
class Families {
 public:
  Families(const Facts& facts, const Placement& placement)
      : facts_(facts), placement_(placement), leaders_(placement.homes.size() + facts.ops().size()) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
    for (int i = 0; i < facts.ops().size(); ++i) join_around(*facts.ops()[i], node_of_op(i));
  }

  int of_value(Value value) { return find(value.id); }
  int of_op(int place) { return find(node_of_op(place)); }

 private:
  int node_of_op(int place) const { return static_cast<int>(placement_.homes.size()) + place; }

  int find(int node) {
    while (leaders_[node] != node) node = leaders_[node] = leaders_[leaders_[node]];
    return node;
  }

  // Every thread holds a scalar or a 1 x 1 tile, whatever the distribution.
  void join(int node, Value value) {
    if (facts_.extents(value) != Extents{1, 1} && facts_.live().has(value)) leaders_[find(value.id)] = find(node);
  }

  void join_operand(int node, Value value) {
    if (placement_.home(value).kind != Home::Kind::Anywhere) join(node, value);
  }

  void join_around(const Op& op, int node) {
    if (op.blocks.empty()) {
      const size_t first = op.kind == OpKind::Dot ? 2 : op.kind == OpKind::Transpose ? 1 : 0;
      for (size_t i = first; i < op.operands.size(); ++i) join_operand(node, op.operands[i]);
      for (Value result : op.results) join(node, result);
      return;
    }
    for (int i = 0; i < op.results.size(); ++i) {
      const Value result = op.results[i];
      if (!facts_.live().has(result)) continue;
      for (const ir::Block& block : op.blocks) join_operand(result.id, block.yields[i]);
      if (op.kind != OpKind::For) continue;
      join_operand(result.id, op.operands[i + 2]);
      join(result.id, op.blocks[0].arguments[i + 1]);
    }
  }

  const Facts& facts_;
  const Placement& placement_;
  std::vector<int> leaders_;
};

// Whether a split by rows would spare the op's result a trip through shared memory.
bool makes_left_operand(const Facts& facts, const Placement& placement, const Op& op) {
  return !ir::reads_memory(op.kind) && !op.results.empty() &&
         std::ranges::any_of(facts.uses(op.result()), [&](const Use& use) {
           return placement.tensor_dots.contains(use.op) && use.index == 0 && !use.op->attributes.transpose_a;
         });
}

// An access pays for each instruction, and for each stretch of 128 bytes that a warp touches with one.
double cost_of_access(const Facts& facts, const Op& op, const RegisterLayout& layout) {
  const ir::Type& array = facts.type(op.operands[0]);
  const bool tiled = accesses_tile(op.kind);
  const int run = tiled ? run_of(facts, op, layout.run()) : 1, bytes = bytes_of(array.dtype);
  const int across = std::min(layout.distribution().split[1], kWarp), down = kWarp / across;
  const int rows = std::min(down, layout.extent(0)), cols = std::min(across * layout.run(), layout.extent(1));
  const bool by_columns = tiled && op.attributes.row_axis == array.unit_axis && layout.extent(0) > 1;
  const int lines =
      by_columns ? ceil_div(cols, layout.run()) * ceil_div(rows * bytes, 128) : rows * ceil_div(cols * bytes, 128);
  const int accesses = layout.size() / run;
  return accesses * (4.0 + lines) * (facts.in_loop(op) ? kLoopWeight : 1);
}

// Each 16 x 16 piece of an operand is one ldmatrix, which shared memory serves in about the time of two products.
double cost_of_mma(const Facts& facts, const Op& dot, const RegisterLayout& layout, int depth) {
  const int down = layout.slots(0) / 2, across = layout.group_width() / kWgmmaDepth;
  const Op* source = facts.definition(dot.operands[0]);
  const bool computed = !dot.attributes.transpose_a && !(source && ir::reads_memory(source->kind));
  const bool held = computed && layout.distribution().split[1] == 1;
  const int step = 2 * down * across + 2 * (across + (held ? 0 : down));
  const int steps = ceil_div(depth, kWgmmaDepth) * bytes_of(facts.type(dot.operands[0]).dtype) / 2;
  return layout.size() + steps * step + (computed && !held ? kBarrierCost : 0);
}

// Roughly, the instructions that one thread spends on an op.
double cost_of(const Facts& facts, const Placement& placement, const Op& op, const Distribution& distribution) {
  const RegisterLayout layout(distribution, facts.domain(op));
  const double size = layout.size();
  if (op.kind == OpKind::Reduce) {
    const int axis = op.attributes.axis;
    const int exchange = layout.parts(axis) > 1 ? 4 + layout.parts(axis) : 0;
    const int barrier = exchange && distribution.is_for_mma() ? kBarrierCost : 0;
    return size + barrier + layout.slots(1 - axis) * (2.0 * layout.lane_masks(axis).size() + exchange);
  }
  if (op.kind == OpKind::Shuffle) {
    const ShuffleRoute route(facts, op, distribution);
    if (route.is_in_registers()) return 2.0 * route.warp_shuffles() * layout.slots(1 - op.attributes.axis);
    double moved = size;
    for (const Value tile : std::span(op.operands).subspan(1))
      moved += RegisterLayout(distribution, facts.extents(tile)).size();
    return 3 * moved + kBarrierCost;
  }
  if (op.kind == OpKind::Dot) {
    const int depth = facts.depth(op);
    if (!placement.tensor_dots.contains(&op))
      return depth * (size + 4.0 * (layout.slots(0) + layout.slots(1) * distribution.run));
    if (size > kAccumulatorRegisters) return size * 1e6;
    if (distribution.is_for_mma()) return cost_of_mma(facts, op, layout, depth);
    // Each 64 rows read their part of both operands from shared memory.
    return size + depth / 32.0 * layout.slots(0) * (kWgmmaRows + layout.group_width()) / 2;
  }
  if (!distribution.fragment && (ir::reads_memory(op.kind) || ir::writes_memory(op.kind)))
    return cost_of_access(facts, op, layout);
  // A run is read from shared memory one element at a time, and its neighbours' then lie in the same banks.
  if (op.kind == OpKind::Transpose) return size * layout.run();
  const bool detour = distribution.fragment && distribution.split[1] > 1 && makes_left_operand(facts, placement, op);
  return detour ? 4 * size + kBarrierCost : size;
}

// Of equals, the first is the best.
std::vector<Distribution> candidates(bool fragment, const Placement& placement) {
  std::vector<Distribution> all;
  const int group = fragment && placement.mma ? kWarp : kWarpgroup;
  const int units = fragment ? placement.threads / group : placement.threads;
  for (int across = 1; across <= units; across = fragment ? across + 1 : 2 * across) {
    for (int run = 1; units % across == 0 && run <= (fragment ? 1 : kMaxRun); run *= 2)
      all.push_back({fragment, {units / across, across}, run, group});
  }
  if (!fragment) std::ranges::stable_sort(all, {}, [](const Distribution& d) { return std::abs(d.split[1] - kWarp); });
  return all;
}

Distribution cheapest(const Facts& facts, const Placement& placement, const std::vector<const Op*>& family) {
  const bool fragment = std::ranges::any_of(family, [&](const Op* op) { return placement.tensor_dots.contains(op); });
  return std::ranges::min(candidates(fragment, placement), {}, [&](const Distribution& distribution) {
    double total = 0;
    for (const Op* op : family) total += cost_of(facts, placement, *op, distribution);
    return total;
  });
}

Distribution choose(const Facts& facts, Placement& placement, const std::vector<const Op*>& family) {
  const Distribution distribution = cheapest(facts, placement, family);
  for (const Op* op : family) {
    const int registers = RegisterLayout(distribution, facts.domain(*op)).size();
    if (registers <= kMaxAccumulatorRegisters || !placement.tensor_dots.erase(op)) continue;
    placement.reasons[op] = concat("its accumulator would take ", registers,
                                   " registers of each thread, and tensor cores can have ", kMaxAccumulatorRegisters);
    return choose(facts, placement, family);
  }
  return distribution;
}

}  // namespace

void choose_distributions(const Facts& facts, Placement& placement) {
  Families families(facts, placement);
  std::map<int, std::vector<const Op*>> members;
  for (int i = 0; i < facts.ops().size(); ++i) {
    if (facts.ops()[i]->blocks.empty()) members[families.of_op(i)].push_back(facts.ops()[i]);
  }
  std::map<int, Distribution> chosen;
  for (const auto& [leader, family] : members) {
    chosen[leader] = choose(facts, placement, family);
    for (const Op* op : family) placement.distributions[op] = chosen[leader];
  }
  const Distribution any = candidates(false, placement).front();
  for (int id = 0; id < placement.homes.size(); ++id) {
    const auto found = chosen.find(families.of_value({id}));
    placement.homes[id].distribution = found == chosen.end() ? any : found->second;
  }
}

}  // namespace zellige::cuda
