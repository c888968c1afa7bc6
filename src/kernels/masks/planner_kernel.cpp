// A row is walked in steps of 1, 4, 16, ... blocks. Where the mask's bounds over a step settle it, the walk goes on
// with the longest step that starts there; where they do not, it tries a shorter one; and only single blocks that they
// leave open are evaluated. Where the bounds also tell how far the mask stays false, the walk jumps there. A sparse
// mask so costs little more than writing its visits.
#include "masks/planner_kernel.h"

#include "masks/mask_data.h"
#include "masks/positions.h"
#include "masks/sequences.h"
#include "zellige/cache.h"
#include "zellige/signature.h"
#include "zellige/support.h"

namespace zellige::masking {
namespace {

using namespace lang;

constexpr int kVisitsPerStore = 32, kRowsPlacedAtOnce = 256;
constexpr int kNearBlocks = 16;
constexpr int64_t kPowersOfFour = 0x5555'5555'5555'5555;

std::vector<int> positions() { return {kQuery, kKey, kRow}; }
std::vector<int> inner_positions(BlockShape shape) {
  return shape.by_keys ? std::vector<int>{kQuery, kRow} : std::vector<int>{kKey};
}

// Those that only the kernel for long rows has.
struct Counting {
  Ref places = output("places", DType::I32, {kAnySize, kPlaceFields});
  Expr job = parameter("job", DType::I32);
  Expr is_counted = parameter("is_counted", DType::Bool);
  Expr every_block = parameter("every_block", DType::I32);

  Expr does(Job wanted) const { return job == static_cast<int>(wanted); }
  // Counting writes the places, so it must not read them.
  Expr place_of(const Expr& row, PlaceField field) const {
    return places.at({where(does(Job::List), row, -1), +field});
  }
};

struct Parameters {
  Parameters(const Function& function, BlockShape shape, std::optional<DType> offset_dtype, Effort effort,
             bool is_packed)
      : shape(shape),
        sequences(SequenceBlocks::declare_if(is_packed, "sequences")),
        counting(effort == Effort::Long ? std::optional(Counting()) : std::nullopt),
        offset(offset_dtype),
        mask(function),
        bounds(bounds_of(mask, shape, effort)) {}

  BlockShape shape;
  std::optional<SequenceBlocks> sequences;
  Ref rows = output("rows", DType::I32, {kAnySize, kRowFields});
  Ref starts = output("starts", DType::I32, {kAnySize});
  Ref tiles = output("tiles", DType::I32, {kAnySize});
  Ref bits = output("bits", DType::I32, {kAnySize, shape.words(), shape.outer()});
  Expr first_row = maximum(parameter("first_row", DType::I64), 0);
  Expr span = maximum(parameter("span", DType::I64), 0);
  Expr heads = maximum(parameter("heads", DType::I32), 1);
  Expr outer_len = as_length(parameter("outer_len", DType::I32));
  Expr inner_len = as_length(parameter("inner_len", DType::I32));
  Expr widest = as_length(parameter("widest", DType::I32));
  std::optional<Counting> counting;
  OffsetParameter offset;
  Captures mask;
  RangeFunction bounds;
};

class RowPlanner {
 public:
  RowPlanner(const Parameters& in, const Expr& index) : in_(in), shape_(in.shape), index_(index) {
    Expr blocks = in.sequences ? in.sequences->size() : ceil_div(in.outer_len, shape_.outer());
    const Expr row = in.first_row + trunc_div(index * in.span, in.rows.size(0));
    const Expr plane = cast(trunc_div(row, blocks), DType::I32) & INT32_MAX;
    b_ = trunc_div(plane, in.heads);
    h_ = trunc_rem(plane, in.heads);
    Expr rank = trunc_rem(row, blocks);
    if (in.sequences) {
      const SequenceBlocks::Entry entry = (*in.sequences)[rank];
      b_ = entry.sequence;
      rank = rank - entry.first;
      blocks = entry.count;
      outer_len_ = (shape_.by_keys ? entry.keys : entry.queries).length;
      inner_len_ = (shape_.by_keys ? entry.queries : entry.keys).length;
    }
    // The longest rows should start first, and those tend to be the later queries and the earlier keys.
    row_start_ = as_position((shape_.by_keys ? rank : blocks - 1 - rank) * shape_.outer());
    offset_ = in.offset.of(b_);
    blocks_ = ceil_div(inner_len_, shape_.inner());
    room_ = ceil_div(in.inner_len, shape_.inner());
    first_visit_ = index * room_;
    if (const std::optional<Counting>& counting = in.counting) {
      first_visit_ = where(counting->is_counted, counting->place_of(index, kPlaceOfVisits), first_visit_);
      room_ = where(counting->is_counted, counting->place_of(index + 1, kPlaceOfVisits) - first_visit_, room_);
    }
  }

