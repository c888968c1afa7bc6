// Dots that take a product instruction, and the choice of the target that has them.
#include <gmock/gmock.h>

#include <array>

#include "backend/cpu/harness.h"
#include "backend/cpu/host.h"
#include "backend/cpu/target.h"
#include "zellige/language.h"

namespace zellige::testing::narrow_test {
namespace {

using namespace lang;
using enum DType;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// out = a @ b, in one tile of each. A float32 operand is first rounded to bfloat16.
Kernel one_product(DType left, DType right, int height, int depth, int width) {
  return trace_kernel("narrow", [&] {
    const Ref a = input(left, {kAnySize, kAnySize}), b = input(right, {kAnySize, kAnySize});
    const Ref out = output(is_float(left) ? F32 : I32, {kAnySize, kAnySize});
    const auto rounded = [](const Expr& x) { return x.dtype() == F32 ? cast(x, BF16) : x; };
    grid(1, [&](const Expr&) {
      const Expr first = a.load({rows(0, height), cols(0, depth)}), second = b.load({rows(0, depth), cols(0, width)});
      out.store({rows(0, height), cols(0, width)}, dot(rounded(first), rounded(second)));
    });
  });
}

Array matrix_of(DType dtype, int64_t rows, int64_t cols, bool by_columns, const std::function<double()>& draw) {
  const Array stored = guarded(dtype, {by_columns ? cols : rows, by_columns ? rows : cols});
  for (int64_t i = 0; i < stored.size(); ++i) set_number(stored, i, draw());
  return {by_columns ? stored.swap_axes(0, 1) : ArrayView(stored), stored.owner()};
}

std::vector<std::string> narrow_targets() {
  std::vector<std::string> targets = runtime::cpu_targets_to_test();
  std::erase_if(targets, [](const std::string& name) { return cpu::find_target(name).products.empty(); });
  if (std::ranges::count(targets, "avx512_bf16") > 0) targets.emplace_back(cpu::kBf16StandIn);
  return targets;
}

// Bytes take their whole range. The floats' sums are exact in any order, once float32 has been rounded.
void expect_exact(DType left, DType right, std::array<int, 3> tile, int turned) {
  std::mt19937 random(turned);
  const auto any_of = [&](DType dtype) {
    return [&random, dtype] {
      const int byte = static_cast<int>(random() % 256);
      return dtype == U8 ? byte : dtype == F32 ? 64 + byte / 4.0 : byte - 128;
    };
  };
  const auto [height, depth, width] = tile;
  const Kernel kernel = one_product(left, right, height, depth, width);
  for (const auto& [m, k, n] : {tile, {height - 3, depth - 5, width - 1}, {2, 3, 2}}) {
    const Array a = matrix_of(left, m, k, turned & 1, any_of(left));
    const Array b = matrix_of(right, k, n, turned & 2, any_of(right));
    const Array out = matrix_of(is_float(left) ? F32 : I32, m, n, turned & 4, [] { return 7; });
    expect_as_interpreted(kernel, {a, b, out}, out, narrow_targets());
  }
}

TEST(CpuNarrowDot, TakesBfloat16InEveryOrderAndAtOddSizes) {
  for (int turned = 0; turned < 4; ++turned) {
    expect_exact(BF16, F32, {13, 45, 70}, turned);
    expect_exact(F32, BF16, {67, 68, 18}, turned + 4 * (turned % 2));
  }
}

TEST(CpuNarrowDot, TakesBytesOfEitherSign) {
  int turned = 0;
  for (const DType left : {I8, U8}) {
    for (const DType right : {I8, U8}) {
      expect_exact(left, right, {13, 45, 70}, turned);
      expect_exact(left, right, {20, 132, 16}, 3 - turned++);
    }
  }
}

// Each sum has one term, and so is exact.
TEST(CpuNarrowDot, KeepsSubnormalsInfinitiesAndNan) {
  const std::vector<std::array<double, 2>> terms = {{0x1p-130, 0x1p100},  {0x1p120, -0x3p-133}, {0x1p-70, 0x3p-70},
                                                    {0x1p-130, INFINITY}, {0, INFINITY},        {NAN, 1},
                                                    {0x1p100, -0x1p100}};
  for (int turned = 0; turned < 4; ++turned) {
    const DType left = turned % 2 == 0 ? F32 : BF16, right = turned < 2 ? BF16 : F32;
    const Kernel kernel = one_product(left, right, 17, 40, 20);
    for (const auto& [x, y] : terms) {
      const auto zero = [] { return 0; };
      const Array a = matrix_of(left, 17, 40, turned & 2, zero), b = matrix_of(right, 40, 20, turned & 1, zero);
      set_number(a, a.size() - 1, x);
      set_number(b, b.size() - 1, y);
      const Array out = matrix_of(F32, 17, 20, false, zero);
      expect_as_interpreted(kernel, {a, b, out}, out, narrow_targets());
    }
  }
}

// Normal numbers, and the bits of a product's rows from the second on. The first row of `a` starts with `corner`.
std::string bits_beside(double corner, const std::string& target) {
  std::mt19937 random(1);
  const auto normal = [&] { return std::normal_distribution(0.5)(random); };
  const Array a = matrix_of(BF16, 23, 64, false, normal), b = matrix_of(BF16, 64, 48, false, normal);
  const Array out = guarded(F32, {23, 48});
  set_number(a, 0, corner);
  one_product(BF16, BF16, 23, 64, 48).run_on(target, std::vector<Argument>{a, b, out});
  return {static_cast<const char*>(address_of(out, 48)), 22 * 48 * sizeof(float)};
}

// So hidden data changes no bit of what is visible.
TEST(CpuNarrowDot, ASubnormalChangesNoOtherRow) {
  for (const std::string& target : narrow_targets())
    EXPECT_TRUE(bits_beside(1, target) == bits_beside(0x1p-130, target)) << target;
}

TEST(CpuNarrowDot, TheModelGivesTheInstructionsBits) {
  if (std::ranges::count(narrow_targets(), "avx512_bf16") == 0) GTEST_SKIP() << "this CPU lacks the instruction";
  EXPECT_TRUE(bits_beside(1, std::string(cpu::kBf16StandIn)) == bits_beside(1, "avx512_bf16"));
  EXPECT_FALSE(bits_beside(1, "avx512") == bits_beside(1, "avx512_bf16"));
}

#ifdef __x86_64__
TEST(CpuNarrowDot, EachTargetTakesItsFastestInstruction) {
  const auto dot_line = [](DType left, DType right, const char* target) {
    const std::vector<Argument> arguments = {guarded(left, {32, 32}), guarded(right, {32, 32}),
                                             guarded(is_float(left) ? F32 : I32, {32, 32})};
    const std::string text = one_product(left, right, 32, 32, 32).explain(arguments, target);
    return text.substr(text.find("dot giving"));
  };
  EXPECT_THAT(dot_line(BF16, BF16, "avx512_bf16"), HasSubstr("by vdpbf16ps"));
  EXPECT_THAT(dot_line(I8, I8, "avx512_bf16"), HasSubstr("by vpdpbusd"));
  EXPECT_THAT(dot_line(U8, U8, "avx512_vnni"), HasSubstr("by vpdpwssd"));
  EXPECT_THAT(dot_line(I8, U8, "avx2"), HasSubstr("by vpmaddwd"));
  EXPECT_THAT(dot_line(BF16, BF16, "avx512_vnni"), Not(HasSubstr(" by v")));
  EXPECT_THAT(dot_line(BF16, F16, "avx512_bf16"), Not(HasSubstr(" by v")));
}
#endif

TEST(CpuHost, Bfloat16ComesFirstOnlyWhereItIsFast) {
  using enum cpu::Host::Designer;
  EXPECT_THAT(cpu::targets_for({Amd, true, true, true, false, true}),
              ElementsAre("avx512_bf16", "avx512_vnni", "avx512", "avx2", "baseline"));
  EXPECT_THAT(cpu::targets_for({Other, true, true, true, false, true}),
              ElementsAre("avx512_vnni", "avx512_bf16", "avx512", "avx2", "baseline"));
  EXPECT_THAT(cpu::targets_for({.designer = Amd, .avx2 = true}), ElementsAre("avx2", "baseline"));
  EXPECT_THAT(cpu::targets_for({.designer = Arm, .neon = true, .bfloat16 = true}),
              ElementsAre("neon_bf16", "neon", "baseline"));
  EXPECT_THAT(cpu::targets_for({.neon = true, .bfloat16 = true}), ElementsAre("neon", "neon_bf16", "baseline"));
}

}  // namespace
}  // namespace zellige::testing::narrow_test
