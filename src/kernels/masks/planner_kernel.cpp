// A row is classified from the top down. The mask's bounds over a group of blocks settle most groups at once; in
// the others its bounds over each block settle most blocks; and only the rest are evaluated. A causal or banded mask so
// costs little more than writing its visits.
#include "masks/planner_kernel.h"

#include "masks/mask_data.h"
#include "masks/positions.h"
#include "zellige/cache.h"
#include "zellige/signature.h"
#include "zellige/support.h"

namespace zellige::masking {
namespace {

using namespace lang;

constexpr int kVisitsPerStore = 32;

struct Parameters {
  Parameters(const Function& function, BlockShape shape, std::optional<DType> offset_dtype)
      : shape(shape), offset(offset_dtype), mask(function), bounds(mask, {kQuery, kKey, kRow}) {}

  BlockShape shape;
  Ref rows = output("rows", DType::I32, {kAnySize, kRowFields});
  Ref starts = output("starts", DType::I32, {kAnySize});
  Ref tiles = output("tiles", DType::I32, {kAnySize});
  Ref bits = output("bits", DType::I32, {kAnySize, shape.words(), shape.outer()});
  Expr first_row = maximum(parameter("first_row", DType::I64), 0);
  Expr span = maximum(parameter("span", DType::I64), 0);
  Expr heads = maximum(parameter("heads", DType::I32), 1);
  Expr outer_len = as_length(parameter("outer_len", DType::I32));
  Expr inner_len = as_length(parameter("inner_len", DType::I32));
  Expr group_size = as_length(parameter("group_size", DType::I32));
  OffsetParameter offset;
  Captures mask;
  RangeFunction bounds;
};

class RowPlanner {
 public:
  RowPlanner(const Parameters& in, const Expr& index) : in_(in), shape_(in.shape), index_(index) {
    const Expr blocks = ceil_div(in.outer_len, shape_.outer());
    const Expr row = in.first_row + trunc_div(index * in.span, in.rows.size(0));
    const Expr plane = cast(trunc_div(row, blocks), DType::I32) & INT32_MAX;
    b_ = trunc_div(plane, in.heads);
    h_ = trunc_rem(plane, in.heads);
    // The longest rows should start first, and those tend to be the later queries and the earlier keys.
    const Expr rank = trunc_rem(row, blocks);
    row_start_ = as_position((shape_.by_keys ? rank : blocks - 1 - rank) * shape_.outer());
    offset_ = in.offset.of(b_);
  }

  void run() {
    const Expr inner_blocks = ceil_div(in_.inner_len, shape_.inner());
    const Expr first_visit = index_ * inner_blocks;
    next_visit_ = first_visit;
    loop(0, ceil_div(inner_blocks, in_.group_size), [&](const Expr& group) {
      const Expr begin = as_position(group * in_.group_size);
      const Expr end = minimum(begin + in_.group_size, inner_blocks);
      const Interval seen = bounds_over(begin, end);
      when(
          seen.low == 1, [&] { visit_whole(begin, end); },
          [&] { when(seen.high == 1, [&] { loop(begin, end, [&](const Expr& block) { classify(block); }); }); });
    });
    in_.rows.set({index_, +kRowStart}, row_start_);
    in_.rows.set({index_, +kFirstVisit}, first_visit);
    in_.rows.set({index_, +kVisitCount}, next_visit_ - first_visit);
  }

 private:
  Interval bounds_over(const Expr& begin, const Expr& end) const {
    const Interval outer{row_start_, minimum(row_start_ + shape_.outer(), in_.outer_len) - 1};
    const Interval inner{as_position(begin * shape_.inner()),
                         as_length(minimum(end * shape_.inner(), in_.inner_len)) - 1};
    const Interval &row = shape_.by_keys ? inner : outer, &j = shape_.by_keys ? outer : inner;
    return in_.bounds({{b_, b_}, {h_, h_}, {row.low + offset_, row.high + offset_}, j, row});
  }

  void visit_whole(const Expr& begin, const Expr& end) {
    loop(0, ceil_div(end - begin, kVisitsPerStore), [&](const Expr& step) {
      const Expr done = step * kVisitsPerStore;
      const Index slots = cols(next_visit_ + done, kVisitsPerStore, end - begin - done);
      in_.starts.store({slots}, (as_position(begin + done) + col_indices(kVisitsPerStore)) * shape_.inner());
      in_.tiles.store({slots}, kWholeBlock);
    });
    next_visit_ += end - begin;
  }

  void classify(const Expr& block) {
    const Expr start = as_position(block * shape_.inner());
    const Interval seen = bounds_over(block, block + 1);
    // The rows' tiles are interleaved, so that a plan with few of them touches little of the pool.
    const Expr tile = tiles_used_ * in_.rows.size(0) + index_;
    Var any(seen.high == 1), all(seen.low == 1);
    when(any & ~all, [&] { evaluate(start, tile, any, all); });
    in_.starts.set({next_visit_}, start, any);
    in_.tiles.set({next_visit_}, where(all, kWholeBlock, tile), any);
    next_visit_ += cast(any, DType::I64);
    tiles_used_ += cast(any & ~all, DType::I64);
  }

  void evaluate(const Expr& start, const Expr& tile, Var& any, Var& all) const {
    const Expr outer = row_start_ + row_indices(shape_.outer());
    Var visible(full(shape_.outer(), 1, constant(0, DType::I32))), hidden{Expr(visible)};
    loop(0, shape_.words(), [&](const Expr& word) {
      const Expr inner = start + word * kWordBits + col_indices(kWordBits);
      const Expr &row = shape_.by_keys ? inner : outer, &j = shape_.by_keys ? outer : inner;
      const Expr left = minimum(in_.inner_len - start, shape_.inner()) - word * kWordBits;
      const Expr inside = where(outer < in_.outer_len, lowest_bits(left), 0);
      const Expr bits = pack_bits(full(shape_.outer(), kWordBits, in_.mask({b_, h_, row + offset_, j, row}))) & inside;
      in_.bits.store({tile, word, rows(0, shape_.outer())}, bits);
      visible = visible | bits;
      hidden = hidden | (bits ^ inside);
    });
    // A tile becomes a scalar by way of memory, here the slot that this visit is about to take.
    in_.tiles.store({next_visit_}, 2 * max(visible != 0, 0) + max(hidden != 0, 0));
    const Expr found = in_.tiles.at({next_visit_});
    any = (found & 2) != 0;
    all = (found & 1) == 0;
  }

  const Parameters& in_;
  BlockShape shape_;
  Expr index_, b_ = 0, h_ = 0, row_start_ = 0, offset_ = 0;
  Var next_visit_{0}, tiles_used_{0};
};

void trace_planner(BlockShape shape, std::optional<DType> offset_dtype, bool brief, const FunctionCode& mask) {
  const Parameters in(mask.function(), shape, offset_dtype);
  grid(in.rows.size(0), [&](const Expr& index) { RowPlanner(in, index).run(); }, {.dynamic = true, .brief = brief});
}

}  // namespace

Kernel planner_kernel(const Function& mask, BlockShape shape, std::optional<DType> offset_dtype, bool brief) {
  return cached_kernel("plan_mask", trace_planner, shape, offset_dtype, brief, FunctionCode(mask));
}

}  // namespace zellige::masking
