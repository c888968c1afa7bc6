#pragma once

#include <string>

namespace emulator {

struct HostModule {
  void* library = nullptr;  // null if it failed, and then `error` says why
  std::string source_path;  // a copy of the CUDA source, whose lines the reports count
  std::string error;
};

// Builds generated CUDA against the host twins of its instructions, through a cache on disk, and loads it.
HostModule compile_for_host(const std::string& source, bool hopper);

}  // namespace emulator