  void run() {
    Var begin(0), step(in_.widest);
    loop_while([&] { return begin < blocks_; }, [&] { take_step(begin, step); });
    Expr first_visit = first_visit_, count = visits_;
    if (const std::optional<Counting>& counting = in_.counting) {
      first_visit = where(visits_ <= room_, first_visit, counting->every_block + first_block_);
      count = where(visits_ <= room_, count, end_block_ - first_block_);
      const Expr counts = ~counting->does(Job::List);
      counting->places.set({index_ + 1, +kPlaceOfVisits}, visits_, counts);
      // Evaluation may write one tile that it does not keep.
      counting->places.set({index_ + 1, +kPlaceOfTiles}, tiles_ + cast(counting->does(Job::Count), DType::I64), counts);
    }
    in_.rows.set({index_, +kRowStart}, row_start_);
    in_.rows.set({index_, +kFirstVisit}, first_visit);
    in_.rows.set({index_, +kVisitCount}, count);
  }

 private:
  void take_step(Var& begin, Var& step) {
    Expr end = minimum((begin & -step) + step, blocks_), next_step = longest_step_from(end);
    if (in_.counting) {
      // Many masks keep near the diagonal, and one step then settles all that lies on either side.
      const Expr diagonal = floor_div(shape_.by_keys ? row_start_ - offset_ : row_start_ + offset_, shape_.inner());
      const Expr near = (diagonal & -kNearBlocks) - kNearBlocks, far = near + 3 * kNearBlocks;
      end = minimum(end, where(begin < near, near, where(begin < far, far, end)));
      next_step = where(end == far, in_.widest, longest_step_from(end));
    }
    const RangeFunction::Outlook outlook = look_over(begin, end);
    const Interval& seen = outlook.bounds;
    const Expr is_settled = (seen.low == seen.high) | (end - begin == 1);
    when(is_settled & (seen.high == 1), [&] { visit(begin, end, seen.low == 1); });
    if (in_.counting) {
      const Expr jump = where(seen.high == 0, trunc_div(outlook.stays_false, shape_.inner()), 0);
      next_step = where(jump > 0, 1, next_step);
      end = end + jump;
    }
    step = where(is_settled, next_step, step >> 2);
    begin = where(is_settled, end, begin);
  }

  static Expr longest_step_from(const Expr& block) {
    const Expr lowest_bit = block & -block;
    return where((lowest_bit & kPowersOfFour) != 0, lowest_bit, lowest_bit >> 1);
  }

  // Where all rows have room for every tile, theirs are interleaved, so that a few touch little of the pool.
  Expr next_tile() const {
    const Expr interleaved = tiles_ * in_.rows.size(0) + index_;
    const std::optional<Counting>& counting = in_.counting;
    if (!counting) return interleaved;
    const Expr counted = where(counting->does(Job::List), counting->place_of(index_, kPlaceOfTiles) + tiles_, -1);
    return where(counting->is_counted, counted, interleaved);
  }

  RangeFunction::Outlook look_over(const Expr& begin, const Expr& end) const {
    const Interval outer{row_start_, minimum(row_start_ + shape_.outer(), outer_len_) - 1};
    const Interval inner{as_position(begin * shape_.inner()), as_length(minimum(end * shape_.inner(), inner_len_)) - 1};
    const Interval &row = shape_.by_keys ? inner : outer, &j = shape_.by_keys ? outer : inner;
    return in_.bounds.look_ahead({{b_, b_}, {h_, h_}, {row.low + offset_, row.high + offset_}, j, row});
  }

  // Several blocks only if they are whole.
  void visit(const Expr& begin, const Expr& end, const Expr& is_whole) {
    const Expr tile = next_tile();
    Var any(true), all(is_whole);
    when(in_.counting ? ~is_whole & ~in_.counting->does(Job::Bound) : ~is_whole,
         [&] { evaluate(as_position(begin * shape_.inner()), tile, any, all); });
    const Expr count = where(any, end - begin, 0), stored = in_.counting ? minimum(count, room_ - visits_) : count;
    loop(0, ceil_div(stored, kVisitsPerStore), [&](const Expr& step) {
      const Expr done = step * kVisitsPerStore;
      const Index slots = cols(first_visit_ + visits_ + done, kVisitsPerStore, stored - done);
      in_.starts.store({slots}, (as_position(begin + done) + col_indices(kVisitsPerStore)) * shape_.inner());
      in_.tiles.store({slots}, where(all, kWholeBlock, tile));
    });
    if (in_.counting) {
      first_block_ = where(visits_ == 0, begin, first_block_);
      end_block_ = where(any, end, end_block_);
    }
    visits_ += count;
    tiles_ += cast(any & ~all, DType::I64);
  }

