// Groups the ops of an oriented grid into steps. A step is one op, with the elementwise work that only it needs fused
// into its loops. Its result is the only tile that reaches memory:
//
//   d = sub s, m
//   e = mul d, c          step 1:  p = exp2((s - m) * c), adding up l in the same loop
//   p = exp2 e
//   l = reduce p
//   t = mul o, f          step 2:  r = dot v, p, with o * f computed as the accumulator is loaded
//   r = dot v, p, t
//
// Iotas, broadcasts and transposed vectors cost nothing, so they belong to no step: whoever reads one works it out.
#pragma once

#include <map>
#include <vector>

#include "backend/cpu/shuffle_plan.h"
#include "ir/ir.h"

namespace zellige::cpu {

inline constexpr size_t kMaxFusedIntoDot = 3;  // each is repeated for every register of the accumulator

struct Step;
using Steps = std::vector<Step>;

struct Step {
  const ir::Op* op = nullptr;
  std::vector<const ir::Op*> fused;  // in program order
  const ir::Op* reduce = nullptr;    // `op` itself if it is a reduction, or else one of its result
  std::vector<Steps> blocks;

  std::vector<const ir::Op*> ops() const;  // those that are fused, then `op`
  bool is_map_or_reduction() const;
  bool shuffles() const;
};

struct Fusion {
  Steps steps;
  std::vector<const ir::Op*> definitions;  // by value
  std::vector<bool> in_memory;             // by value: the tiles that need a buffer
  std::vector<bool> read_as_vectors;       // by value: the tiles whose padding may be read
  std::vector<bool> read_by_columns;       // by value: the tiles that a dot walks down, a few columns at a time
  std::vector<bool> written;               // by value: the arrays that the grid writes
  std::vector<bool> outlasts_a_write;      // by value: the loads that are still read once their array has changed
  std::vector<bool> under_shuffle;  // by value: the fused tiles that are computed wherever a shuffle asks for them
  std::map<const ir::Op*, ShufflePlan> shuffles;

  bool is_under_shuffle(const ir::Op& op) const { return !op.results.empty() && under_shuffle[op.result().id]; }
  // The packs of a float32 load that only the next step reads, and those dots. They could read the array instead.
  std::map<const ir::Op*, const ir::Op*> optional_packs;

  bool is_scratch(ir::Value array) const { return definitions[array.id] != nullptr; }  // others come from outside
  bool is_packed(ir::Value tile) const;
  // What a reader of `value` really reads: it looks through broadcasts and transposed vectors.
  ir::Value source_of(ir::Value value) const;
};

// `stops_late` is as in demand.h. Such a reduction cannot move up into the loop that makes its tile.
Fusion fuse(const ir::Program& program, const Target& target, const std::vector<bool>& stops_late);

// The shape that an op's loops run over.
ir::Type domain_of(const ir::Program& program, const ir::Op& op);

// Whether `op` transposes a vector, which moves no byte.
bool is_alias(const ir::Program& program, const ir::Op& op);

// Whether `op` needs that operand only at the point of its domain that it is working on.
bool reads_pointwise(const ir::Op& op, size_t operand);

}  // namespace zellige::cpu
