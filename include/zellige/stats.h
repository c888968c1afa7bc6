#pragma once

#include <cstdint>

namespace zellige {

// Counts since the process started.
struct Stats {
  int64_t compiles = 0;    // calls into LLVM or NVRTC
  int64_t cache_hits = 0;  // kernels found compiled, in memory or on disk
  int64_t disk_hits = 0;   // those of them that were read from disk
  int64_t launches = 0;
  int64_t plans = 0;  // tables of visits built from a mask
};

Stats stats();

// Adds one to `plans`.
void count_plan();

}  // namespace zellige
