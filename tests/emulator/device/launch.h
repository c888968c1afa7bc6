#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "machine.h"

namespace emulator {

struct Launch {
  const Entry* entry = nullptr;
  int device = 0;
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  uint64_t seed = 0;
  void** arguments = nullptr;
};

// Runs the blocks one after another, in a random order. Returns the first fault, or nothing.
std::string run(const Launch& launch);

// What the emulator keeps in a TensorMap's 128 bytes. Dimensions run innermost first.
struct TensorLayout {
  static constexpr uint32_t kMagic = 0x7E450123;
  static constexpr int kInt32 = 3, kFloat32 = 7;

  uint32_t magic = kMagic;
  int type = 0;  // a CUtensorMapDataType
  int element_bytes = 0;
  int rank = 0;
  const uint8_t* data = nullptr;
  uint64_t strides[5] = {};  // in bytes
  uint32_t sizes[5] = {};
  uint32_t box[5] = {};
  unsigned swizzle = 16;
};
static_assert(sizeof(TensorLayout) <= 128);

}  // namespace emulator
