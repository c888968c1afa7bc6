// Which targets a CPU can run, and which of them is fastest there. It needs nothing else of zellige.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace zellige::cpu {

struct Host {
  enum class Designer : uint8_t { Amd, Arm, Other };
  Designer designer = Designer::Other;
  bool avx2 = false;    // all of x86-64-v3
  bool avx512 = false;  // all of x86-64-v4
  bool vnni = false;
  bool neon = false;
  bool bfloat16 = false;  // AVX-512 BF16, or AArch64's bfmmla and sdot
};

Host this_host();

// The best first.
std::vector<std::string> targets_for(const Host& host);

}  // namespace zellige::cpu
