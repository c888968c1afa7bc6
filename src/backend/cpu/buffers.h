// Gives each tile that reaches memory a place in the arena. Tiles of one layout share a buffer unless one is written
// while the other is still needed. The two sides of a copy get the first chance to, which makes the copy free; then a
// step's result and its operands, which keeps the work in place and in the cache.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/fusion.h"
#include "backend/cpu/target.h"

namespace zellige::cpu {

struct Buffers {
  std::vector<int64_t> offsets;  // by value, of tiles and of a block's scratch
  int64_t staging = 0;           // the offset of room for any tile that is stored
  int64_t arena_bytes = 0;
};

Buffers assign_buffers(const ir::Program& program, const Fusion& fusion, const Target& target);

}  // namespace zellige::cpu
