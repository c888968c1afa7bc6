// What the library's schedules need to know of a GPU.
#pragma once

#include <string>

#include "zellige/dtype.h"
#include "zellige/precision.h"

namespace zellige::gpu {

enum class Products : uint8_t { Plain, Mma, Wgmma };

// What multiplies two operands of this dtype.
inline Products products_on(const std::string& target, DType dtype) {
  if (target.starts_with("sm_7")) return Products::Plain;
  if (dtype == DType::F32) return AllowTf32::is_allowed() ? Products::Mma : Products::Plain;
  return target == "sm_90a" ? Products::Wgmma : Products::Mma;
}

// The shared memory that a schedule for mma.sync may give to its tiles: all but 1 KiB of 99, or of the 163 that the
// GPUs for data centres have at least.
inline int tile_bytes_on(const std::string& target) {
  const bool large = target == "sm_80" || target.starts_with("sm_9") || target.starts_with("sm_10");
  return (large ? 162 : 98) * 1024;
}

}  // namespace zellige::gpu
