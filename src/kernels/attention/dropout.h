// Which weights dropout keeps. That depends only on the seed and on (b, h, i, j), and takes integer arithmetic alone,
// so both passes and all targets agree whatever their blocks.
#pragma once

#include <optional>

#include "zellige/attention.h"
#include "zellige/language.h"
#include "zellige/named_arguments.h"

namespace zellige::attend {

class Dropout {
 public:
  // Declares the kernel's next parameters. `seed_array` is the seed's dtype, if it is an array.
  explicit Dropout(std::optional<DType> seed_array);
  static void add_arguments(const AttentionOptions& options, NamedArguments& arguments);

  // `i` and `j` are a column and a row, either way round. `h` is a scalar, or lies as `i` does.
  lang::Expr keeps(const lang::Expr& b, const lang::Expr& h, const lang::Expr& i, const lang::Expr& j) const;
  // What the kept weights are multiplied by.
  const lang::Expr& gain() const { return gain_; }

 private:
  lang::Expr seed() const;

  lang::Expr threshold_, gain_, number_ = 0;
  std::optional<lang::Ref> array_;
};

}  // namespace zellige::attend
