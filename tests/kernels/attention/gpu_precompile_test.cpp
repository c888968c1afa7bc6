// One process rehearses on host arrays, and another then runs on a GPU with neither NVRTC nor leave to compile.
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "emulator/gpu.h"
#include "kernels/attention/example.h"
#include "runtime/executable.h"
#include "support/check.h"
#include "zellige/zellige.h"

namespace zellige::test::gpu_precompile_test {
namespace {

// The first mask is planned on the host. The second reads an array, and is planned where that lies.
[[noreturn]] void attend_and_exit(const Gpu& gpu, bool on_gpu) {
  const Example x({.queries = 150, .keys = 150, .batch = 1, .heads = 2, .kv_heads = 1, .dtype = DType::BF16});
  const Array ids = Array::empty(DType::I32, {1, 150});
  for (int i = 0; i < 150; ++i) static_cast<int32_t*>(ids.data)[i] = i / 70;
  const auto put = [&](const Array& host) { return on_gpu ? gpu.put(host) : host; };
  const auto get = [&](const Array& array) { return on_gpu ? gpu.fetched(array) : array; };
  const Array q = put(x.q), k = put(x.k), v = put(x.v), segments = put(ids);
  const auto require = [&](AttentionOptions options, const Reference& reference) {
    options.return_lse = true;
    options.stream = gpu.stream();
    const AttentionResult result = attention(q, k, v, options);
    const testing::AssertionResult match = matches(get(result.out), get(result.lse), x.q, x.k, x.v, reference);
    if (match) return;
    std::cerr << match.message();
    std::_Exit(1);
  };
  require({.mask = kModulo}, {kModulo});
  AttentionOptions packed;
  packed.q_segment_ids = packed.kv_segment_ids = segments;
  require(packed, {[](auto, auto, auto i, auto j) { return i / 70 == j / 70; }});
  std::cerr << stats().compiles << " compiles";
  std::_Exit(0);
}

[[noreturn]] void rehearse() {
  const Gpu gpu;
  const std::string setting =
      concat("0 ", runtime::cuda_target(gpu.device()).architecture, " ", runtime::default_cpu_target().architecture);
  setenv("ZELLIGE_REHEARSAL", setting.c_str(), 1);
  attend_and_exit(gpu, false);
}

[[noreturn]] void serve() {
  const Gpu gpu;
  setenv("ZELLIGE_NVRTC", "/nowhere", 1);
  setenv("ZELLIGE_PRECOMPILED_ONLY", "1", 1);
  attend_and_exit(gpu, true);
}

TEST(GpuPrecompile, ARehearsalOnTheHostServesAGpuWithoutNvrtc) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // new processes, which run this test again and keep the variable
  std::string folder = testing::TempDir() + "zellige-precompiled-XXXXXX";
  if (std::getenv("ZELLIGE_PRECOMPILED_DIR") == nullptr) setenv("ZELLIGE_PRECOMPILED_DIR", mkdtemp(folder.data()), 1);
  EXPECT_EXIT(rehearse(), testing::ExitedWithCode(0), "compiles");
  EXPECT_EXIT(serve(), testing::ExitedWithCode(0), "^0 compiles");
  unsetenv("ZELLIGE_PRECOMPILED_DIR");
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace zellige::test::gpu_precompile_test
