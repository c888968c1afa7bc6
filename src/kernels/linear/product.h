#pragma once

#include <optional>

#include "linear/axes.h"
#include "linear/site.h"

namespace zellige::linear {

// out [..., M, N] = a [..., M, K] @ b [..., K, N] + acc. All have one rank, and acc has out's shape. A leading axis of
// size 1 broadcasts in a or b; in out, it takes the sum.
struct Product {
  ArrayView out, a, b;
  std::optional<ArrayView> acc;
};

void run(const Site& site, Product product);

// The gradients of a and b, where asked for, given that of out in its place.
void run_backward(const Site& site, const Product& product, const std::optional<ArrayView>& a_gradient,
                  const std::optional<ArrayView>& b_gradient);

// While tracing: one matrix of an array, from the row (of a left factor) or column (of a right one) at `start` on.
struct Factor {
  lang::Ref array;
  Place place;
  lang::Expr start;
};

// Of `depth` positions each, along the contracted axis.
struct Steps {
  lang::Expr begin, end;
};

void add_product(lang::Var& sum, const Factor& a, const Factor& b, int depth, const std::optional<Steps>& some = {});

}  // namespace zellige::linear
