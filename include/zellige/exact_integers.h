// For a front end whose own integers have no limit, as Python's have none. A loop that is traced computes them in
// int64, and gives no negative one the meaning "from the end". This finds the places where either could show:
//
//   state = 1
//   for t in range(5000):
//       state = state * 25214903917 % (2**48 - 59)   # state < 2^48 after a step, so the product may pass 2^63
//       y[t] = x[t - 1 if t else -1]                  # unrolled, the first step would read x's last element
//
// What a size, a parameter or a loaded value gets into is an int64 in any case, and is never in doubt.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "zellige/expr.h"

namespace zellige::lang {

// It serves one trace, and is told of that trace's integers as they are made.
class ExactIntegers {
 public:
  // What is assumed of a number that is loaded, and so of the steps of a loop that data ends.
  static constexpr int64_t kMostFromData = 1 << 20;

  // Given what `find_doubt` found in an equal trace, the call that makes that value throws CompileError.
  explicit ExactIntegers(std::optional<int> doubt = {});

  // lang::apply, of scalars that are the front end's own numbers.
  Expr apply(std::string_view name, const std::vector<Expr>& operands);
  // At the start of a loop's body. `is_unrollable` if the front end could run the loop by itself.
  void note_loop(const Expr& counter, const Expr& steps, bool is_unrollable);
  // A result of `apply` that counts from the end if it is negative, as a plain number does.
  void note_from_end(const Expr& x);
  // A position that the kernel takes as it is.
  void note_position(const Expr& x);

  // Once the body is traced. Sizes and parameters are taken to be below 2^31, or else within the given limits.
  std::optional<int> find_doubt(const std::vector<std::pair<Expr, int64_t>>& limits) const;

  struct Notes;

 private:
  std::shared_ptr<Notes> notes_;
};

}  // namespace zellige::lang
