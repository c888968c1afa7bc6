// A matmul of any tiles, for the tests of both kinds of tensor core.
#pragma once

#include "backend/cuda/harness.h"

namespace zellige::testing {

struct Product {
  int m = 64, n = 64, k = 64;
  lang::Schedule schedule;
  DType a = DType::BF16, b = DType::BF16, c = DType::F32;
};

// c = a * b in tiles, which run along the rows of c.
inline Kernel matmul(const Product& p) {
  using namespace lang;
  return trace_kernel("matmul", [&] {
    const Ref a = matrix_in(p.a), b = matrix_in(p.b), c = matrix_out(p.c);
    const Expr across = ceil_div(c.size(1), p.n);
    const auto body = [&](const Expr& index) {
      const Index i = rows(floor_div(index, across) * p.m, p.m), j = cols(index % across * p.n, p.n);
      Var sum(full(p.m, p.n, 0.0));
      loop(0, ceil_div(a.size(1), p.k), [&](const Expr& step) {
        const Expr left = a.load({i, cols(step * p.k, p.k)});
        sum = dot(left, b.load({rows(step * p.k, p.k), j}), sum);
      });
      c.store({i, j}, cast(sum, p.c));
    };
    grid(ceil_div(c.size(0), p.m) * across, body, p.schedule);
  });
}

inline std::string expect_product(const Product& p, int m, int n, int k, const std::string& target = "sm_90a") {
  const Array a = numbers(p.a, {m, k}), b = numbers(p.b, {k, n}), c = numbers(p.c, {m, n});
  return expect_exact(matmul(p), {a, b, c}, {c}, target);
}

}  // namespace zellige::testing
