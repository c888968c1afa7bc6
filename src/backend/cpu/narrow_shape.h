// A narrow dot is one that takes a product instruction (products.h). Both of its operands are packs, of a tile whose
// sides are taken as [depth x width]. Each pack holds the tile's groups, padded with zeros along the depth:
//
//   the right operand                         panel by panel; in each, along the depth, a group for each column
//   a left one that lies along the depth      row by row, as it came
//   any other left one                        as one panel
//
// The dot and its packs name the instruction in attributes.text, and its row of the table in attributes.step. The
// dot's attributes.span is its depth. A pack's is the width of a panel, or 0 for the left operand.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backend/cpu/dot_shape.h"

namespace zellige::cpu {

// Null unless `op` is a narrow dot or one of its packs.
const ProductInstruction* instruction_of(const ir::Op& op, const Target& target);

// The target whose code for this program is the same, and which the most CPUs can run.
const Target& plainest_target(const ir::Program& program, const Target& target);

struct NarrowChoice {
  std::array<ir::Value, 2> sources;  // of the operands, before any cast that a pack can make itself
  ir::Attributes attributes;         // which name the instruction
};

// For a dot that has not been oriented, and its operands as they will be: the left and then the right.
std::optional<NarrowChoice> choose_narrow(const ir::Program& program, const std::vector<const ir::Op*>& definitions,
                                          std::array<ir::Value, 2> operands, const DotShape& shape,
                                          const Target& target);

// Where the parts of a pack lie, in bytes. It starts with an int32: the least exponent field among elements that are
// not zero, if the instruction flushes.
struct NarrowPack {
  NarrowPack(const ir::Program& program, const ir::Op& pack, const Target& target);

  ir::Type type() const;
  // How many elements it reads at a time, along the depth for side 0.
  int granule(int side) const;
  bool transposes() const { return is_turned && panel_cols > 0; }

  static constexpr int64_t kStart = kCacheLine;

  const ProductInstruction& instruction;
  int lanes;
  bool is_turned;  // the source is [width x depth]
  int panel_cols;
  DType dtype;  // of its elements
  int depth, width;
  int64_t group_pitch;  // along the depth
  int64_t width_pitch;
  int64_t first_sums = 0;  // within a panel, of a row for the sums to start from
  int64_t panel_pitch = 0;
  int64_t staging = 0, staging_pitch = 0;  // a vector's worth of rows, before they are transposed
  int64_t bytes;
};

}  // namespace zellige::cpu
