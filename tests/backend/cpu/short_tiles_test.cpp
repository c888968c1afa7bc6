// Tiles that are short only at run time: their loops stop early, and their arrays end at an unreadable page.
#include <gmock/gmock.h>

#include "backend/cpu/harness.h"
#include "support/system.h"
#include "zellige/language.h"

namespace zellige::testing::short_tiles_test {
namespace {

using namespace lang;
using enum DType;

// Two products with a step of a softmax's shape between them, cut short in every way that the language has.
class Chain {
 public:
  explicit Chain(int seed) : random_(seed) {
    for (int& side : sides_) side = one_of({9, 16, 20, 40, 64, 64, 70, 136});
    dtype_ = one_of({F32, F32, F32, BF16, I8});
    for (bool& turned : is_turned_) turned = one_in(3);
  }

  Kernel kernel() {
    return trace_kernel("chain", [&] {
      const Ref a = matrix(dtype_), b = matrix(dtype_), c = matrix(dtype_), extra = matrix(F32);
      const Ref out = output(F32, {kAnySize, kAnySize});
      for (int axis = 0; axis < 4; ++axis) counts_.push_back(parameter(one_in(2) ? I32 : I64));
      grid(1, [&](const Expr&) {
        Expr scores = cast(dot(load(a, 0, 1), load(b, 1, 2)), F32);
        if (one_in(2)) scores = scores + load(extra, 0, 2);
        for (int step = 0; step < 2; ++step) scores = reduced(cut(scores, 0, 2));
        const Expr weights = cast(clamp(scores, -3, 3), dtype_);
        const bool adds = one_in(2);
        const Expr sums = adds ? dot(weights, load(c, 2, 3), load(extra, 0, 3) * 2) : dot(weights, load(c, 2, 3));
        write(out, cut(cast(sums, F32), 0, 3));
      });
    });
  }

  // The last of the arrays is the result.
  std::vector<Argument> arguments(std::vector<Array>& arrays) {
    int64_t sizes[4];
    for (int axis = 0; axis < 4; ++axis) sizes[axis] = one_in(3) ? sides_[axis] + 1 : 1 + random_() % sides_[axis];
    for (const auto& [down, across] : {std::pair{0, 1}, {1, 2}, {2, 3}, {0, 2}, {0, 3}}) {
      const bool is_turned = is_turned_[arrays.size()];
      const int64_t rows = sizes[down] + one_in(4), cols = sizes[across] + one_in(4);
      const Array stored =
          small_integers(arrays.size() < 3 ? dtype_ : F32, {is_turned ? cols : rows, is_turned ? rows : cols});
      arrays.emplace_back(is_turned ? stored.swap_axes(0, 1) : ArrayView(stored), stored.owner());
    }
    if (dtype_ == F32 && one_in(3)) set_number(arrays[2], random_() % arrays[2].size(), NAN);
    std::vector<Argument> all(arrays.begin(), arrays.end());
    for (const int64_t size : sizes)
      all.emplace_back(one_of<int64_t>({size, size, size, size / 2, 200, one_of({-1, 0, 1})}));
    return all;
  }

 private:
  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[random_() % values.size()];
  }
  bool one_in(int count) { return random_() % count == 0; }
  static Ref matrix(DType dtype) { return input(dtype, {kAnySize, kAnySize}); }

  std::vector<Index> place(int down, int across) {
    const auto valid = [&](int axis) { return one_in(2) ? std::optional(counts_[axis]) : std::nullopt; };
    return {rows(0, sides_[down], valid(down)), cols(0, sides_[across], valid(across))};
  }

  Expr load(const Ref& array, int down, int across) {
    const Expr tile = array.load(place(down, across));
    return one_in(3) ? tile : whole(tile);
  }

  Expr cut(Expr tile, int down, int across) {
    if (!one_in(4)) tile = whole(tile);
    if (one_in(2)) tile = limit(tile, 0, counts_[down]);
    return one_in(4) ? tile : limit(tile, 1, counts_[across]);
  }

  Expr reduced(const Expr& tile) {
    const int axis = one_in(4) ? 0 : 1;
    const Expr total = one_in(2) ? sum(clamp(tile, -1, 1), axis) : one_in(2) ? max(tile, axis) : min(tile, axis);
    return one_in(4) ? tile : clamp(tile, -9, 9) - clamp(total, -9, 9);
  }

  void write(const Ref& out, const Expr& tile) {
    if (one_in(4)) return out.set({row_indices(tile.rows()), col_indices(tile.cols())}, tile);
    one_in(4) ? out.atomic_add(place(0, 3), tile) : out.store(place(0, 3), tile);
  }

  std::mt19937 random_;
  int sides_[4];
  bool is_turned_[5];
  DType dtype_;
  std::vector<Expr> counts_;
};

TEST(CpuShortTiles, RandomChainsMatchTheInterpreter) {
  const std::string count = environment("ZELLIGE_RANDOM_COUNT");
  for (int seed = 0; seed < (count.empty() ? 8 : std::stoi(count)) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Chain chain(seed);
    const Kernel kernel = chain.kernel();
    for (int run = 0; run < 8 && !HasFailure(); ++run) {
      std::vector<Array> arrays;
      const std::vector<Argument> arguments = chain.arguments(arrays);
      expect_as_interpreted(kernel, arguments, arrays.back());
    }
  }
}

}  // namespace
}  // namespace zellige::testing::short_tiles_test
