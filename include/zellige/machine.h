// What this machine offers, as `zellige doctor` reports it.
#pragma once

#include <string>
#include <vector>

#include "zellige/target.h"

namespace zellige {

// The CPU targets that it can run, best first.
std::vector<std::string> cpu_targets();
// What code for this CPU or GPU is generated for, unless ZELLIGE_CPU_TARGET or ZELLIGE_CUDA_TARGET names another, its
// best target. A schedule should ask Target::of instead.
Target default_target(Device device);

// A part that is missing is empty.
struct CudaStatus {
  std::string driver;                 // such as "CUDA 12.8"
  std::vector<std::string> devices;   // such as "NVIDIA H200 (sm_90a, 132 multiprocessors)"
  std::string nvrtc;                  // the version and path of the one that the first GPU would use
  std::vector<std::string> problems;  // how to get what is missing, or what to install if the parts do not suit
};
CudaStatus cuda_status();
// One more place in which to look for NVRTC.
void add_nvrtc_folder(const std::string& folder);

// Where the disk cache is, or empty if there is none.
std::string cache_directory();

struct PrecompiledEntry {
  std::string folder;
  std::string target;   // empty if it has a problem
  std::string problem;  // why it is not used, as in "is damaged"
};
// Every entry of `only_folder`, or if that is empty, of the folders that are read.
std::vector<PrecompiledEntry> survey_precompiled(const std::string& only_folder);

}  // namespace zellige
