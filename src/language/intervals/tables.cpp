#include "language/intervals/tables.h"

#include <functional>

#include "zellige/cache.h"
#include "zellige/memory.h"
#include "zellige/support.h"

namespace zellige::lang::intervals {
namespace {

constexpr int kStretchBits = 5, kStretch = 1 << kStretchBits;
constexpr int kLevels = 4;  // the top one has 16 stretches at the greatest length of a mask
constexpr int kMostEntriesScanned = 64, kMostListsScanned = 256;
constexpr int kSlotsAtOnce = 16;

template <class Number>
Number stretches_in(const Number& length, int level) {
  const int bits = (level + 1) * kStretchBits;
  return (length + ((1 << bits) - 1)) >> bits;
}

template <class Number>
Number stretches_below(const Number& length, int level) {
  return level == 0 ? length * 0 : stretches_below(length, level - 1) + stretches_in(length, level - 1);
}

Interval nothing(DType dtype) {
  if (!is_float(dtype)) return {wide(ir::highest(dtype)), wide(ir::lowest(dtype))};
  return {constant(INFINITY, ir::computed_as(dtype)), constant(-INFINITY, ir::computed_as(dtype))};
}

// Calls `body` with each place in a box, unless it has more than `most`, and says whether it did. All that lies beyond
// one end of an axis is one place.
Expr for_each_place(const Ref& table, const std::vector<Interval>& indices, const std::vector<bool>& varying, int most,
                    const Expr& is_needed, const std::function<void(const std::vector<Expr>&)>& body) {
  std::vector<Interval> box = indices;
  Expr is_small = is_needed, count = 1;
  for (int axis = 0; axis < box.size(); ++axis) {
    if (!varying[axis]) continue;
    box[axis] = {clamp(box[axis].low, -1, table.size(axis)), clamp(box[axis].high, -1, table.size(axis))};
    count = count * (box[axis].high - box[axis].low + 1);
    is_small = is_small & (count <= most);
  }
  std::vector<Expr> place;
  const std::function<void()> descend = [&] {
    const size_t axis = place.size();
    if (axis == box.size()) return body(place);
    const auto step = [&](const Expr& index) {
      place.push_back(index);
      descend();
      place.pop_back();
    };
    if (!varying[axis]) return step(box[axis].low);
    loop(box[axis].low, box[axis].high + 1, step);
  };
  when(is_small, descend);
  return is_small;
}

}  // namespace

Expr Lines::count() const {
  Expr lines = 1;
  for (int other = 0; other < rank; ++other)
    if (other != axis) lines = lines * table.size(other);
  return lines;
}

Expr Lines::number_of(const std::vector<Interval>& indices) const {
  Expr line = 0;
  for (int other = 0; other < rank; ++other)
    if (other != axis) line = line * table.size(other) + indices[other].low;
  return line;
}

std::vector<Expr> Lines::place_of(const Expr& line, const Expr& position) const {
  std::vector<Expr> place(rank, position);
  Expr rest = line;
  for (int other = rank - 1; other >= 0; --other) {
    if (other == axis) continue;
    place[other] = rest % table.size(other);
    rest = floor_div(rest, table.size(other));
  }
  return place;
}

Expr Lines::are_inside(const std::vector<Interval>& indices) const {
  Expr inside = true;
  for (int each = 0; each < rank; ++each)
    inside = inside & (indices[each].low >= 0) & (indices[each].high < table.size(each));
  return inside;
}

Extremes Extremes::computed(const Ref& table, int axis) {
  const Lines lines{table, axis, table.rank()};
  const Extremes extremes(table, axis, 1,
                          scratch(table.dtype(), {lines.count(), stretches_in(wide(lines.length()), 0), 2}));
  extremes.fill({});
  return extremes;
}

Extremes Extremes::declared(const Ref& table, int axis) {
  return {table, axis, kLevels, input(table.dtype(), {kAnySize, kAnySize, 2})};
}

void Extremes::trace_filling(DType dtype, int rank, int axis) {
  const Ref table = input(dtype, std::vector(rank, kAnySize));
  Extremes(table, axis, kLevels, output(dtype, {kAnySize, kAnySize, 2})).fill({.brief = true});
}

Array Extremes::compute(const ArrayView& table, int axis, Device device, const Stream& stream) {
  const int64_t length = table.shape[axis], lines = table.size() / std::max<int64_t>(length, 1);
  Array extremes = scratch_array(table.dtype, {lines, stretches_below(length, kLevels), 2}, device, stream);
  const Kernel kernel = cached_kernel("find_extremes", trace_filling, table.dtype, table.rank, axis);
  kernel(std::vector<Argument>{table, extremes}, stream);
  return extremes;
}

void Extremes::fill(const Schedule& schedule) const {
  const Expr length = wide(lines_.length());
  for (int level = 0; level < levels_; ++level) {
    const Expr stretches = stretches_in(length, level);
    const auto fill_stretch = [&](const Expr& index) {
      const Expr line = floor_div(index, stretches), stretch = index % stretches, first = stretch * kStretch;
      const auto load = [&](int end) {
        if (level > 0) {
          const Expr left = stretches_in(length, level - 1) - first;
          return extremes_.load({line, cols(stretches_below(length, level - 1) + first, kStretch, left), end});
        }
        const std::vector<Expr> place = lines_.place_of(line, first);
        std::vector<Index> origin(place.begin(), place.end());
        origin[lines_.axis] = cols(first, kStretch);
        return lines_.table.load(origin);
      };
      extremes_.store({line, stretches_below(length, level) + stretch, 0}, min(load(0), 1));
      extremes_.store({line, stretches_below(length, level) + stretch, 1}, max(load(1), 1));
    };
    grid(extremes_.size(0) * stretches, fill_stretch, schedule);
  }
}

Interval Extremes::over(const std::vector<Interval>& indices, const Expr& is_needed) const {
  const Expr length = wide(lines_.length()), line = lines_.number_of(indices);
  const Expr first = clamp(indices[lines_.axis].low, 0, length - 1);
  const Expr last = clamp(indices[lines_.axis].high, 0, length - 1);
  Expr bits = kStretchBits, below = 0;
  for (int level = 1; level < levels_; ++level) {
    const Expr is_long = last - first >= 1 << ((level + 1) * kStretchBits);
    bits = where(is_long, (level + 1) * kStretchBits, bits);
    below = where(is_long, stretches_below(length, level), below);
  }
  const DType dtype = lines_.table.dtype();
  const Interval start = choose(lines_.are_inside(indices), nothing(dtype), point(constant(0, dtype)));
  Var low(start.low), high(start.high);
  loop(first >> bits, where(is_needed, (last >> bits) + 1, -1), [&](const Expr& stretch) {
    low = minimum(low, as_end(extremes_.at({line, below + stretch, 0})));
    high = maximum(high, as_end(extremes_.at({line, below + stretch, 1})));
  });
  return {low, high};
}

Scanned scan_box(const Ref& table, const std::vector<Interval>& indices, const std::vector<bool>& varying) {
  const Interval start = nothing(table.dtype());
  Var low(start.low), high(start.high);
  const Expr is_done =
      for_each_place(table, indices, varying, kMostEntriesScanned, true, [&](const std::vector<Expr>& place) {
        const Expr entry = as_end(table.at(place));
        low = minimum(low, entry);
        high = maximum(high, entry);
      });
  return {is_done, {low, high}};
}

// Each list is reduced to the least block that it holds from the first position's on.
ListBounds scan_lists(const Ref& table, const ListQuery& query, const std::vector<Interval>& indices,
                      const std::vector<bool>& varying, const Expr& last_position, const Expr& is_needed) {
  const Expr first = query.block_of(query.position), last = query.block_of(last_position);
  const Expr slots = table.size(table.rank() - 1), none = constant(kNoLength, DType::I32);
  Var least(none), greatest(first);
  const auto scan_list = [&](const std::vector<Expr>& place) {
    Var found(full(1, kSlotsAtOnce, none));
    loop(0, ceil_div(slots, kSlotsAtOnce), [&](const Expr& step) {
      std::vector<Index> origin(place.begin(), place.end());
      origin.push_back(cols(step * kSlotsAtOnce, kSlotsAtOnce));
      const Expr blocks = query.meaning_of(whole(table.load(origin)));
      const Expr is_live = step * kSlotsAtOnce + col_indices(kSlotsAtOnce) < slots;
      found = minimum(found, where(is_live & (blocks >= first), blocks, none));
    });
    const Expr own = to_scalar(min(found, 1));
    least = minimum(least, own);
    greatest = maximum(greatest, own);
  };
  const Expr is_inside = Lines{table, 0, table.rank() - 1}.are_inside(indices);
  const Expr is_done = for_each_place(table, indices, varying, kMostListsScanned, is_needed & is_inside, scan_list);
  return {truth(is_done & (greatest == first) & (first == last) & (last < none), ~is_done | (least <= last)),
          wide(least)};
}

}  // namespace zellige::lang::intervals
