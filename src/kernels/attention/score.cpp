#include "zellige/attention.h"
#include "zellige/support.h"

namespace zellige {

lang::Function Score::traced(const Body& body) {
  using enum DType;
  return lang::Function::trace({F32, I64, I64, I64, I64}, [&](const std::vector<lang::Expr>& at) {
    const lang::Expr score = body(at[0], at[1], at[2], at[3], at[4]);
    if (score.dtype() == Bool)
      fail<CompileError>("a score function must return a number; a boolean belongs in the mask");
    return cast(score, F32);
  });
}

}  // namespace zellige
