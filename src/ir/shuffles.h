// What the passes and the back ends ask about a `shuffle`.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/ir.h"

namespace zellige::ir {

// The operands of Shuffle by name.
struct ShuffleOperands {
  ShuffleOperands(const Program& program, const Op& op);

  struct Place {
    int tile;
    int position;
  };
  // None if the index is outside all the tiles.
  std::optional<Place> place_of(int64_t index) const;

  int axis;
  Value indices;
  std::span<const Value> tiles;
  std::vector<int> starts;  // of each tile among them all, and then their end
};

// The result type of Shuffle. Throws CompileError if the operands do not suit it.
Type shuffle_type(const Program& program, std::span<const Value> operands, int axis);

using Definitions = std::function<const Op*(Value)>;

// The elements of a scalar or a vector of integers, if they follow from constants and iotas alone.
std::optional<std::vector<int64_t>> known_elements(const Program& program, const Definitions& definition, Value value);

// A shuffle's index for each position along its axis, if all its lines have the same ones and they are known.
std::optional<std::vector<int64_t>> known_indices(const Program& program, const Definitions& definition, const Op& op);

}  // namespace zellige::ir
