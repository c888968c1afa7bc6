#include "backend/cpu/host.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace zellige::cpu {

#if defined(__x86_64__)

// The builtin also asks whether the system saves the registers. Not every compiler knows it for the other features.
Host this_host() {
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const auto has_in_ecx = [&](unsigned leaf, unsigned bits) {
    return __get_cpuid(leaf, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bits) == bits;
  };
  Host host{.designer = __builtin_cpu_is("amd") ? Host::Designer::Amd : Host::Designer::Other};
  host.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
              __builtin_cpu_supports("bmi2") && has_in_ecx(1, bit_F16C | bit_MOVBE) &&
              has_in_ecx(0x80000001, bit_LZCNT);
  host.avx512 = host.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
  host.vnni = host.avx512 && __builtin_cpu_supports("avx512vnni");
  host.bfloat16 = host.vnni && __builtin_cpu_supports("avx512bf16");
  return host;
}

#elif defined(__aarch64__) && defined(__linux__)

Host this_host() {
  // Linux's bits, which older headers lack.
  constexpr uint64_t kShowsIds = 1 << 11, kDotProduct = 1 << 20, kBfloat16 = 1 << 14;
  const uint64_t first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  uint64_t id = 0;
  if ((first & kShowsIds) != 0) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return {.designer = (id >> 24 & 0xff) == 'A' ? Host::Designer::Arm : Host::Designer::Other,
          .neon = true,
          .bfloat16 = (first & kDotProduct) != 0 && (second & kBfloat16) != 0};
}

#elif defined(__aarch64__)

Host this_host() { return {.neon = true}; }

#else

Host this_host() { return {}; }

#endif

// A flag says that an instruction exists, and not that it is fast: vdpbf16ps has twice float32's rate on Zen 4 and 5,
// and half of it on Sapphire Rapids. So bfloat16 comes first only on cores that are known to gain.
std::vector<std::string> targets_for(const Host& host) {
  std::vector<std::string> names;
  if (host.vnni) names.emplace_back("avx512_vnni");
  if (host.avx512) names.emplace_back("avx512");
  if (host.avx2) names.emplace_back("avx2");
  if (host.neon) names.emplace_back("neon");
  if (host.bfloat16) {
    const bool is_fast = host.designer == (host.neon ? Host::Designer::Arm : Host::Designer::Amd);
    names.insert(names.begin() + (is_fast ? 0 : 1), host.neon ? "neon_bf16" : "avx512_bf16");
  }
  names.emplace_back("baseline");
  return names;
}

}  // namespace zellige::cpu
