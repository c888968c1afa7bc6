#pragma once

#include <string>
#include <vector>

namespace zellige::runtime::cuda {

// What this machine offers for GPU work. A part that is missing is empty, and `problems` says how to get it.
struct Status {
  std::string driver;                // such as "CUDA 12.8"
  std::vector<std::string> devices;  // such as "NVIDIA H200 (sm_90a, 132 multiprocessors)"
  std::string nvrtc;                 // its version and path
  std::vector<std::string> problems;
};

Status status();

}  // namespace zellige::runtime::cuda
