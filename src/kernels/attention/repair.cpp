#include "attention/repair.h"

#include <algorithm>

#include "zellige/memory.h"
#include "zellige/target.h"

namespace zellige::attend {

using namespace lang;

// Products of zeros and ones count the visible values that are +inf or NaN, and then those that are -inf or NaN.
Expr add_visible(const Expr& weights, const Expr& values, const Expr& sums) {
  Var total(sums);
  loop(0, 2, [&](const Expr& turn) {
    const Expr sign = cast(1 - 2 * turn, DType::F32);
    const Expr counts = dot(cast(!(weights < 0.0), weights.dtype()),
                            cast(!(cast(values, DType::F32) * sign < INFINITY), values.dtype()));
    total = where(counts > 0.0, total + sign * INFINITY, total);
  });
  return dot(cast(maximum(weights, 0.0), weights.dtype()), finite_part(values), total);
}

bool may_need_repair(const ArrayView& marks) { return is_precompiling() || !is_all_zeros_on_host(marks); }

// A few workers first look through all their items' marks at once, so that a GPU with nothing to do is soon done.
void for_each_marked(const Ref& marks, int width, const Expr& height, lang::Schedule schedule,
                     const std::function<void(const Expr&)>& redo) {
  constexpr int kWorkers = 128, kMarksAtOnce = 2048;
  const Expr items = ceil_div(marks.size(0), height), each = ceil_div(items, kWorkers);
  const int across = std::min(width, kMarksAtOnce), down = std::min(kMarksAtOnce / across, 64);
  const auto has_mark = [&](const Expr& first_item, const Expr& count) {
    Var found(full(down, across, constant(0, DType::I32)));
    loop(0, ceil_div(count * height, down), [&](const Expr& step) {
      const Index lines = rows(first_item * height + step * down, down, count * height - step * down);
      loop(0, (width - 1) / across + 1, [&](const Expr& part) {
        found = found | cast(whole(marks.load({lines, cols(part * across, across)})), DType::I32);
      });
    });
    return has_any(found);
  };
  const auto work = [&](const Expr& worker) {
    const Expr first = worker * each;
    loop(first, where(has_mark(first, each), minimum(first + each, items), 0),
         [&](const Expr& item) { when(has_mark(item, 1), [&] { redo(cast(item, DType::I32)); }); });
  };
  schedule.rare = true;
  grid(ceil_div(items, maximum(each, 1)), work, schedule);
}

}  // namespace zellige::attend
