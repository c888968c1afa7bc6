// Loads and stores of several neighbours at once, and fragments that leave transposed.
#include "backend/cuda/harness.h"

namespace zellige::testing {
namespace {

using namespace lang;
using enum DType;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

// The emulator faults on a misaligned access, and the arrays end at a guard page.
TEST(Runs, AnyOriginAndExtentGiveTheSameAsSingleElements) {
  for (const DType dtype : {F32, BF16, I8, I64}) {
    const Kernel kernel = trace_kernel("shift", [&] {
      const Ref x = matrix_in(dtype), bias = input(dtype, {kAnySize}), out = matrix_out(dtype);
      const Expr start = parameter(I32), width = parameter(I32);
      grid(3, [&](const Expr& i) {
        const Index some = rows(i * 4, 4), part = cols(start, 512, width);
        const Expr tile = cast(x.load({some, part}), F32);
        out.store({some, part}, cast(tile - max(tile, 1) + cast(bias.load({part}), F32), dtype));
      });
    });
    const Array x = numbers(dtype, {11, 528}), bias = numbers(dtype, {528}), out = numbers(dtype, {11, 528});
    for (const auto [start, width] :
         {std::array<int64_t, 2>{0, 512}, {16, 512}, {3, 512}, {8, 77}, {-16, 512}, {-3, 67}, {400, 512}, {0, 0}}) {
      EXPECT_THAT(expect_exact(kernel, {x, bias, out, start, width}, {out}), Not(HasSubstr("because")));
    }
    const Array odd = numbers(dtype, {11, 515});
    expect_exact(kernel, {odd, bias, narrowed(out, 509), int64_t{0}, int64_t{512}}, {out});
  }
}

Kernel transposed_product(DType dtype, int m, int n, bool add, bool by_view) {
  return trace_kernel("turned", [=] {
    const Ref a = matrix_in(BF16), b = matrix_in(BF16), c = matrix_out(dtype);
    const Expr valid = parameter(I32);
    grid(2, [&](const Expr& i) {
      const Expr product = dot(a.load({rows(i * m, m, valid), cols(0, 16)}), b.load({rows(0, 16), cols(0, n)}));
      const Expr tile = cast((by_view ? product : transpose(product)) * 2, dtype);
      const std::vector<Index> place = {by_view ? cols(0, n) : rows(0, n), by_view ? rows(i * m, m) : cols(i * m, m)};
      add ? c.atomic_add(place, tile) : c.store(place, tile);
    });
  });
}

TEST(Stores, TransposedFragmentLeavesByTma) {
  const Array a = numbers(BF16, {200, 16}), b = numbers(BF16, {16, 400});
  for (const auto& [dtype, m, n, by_view] :
       {std::tuple(BF16, 128, 144, false), {F16, 64, 400, true}, {F32, 128, 72, false}, {F32, 40, 24, true}}) {
    const Kernel kernel = transposed_product(dtype, m, n, dtype == F32 && by_view, by_view);
    for (const int64_t valid : {128, 37}) {
      const Array c = numbers(dtype, {n - 3, 208});
      EXPECT_THAT(expect_exact(kernel, {a, b, c, valid}, {c}),
                  AllOf(ContainsRegex("(store|atomic_add)[^\n]*TMA"), Not(HasSubstr("because"))));
    }
  }
}

}  // namespace
}  // namespace zellige::testing
