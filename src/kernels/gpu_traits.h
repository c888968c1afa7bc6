// What the library's GPU schedules share. The facts of each GPU are in its Target.
#pragma once

#include <algorithm>

#include "zellige/dtype.h"
#include "zellige/precision.h"
#include "zellige/support.h"
#include "zellige/target.h"

namespace zellige::gpu {

inline constexpr int kWarpgroupThreads = 128, kWarpgroupRows = 64;

enum class Products : uint8_t { Plain, Mma, Wgmma };

// What multiplies two operands of this dtype.
inline Products products_on(const Target& target, DType dtype) {
  if (!target.has_mma()) return Products::Plain;
  if (dtype == DType::F32) return AllowTf32::is_allowed() ? Products::Mma : Products::Plain;
  return target.has_wgmma() ? Products::Wgmma : Products::Mma;
}

// The shared memory that a schedule for mma.sync may give to its tiles: all but 1 KiB, up to an A100's.
inline int tile_bytes_on(const Target& target) { return std::min(target.shared_bytes, 163 * 1024) - 1024; }

// The same for the plain layout, which leaves some for its reductions.
inline int plain_tile_bytes_on(const Target& target) { return std::min(target.shared_bytes, 96 * 1024) - 4096; }

// Into how many parts, up to `most`, to cut each of `indices` so that they keep `slots` blocks busy. Each part costs
// memory traffic, so this is the fewest whose waves are nearly full, or else the fullest.
inline int parts_to_fill(int64_t slots, int64_t indices, int64_t most) {
  constexpr double kNearlyFull = 0.85;
  if (indices == 0 || indices >= slots) return 1;
  const auto fullness = [&](int parts) {
    return static_cast<double>(indices * parts) / static_cast<double>(round_up(indices * parts, slots));
  };
  int best = 1;
  for (int parts = 2; parts <= most && fullness(best) < kNearlyFull; ++parts)
    if (fullness(parts) > fullness(best)) best = parts;
  return best;
}

// The elements that a row of a 16-bit operand takes in shared memory.
inline int64_t padded(int64_t width) { return round_up(width, 32); }

}  // namespace zellige::gpu
