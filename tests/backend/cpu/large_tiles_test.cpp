// What only large tiles and large arrays reach: packing, stopping at an array's end, shared passes and streaming.
#include <gmock/gmock.h>

#include <array>
#include <numeric>

#include "backend/cpu/harness.h"
#include "zellige/language.h"

namespace zellige::testing::large_tiles_test {
namespace {

using namespace lang;
using enum DType;
using ::testing::HasSubstr;
using ::testing::Not;

Ref any_matrix(DType dtype = F32) { return input(dtype, {kAnySize, kAnySize}); }
Ref any_result() { return output(F32, {kAnySize, kAnySize}); }

Array matrix(DType dtype, int64_t rows, int64_t cols, bool by_columns) {
  if (!by_columns) return small_integers(dtype, {rows, cols});
  const Array stored = small_integers(dtype, {cols, rows});
  return {stored.swap_axes(0, 1), stored.owner()};
}

Kernel matmul_kernel(DType dtype, int height, int width, int depth) {
  return trace_kernel("product", [&] {
    const Ref a = any_matrix(dtype), b = any_matrix(dtype), out = any_result();
    const Expr across = ceil_div(out.size(1), width);
    grid(ceil_div(out.size(0), height) * across, [&](const Expr& index) {
      const Index down = rows(floor_div(index, across) * height, height), along = cols(index % across * width, width);
      Var total(full(height, width, 0.0F));
      loop(0, ceil_div(a.size(1), depth), [&](const Expr& step) {
        total = dot(a.load({down, cols(step * depth, depth)}), b.load({rows(step * depth, depth), along}), total);
      });
      out.store({down, along}, total);
    });
  });
}

// The interpreter would take too long over the padding.
void expect_product(const Kernel& kernel, const ArrayView& a, const ArrayView& b, const ArrayView& out) {
  const auto at = [](const ArrayView& x, int64_t i, int64_t j) {
    return number_at(x, i * x.strides[0] + j * x.strides[1]);
  };
  std::vector<double> left(a.size()), right(b.size()), expected(out.size());
  const int64_t m = a.shape[0], k = a.shape[1], n = b.shape[1];
  for (int64_t i = 0; i < m * k; ++i) left[i] = at(a, i / k, i % k);
  for (int64_t i = 0; i < k * n; ++i) right[i] = at(b, i % k, i / k);
  for (int64_t i = 0; i < m * n; ++i)
    expected[i] = std::inner_product(&left[i / n * k], &left[i / n * k] + k, &right[i % n * k], 0.0);
  for (const std::string& target : runtime::cpu_targets_to_test()) {
    std::memset(out.data, 0xFF, out.size() * sizeof(float));
    kernel.run_on(target, std::vector<Argument>{a, b, out});
    for (int64_t i = 0; i < m * n; ++i)
      ASSERT_EQ(at(out, i / n, i % n), expected[i]) << target << ": " << m << " x " << k << " x " << n << ", at " << i;
  }
}

TEST(CpuLargeDot, StopsAtEveryEdgeInEveryOrientation) {
  for (int turned = 0; turned < 8; ++turned) {
    const DType dtype = turned % 3 == 2 ? BF16 : F32;
    const Kernel kernel = turned % 2 == 0 ? matmul_kernel(dtype, 134, 136, 72) : matmul_kernel(dtype, 67, 75, 68);
    for (const auto& [m, k, n] : {std::array{2, 3, 5}, {141, 9, 48}, {12, 80, 152}, {25, 145, 17}, {134, 4, 136}}) {
      expect_product(kernel, matrix(dtype, m, k, turned & 4), matrix(dtype, k, n, turned & 2),
                     matrix(F32, m, n, turned & 1));
    }
  }
}

TEST(CpuLargeDot, AVectorTakesTheMatrixAsItLies) {
  for (const bool by_columns : {false, true}) {
    const Kernel column = matmul_kernel(F32, 9, 1, 70), row = matmul_kernel(F16, 1, 9, 70);
    expect_product(column, matrix(F32, 20, 99, by_columns), matrix(F32, 99, 1, false), matrix(F32, 20, 1, false));
    expect_product(row, matrix(F16, 1, 99, false), matrix(F16, 99, 20, by_columns), matrix(F32, 1, 20, false));
    const std::vector<Argument> arguments = {matrix(F32, 20, 99, by_columns), matrix(F32, 99, 1, false),
                                             matrix(F32, 20, 1, false)};
    EXPECT_THAT(column.explain(arguments, "baseline"), Not(HasSubstr("transposed in registers")));
  }
}

TEST(CpuLargeDot, AFewRowsStreamThroughLongOnesAndStopExactly) {
  for (const auto& [few, dtype] : {std::pair(1, BF16), {3, F32}, {8, F16}}) {
    const Kernel along = matmul_kernel(dtype, few, 32, 512), across = matmul_kernel(dtype, few, 528, 12);
    for (const auto& [length, count] : {std::pair(3, 2), {512, 32}, {515, 33}, {567, 7}, {1024, 70}}) {
      const int m = length == 515 ? std::max(few - 1, 1) : few;
      expect_product(along, matrix(dtype, m, length, false), matrix(dtype, length, count, true),
                     matrix(F32, m, count, false));
      expect_product(across, matrix(dtype, m, count, few == 3), matrix(dtype, count, length, false),
                     matrix(F32, m, length, false));
    }
    for (const bool by_columns : {false, true}) {
      const std::vector<Argument> arguments = {matrix(dtype, 2, 9, false), matrix(dtype, 9, 9, by_columns),
                                               matrix(F32, 2, 9, false)};
      EXPECT_THAT((by_columns ? along : across).explain(arguments, "baseline"), HasSubstr("a few long rows"));
    }
  }
}

TEST(CpuLargeDot, AFewRowsReadBytesAsTheyLie) {
  for (const DType dtype : {I8, F8E4M3}) {
    const Kernel kernel = trace_kernel("quantised", [&] {
      const Ref x = any_matrix(), weights = any_matrix(dtype), out = any_result();
      grid(1, [&](const Expr&) {
        const Expr right = cast(weights.load({rows(0, 1024), cols(0, 16)}), F32);
        out.store({rows(0, 1), cols(0, 16)}, dot(x.load({rows(0, 1), cols(0, 1024)}), right));
      });
    });
    const Array x = matrix(F32, 1, 733, false), weights = matrix(dtype, 733, 13, true), out = matrix(F32, 1, 13, false);
    expect_product(kernel, x, weights, out);
    EXPECT_THAT(kernel.explain(std::vector<Argument>{x, weights, out}, "baseline"), HasSubstr("a few long rows"));
  }
}

// The rows that one store drops are still needed by a sum, by a later store, or on the loop's next trip.
TEST(CpuLargeDot, ComputesWhatAnyReaderNeeds) {
  for (int reader = 0; reader < 3; ++reader) {
    const Kernel kernel = trace_kernel("readers", [&] {
      const Ref x = any_matrix(), out = any_result();
      grid(1, [&](const Expr&) {
        const Expr a = whole(x.load({rows(0, 70), cols(0, 8)})), b = whole(x.load({rows(0, 8), cols(0, 8)}));
        Var tile(dot(a, b));
        loop(0, 2, [&](const Expr& step) {
          out.store({rows(65 - 60 * step, 70), cols(0, 8)}, tile);
          if (reader == 0) out.store({rows(step, 1), cols(0, 8)}, sum(tile, 0));
          if (reader == 1) out.store({rows(-9, 70), cols(8, 8)}, tile + 1);
          tile = dot(tile, b);
        });
      });
    });
    const Array out = small_integers(F32, {70, 16});
    expect_as_interpreted(kernel, {small_integers(F32, {70, 8}), out}, out);
  }
}

TEST(CpuLargeTiles, ReductionsShareAPassAndRecomputeTheirOperand) {
  for (const std::array<int, 2> shape : {std::array{1, 4099}, {66, 66}, {5, 1000}}) {
    const int height = shape[0], width = shape[1];
    for (const int axis : {0, 1}) {
      const Kernel kernel = trace_kernel("passes", [&] {
        const Ref x = input(F32, {kAnySize, width}), out = output(F32, {kAnySize, width});
        grid(2, [&](const Expr& index) {
          const std::vector<Index> place = {rows(index * height, height), cols(0, width)};
          const Expr tile = whole(x.load(place)), shifted = tile - max(tile, axis);
          const Expr total = sum(shifted, axis), squares = sum(shifted * shifted, axis), least = min(shifted, 1 - axis);
          out.store(place, shifted * total + squares - least);
        });
      });
      const Array out = guarded(F32, {height + 1, width});
      expect_as_interpreted(kernel, {small_integers(F32, {height + 1, width}), out}, out);
    }
  }
}

// The sums may take the buffer of the column, which a tile at the edge is copied to, and which every strip reads.
TEST(CpuLargeTiles, ASharedPassKeepsAVectorThatItReadsTransposed) {
  for (const int axis : {0, 1}) {
    const Kernel kernel = trace_kernel("square", [&] {
      const Ref x = any_matrix(), out = any_result();
      grid(1, [&](const Expr&) {
        const Expr tile = whole(x.load({rows(0, 72), cols(0, 72)})), column = whole(x.load({rows(0, 72), 0}));
        const Expr scaled = tile * (axis == 0 ? column : transpose(column)), sums = sum(scaled * scaled, axis);
        out.store({rows(0, 72), cols(0, 72)}, scaled + sums);
      });
    });
    for (const bool by_columns : {false, true}) {
      const Array out = guarded(F32, {70, 70});
      expect_as_interpreted(kernel, {matrix(F32, 70, 70, by_columns), out}, out);
    }
  }
}

TEST(CpuLargeTiles, AHugeResultIsStreamedWhereItIsAligned) {
  constexpr int kWidth = 512, kHeight = 1 << 14, kWritten = 9;
  const Kernel kernel = trace_kernel("numbers", [] {
    const Ref out = any_result();
    grid(kWritten, [&](const Expr& row) { out.store({row, cols(0, kWidth)}, col_indices(kWidth) + row); });
  });
  for (const std::string& target : runtime::cpu_targets_to_test()) {
    const Array out = guarded(F32, {kHeight, kWidth + 1}, Guard::Before);
    const std::vector<Argument> arguments = {out};
    kernel.run_on(target, arguments);
    for (int i = 0; i < kWritten * kWidth; ++i) ASSERT_EQ(number_at(out, i + i / kWidth), i / kWidth + i % kWidth);
    EXPECT_THAT(kernel.source(arguments, target), HasSubstr("nontemporal"));
  }
}

TEST(CpuExplain, ATransposedAccumulatorLeavesAsVectors) {
  const Kernel kernel = matmul_kernel(F32, 96, 96, 96);
  const std::vector<Argument> arguments = {matrix(F32, 9, 9, false), matrix(F32, 9, 9, false), matrix(F32, 9, 9, true)};
  const std::string text = kernel.explain(arguments, "baseline");
  EXPECT_THAT(text, HasSubstr("store of float32[96x96] to argument 2: vectors, in place; transposed in registers"));
  EXPECT_THAT(text, HasSubstr("dot giving 96 x 96 at depth 96: vectors"));
  EXPECT_THAT(text, HasSubstr("packed into panels; it stops where its live part ends"));
  EXPECT_THAT(kernel.source(arguments, "baseline"), Not(::testing::ContainsRegex("store float |memcpy.*i64 4, ")));
}

TEST(CpuExplain, SaysWhyATileIsCopied) {
  const Kernel kernel = trace_kernel("copies", [] {
    const Ref x = any_matrix(), out = any_result();
    grid(1, [&](const Expr&) {
      const std::vector<Index> whole_vectors = {rows(0, 4), cols(0, 16)}, ragged = {rows(4, 4), cols(0, 15)};
      const Expr old = out.load(whole_vectors);
      out.store(ragged, x.load(ragged));
      out.atomic_add(whole_vectors, old);
    });
  });
  const Array x = guarded(F32, {8, 32});
  const std::string text = kernel.explain(
      std::vector<Argument>{ArrayView(x.data, F32, {8, 16}, {32, 2}), guarded(F32, {8, 16})}, "baseline");
  for (const char* words :
       {"bytes of arena", "from argument 1: copied by rows, because the array changes",
        "from argument 0: element by element, because no long side",
        "to argument 1: copied by rows, because they are not a multiple of 4", "vectors, under a lock"}) {
    EXPECT_THAT(text, HasSubstr(words));
  }
}

}  // namespace
}  // namespace zellige::testing::large_tiles_test