  void evaluate(const Expr& start, const Expr& tile, Var& any, Var& all) const {
    const Expr outer = row_start_ + row_indices(shape_.outer());
    Var visible(full(shape_.outer(), 1, constant(0, DType::I32))), hidden{Expr(visible)};
    loop(0, shape_.words(), [&](const Expr& word) {
      const Expr inner = start + word * kWordBits + col_indices(kWordBits);
      const Expr &row = shape_.by_keys ? inner : outer, &j = shape_.by_keys ? outer : inner;
      const Expr left = minimum(inner_len_ - start, shape_.inner()) - word * kWordBits;
      const Expr inside = where(outer < outer_len_, lowest_bits(left), 0);
      const Expr bits = pack_bits(full(shape_.outer(), kWordBits, in_.mask({b_, h_, row + offset_, j, row}))) & inside;
      in_.bits.store({tile, word, rows(0, shape_.outer())}, bits);
      visible = visible | bits;
      hidden = hidden | (bits ^ inside);
    });
    const Expr found = to_scalar(2 * max(visible != 0, 0) + max(hidden != 0, 0));
    any = (found & 2) != 0;
    all = (found & 1) == 0;
  }

  const Parameters& in_;
  BlockShape shape_;
  Expr index_, b_ = 0, h_ = 0, row_start_ = 0, offset_ = 0;
  Expr outer_len_ = in_.outer_len, inner_len_ = in_.inner_len;
  Expr blocks_ = 0, first_visit_ = 0, room_ = 0;
  Var visits_{0}, tiles_{0}, first_block_{0}, end_block_{0};  // so far
};

void trace_planner(BlockShape shape, std::optional<DType> offset_dtype, Effort effort, bool is_packed,
                   const FunctionCode& mask) {
  const Parameters in(mask.function(), shape, offset_dtype, effort, is_packed);
  grid(in.rows.size(0), [&](const Expr& index) { RowPlanner(in, index).run(); },
       {.dynamic = true, .brief = effort == Effort::Brief});
}

void trace_placing(int inner) {
  const Ref places = output(DType::I32, {kAnySize, kPlaceFields});
  const Ref starts = output(DType::I32, {kAnySize}), tiles = output(DType::I32, {kAnySize});
  const Expr pool = parameter(DType::I32);
  const auto place_all = [&](const Expr&) {
    Var before(0);
    loop(tiled(places.size(0), kRowsPlacedAtOnce), [&](const TileRange& r) {
      const Expr counts = where(col_indices(r) == 0, 0, places.load({cols(r), +kPlaceOfVisits}));
      places.store({cols(r), +kPlaceOfVisits}, minimum(before + cumsum(counts, 1), pool));
      places.store({cols(r), +kPlaceOfTiles}, 0);
      before += to_scalar(sum(counts, 1));
    });
  };
  grid(1, place_all, {.brief = true});
  const auto list_blocks = [&](const TileRange& r) {
    starts.store({cols(r + pool)}, col_indices(r) * inner);
    tiles.store({cols(r + pool)}, 0);
  };
  grid(tiled(maximum(starts.size(0) - pool, 0), kRowsPlacedAtOnce), list_blocks, {.brief = true});
}

}  // namespace

Kernel planner_kernel(const Function& mask, BlockShape shape, std::optional<DType> offset_dtype, Effort effort,
                      bool is_packed) {
  return cached_kernel("plan_mask", trace_planner, shape, offset_dtype, effort, is_packed, FunctionCode(mask));
}

int64_t widest_step(int64_t inner_blocks) {
  int64_t step = 1;
  while (step < inner_blocks) step *= 4;
  return step;
}

RangeFunction bounds_of(const Captures& mask, BlockShape shape, Effort effort) {
  return {mask, positions(), effort == Effort::Long ? inner_positions(shape) : std::vector<int>()};
}

std::vector<Array> summarise_tables(const Function& mask, BlockShape shape, Device device, const Stream& stream) {
  return RangeFunction::summarise(mask, positions(), inner_positions(shape), device, stream);
}

Kernel placing_kernel(int inner) { return cached_kernel("place_rows", trace_placing, inner); }

}  // namespace zellige::masking
