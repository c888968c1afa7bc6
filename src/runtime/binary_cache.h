#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace zellige::runtime {

// The binary for `key` from the disk cache, or else from `compile`, whose result is then stored. The key must hold all
// that the binary depends on (the IR or source, the target, the version of LLVM or NVRTC); zellige's own build is added
// here. Any fault of the cache costs only a compile. Counts the compile or the hit.
std::string cached_binary(std::string_view key, const std::function<std::string()>& compile);

// Where the disk cache is, or empty if there is none.
std::string cache_directory();

}  // namespace zellige::runtime
