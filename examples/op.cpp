// An op built as the library's own are: the sum down each column of f(x), for any scalar function f.
#include <zellige/support.h>
#include <zellige/zellige.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <vector>

namespace {

using namespace zellige;
using namespace zellige::lang;

struct Tiles {
  int rows, cols;
  bool operator==(const Tiles&) const = default;
};

// Row p of `sums` takes every tile of rows whose number is p modulo the rows of `sums`.
void trace_partial_sums(ArrayType type, Tiles tiles, const FunctionCode& code) {
  const Ref x = input(type.dtype, {kAnySize, kAnySize}), sums = output(DType::F32, {kAnySize, kAnySize});
  const Captures f(code);
  const Expr parts = sums.size(0), across = ceil_div(x.size(1), tiles.cols);
  grid(parts * across, [&](const Expr& index) {
    const Expr part = trunc_div(index, across), first_col = trunc_rem(index, across) * tiles.cols;
    Var total(full(1, tiles.cols, 0.0));
    loop(0, ceil_div(ceil_div(x.size(0), tiles.rows) - part, parts), [&](const Expr& step) {
      const Expr tile = x.load({rows((part + step * parts) * tiles.rows, tiles.rows), cols(first_col, tiles.cols)});
      total += whole(sum(f({tile}), 0));
    });
    sums.store({part, cols(first_col, tiles.cols)}, total);
  });
}

void launch(const ArrayView& x, const Function& f, const ArrayView& sums, Tiles tiles, const Stream& stream) {
  std::vector<Argument> arguments{x, sums};
  arguments.insert(arguments.end(), f.captures().begin(), f.captures().end());
  cached_kernel("partial_sums", trace_partial_sums, ArrayType(x), tiles, FunctionCode(f))(arguments, stream);
}

Array column_sums(const ArrayView& x, const Function& f, const Stream& stream = {}) {
  if (x.rank != 2) fail("[column_sums] x must be a matrix, not ", to_string(x));
  const Target target = Target::of(x.device, stream);
  const Tiles tiles = target.is_gpu() ? Tiles{32, 128} : Tiles{8, 256};
  const int64_t parts = std::clamp<int64_t>(x.shape[0] / 256, 1, target.is_gpu() ? target.multiprocessors : 16);

  static const Function identity = Function::trace({DType::F32}, [](const auto& at) { return at[0]; });
  const Array partial = scratch_array(DType::F32, {parts, x.shape[1]}, x.device, stream);
  Array sums = Array::empty(DType::F32, {x.shape[1]}, x.device, stream);
  launch(x, f, partial, tiles, stream);
  launch(partial, identity, sums.insert_axis(0), tiles, stream);
  return sums;
}

}  // namespace

int main() try {
  constexpr int kRows = 1001, kCols = 300;
  std::vector<float> x(size_t{kRows} * kCols);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i % kCols);

  bool is_right = true;
  for (const double shift : {1.0, 2.0}) {  // a captured number is an argument, so the second compiles nothing
    const Function shifted = Function::trace({DType::F32}, [&](const auto& at) { return at[0] + shift; });
    const Array sums = column_sums({x.data(), DType::F32, {kRows, kCols}}, shifted);
    for (int col = 0; col < kCols; ++col) is_right &= float_at(sums, {col}) == kRows * (col + shift);
    std::printf("the last column of x + %g sums to %g\n", shift, float_at(sums, {kCols - 1}));
  }
  return is_right && stats().compiles + stats().disk_hits == 2 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
