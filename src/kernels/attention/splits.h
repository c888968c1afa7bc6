// Few queries against many keys: one grid takes the keys in pieces, and a second merges what the pieces give.
#pragma once

#include <cmath>

#include "attention/softmax.h"

namespace zellige::attend {

// Cuts `blocks` blocks of keys into at most `most` pieces, each but the last of at least `shortest`. There is always
// one.
struct Splits {
  Splits(const lang::Expr& blocks, int shortest, const lang::Expr& most)
      : length(maximum(trunc_div(blocks + most - 1, most), shortest)),
        count(maximum(trunc_div(blocks + length - 1, length), 1)) {}

  lang::Expr length, count;
};

// Scratch for the pieces' unfinished softmaxes, by slot and head. The pieces of one query take consecutive slots.
class Pieces {
 public:
  // Outside any grid.
  Pieces(const lang::Expr& slots, const lang::Expr& heads, int width)
      : width_(width),
        sums_(lang::scratch(DType::F32, {slots, heads, width})),
        peaks_(lang::scratch(DType::F32, {heads, slots})),
        totals_(lang::scratch(DType::F32, {heads, slots})) {}

  // Each row of `sums` goes to its own slot and head, if it `is_live`.
  void store(const lang::Expr& slot, const lang::Expr& head, const lang::Expr& is_live, const lang::Expr& sums,
             const OnlineSoftmax& softmax) const {
    sums_.set({slot, head, lang::col_indices(width_)}, softmax.trimmed(sums), is_live);
    peaks_.set({head, slot}, softmax.peak(), is_live);
    totals_.set({head, slot}, softmax.total(), is_live);
  }

  // Adds one query's pieces to a softmax of one row, `together` at a time, and gives the 1 x width sums to finish.
  lang::Expr merge(const lang::Expr& first_slot, const lang::Expr& count, const lang::Expr& head, int together,
                   OnlineSoftmax& softmax) const {
    using namespace lang;
    Var merged(full(1, width_, 0.0));
    loop(0, ceil_div(count, together), [&](const Expr& step) {
      const Expr slot = first_slot + step * together, left = count - step * together;
      const auto load = [&](const Ref& array) { return whole(array.load({head, cols(slot, together, left)})); };
      const Expr peaks = where(col_indices(together) < left, load(peaks_), -INFINITY);
      const OnlineSoftmax::Step update = softmax.add(peaks, load(totals_));
      const Expr sums = whole(sums_.load({rows(slot, together, left), head, cols(0, width_)}));
      merged = fma(merged, update.decay, sum(transpose(update.weights) * sums, 0));
    });
    return merged;
  }

 private:
  int width_;
  lang::Ref sums_, peaks_, totals_;
};

}  // namespace zellige::attend
