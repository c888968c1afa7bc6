#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backend/cpu/products.h"

namespace zellige::cpu {

// All that code generation knows about a family of CPUs.
struct Target {
  std::string_view name;
  std::string_view architecture;  // as a triple starts; empty for the host's
  std::string_view cpu;           // LLVM's name for the instruction set; empty for its default
  std::string_view extensions;    // of that set, as LLVM lists them
  std::string_view tuned_for;     // LLVM's name for the CPU whose timings it should assume
  int lanes = 4;                  // 32-bit elements in a vector register: 4, 8 or 16
  int registers = 16;             // vector registers
  // Without an instruction for one of these, LLVM would call a library or work lane by lane.
  bool has_floor = false;
  bool has_float16 = false;
  bool has_gather = false;
  bool has_scalef = false;    // AVX-512's vreduceps and vscalefps
  bool has_bfloat16 = false;  // AVX-512's vcvtne2ps2bf16
  ProductTable products;
  std::string_view extends;  // the target that it is but for `products`, if there is one
};

// Whether the intrinsics of AVX2, or of AVX-512, take its whole vectors.
inline bool has_x86_vectors(const Target& target) { return target.lanes == 16 ? target.has_scalef : target.has_gather; }

// For tests on a CPU with only AVX2: the lanes and blocks of "avx512", each vector in two registers. It is slow.
inline constexpr std::string_view kAvx512StandIn = "_avx512_on_avx2";
// The same with models of the product instructions of "avx512_bf16", which give their bits.
inline constexpr std::string_view kBf16StandIn = "_avx512_bf16_on_avx2";

// Throws std::invalid_argument if there is none.
const Target& find_target(std::string_view name);

// The targets that this machine can run, best first.
std::vector<std::string> host_targets();

}  // namespace zellige::cpu
