// A hidden pair has a weight of 0, but 0 * NaN is NaN, and a product of tiles cannot leave single pairs out. So each
// pass runs at full speed and marks what came out non-finite. A second kernel, traced from the same source with more
// care, then does the marked work again. With clean data it finds no mark, and a CPU does not even compile it.
#pragma once

#include <cmath>
#include <functional>

#include "zellige/language.h"
#include "zellige/signature.h"

namespace zellige::attend {

// The parameter `marks`, which the careful kernel only reads.
inline lang::Ref declare_marks(bool is_careful, const std::vector<int64_t>& shape) {
  return is_careful ? lang::input("marks", DType::Bool, shape) : lang::output("marks", DType::Bool, shape);
}

// A column: whether each row of `tile` holds an infinity or a NaN, or so nearly that its sum does.
inline lang::Expr is_spoilt(const lang::Expr& tile) { return !isfinite(sum(tile, 1)); }

inline lang::Expr finite_part(const lang::Expr& tile) {
  return where(isfinite(tile), tile, lang::constant(0, tile.dtype()));
}

// A column that is NaN where a row of `tile` is not all finite, and otherwise 0.
inline lang::Expr poison_of(const lang::Expr& tile) { return sum(cast(tile, DType::F32) * 0.0, 1); }

// Weights in which those of hidden pairs are negative, since a visible one can be 0 too.
inline lang::Expr with_hidden_marked(const lang::Expr& weights, const lang::Expr& scores) {
  return where(scores == -INFINITY, -1.0, weights);
}

// dot(weights, values, sums) for such weights, as if the hidden pairs were not there.
lang::Expr add_visible(const lang::Expr& weights, const lang::Expr& values, const lang::Expr& sums);

// False if the careful kernel is known to have nothing to do. The runtime would see that too, but only after the
// kernel's lookup and the checks of its arguments.
bool may_need_repair(const ArrayView& marks);

// Whether a tile of marks has any, as a scalar.
inline lang::Expr has_any(const lang::Expr& marks) { return to_scalar(max(max(cast(marks, DType::I32), 1), 0)) != 0; }

// The one grid of a careful kernel. `marks` is its first parameter, a matrix of bool with `height` rows for each item.
// `redo` gets the items that have a mark.
void for_each_marked(const lang::Ref& marks, int width, const lang::Expr& height, lang::Schedule schedule,
                     const std::function<void(const lang::Expr& item)>& redo);

}  // namespace zellige::attend
