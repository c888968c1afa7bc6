// Tile ranges, and the loops that give them.
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/language.h"

namespace zellige::lang {
namespace {

Expr as_bound(const Expr& x, std::string_view what) {
  if (!x.is_scalar() || !is_integer(x.dtype())) fail<CompileError>(what, " must be an integer scalar");
  return cast(x, DType::I64);
}

}  // namespace

TileRange TileRange::operator+(const Expr& shift) const {
  return {start + as_bound(shift, "a range's shift"), capacity, extent, {}};
}

Tiling::Tiling(const Expr& begin, const Expr& end, int tile)
    : begin_(as_bound(begin, "a loop's start")),
      end_(as_bound(end, "a loop's size")),
      length_(Tracer::current().known(begin_) == 0 ? end_ : end_ - begin_),
      steps_(length_),
      tile_(tile),
      line_(Tracer::current().line) {
  if (tile < 1) fail<CompileError>("`tile` must be at least 1, but is ", tile);
  if (tile > 1) steps_ = trunc_div(length_ + (tile - 1), tile);
}

TileRange Tiling::operator[](const Expr& step) const {
  Tracer& tracer = Tracer::current();
  Expr start = as_bound(step, "a step's number");
  if (is_reversed_) start = maximum(steps_ - 1 - start, 0);
  if (tile_ > 1) start = start * tile_;
  if (tracer.known(begin_) != 0) start = start + begin_;
  if (tile_ == 1) return {start, 1, {}, end_};

  const std::optional<int64_t> length = tracer.known(length_);
  Extent extent = length && *length % tile_ == 0 ? Extent{} : Extent::of_length(minimum(tile_, end_ - start));
  extent.axis = static_cast<int>(tracer.loop_axes.size());
  tracer.loop_axes.push_back({length_, line_, extent});
  return {start, tile_, extent, end_};
}

Tiling Tiling::reversed() const {
  Tiling other = *this;
  other.is_reversed_ = !is_reversed_;
  return other;
}

Index along(int tile_axis, const TileRange& range) {
  Index index = along(tile_axis, range.start, range.capacity, range.extent.end);
  index.extent = range.extent;
  index.loop_end = range.loop_end;
  return index;
}

Index rows(const TileRange& range) { return along(0, range); }
Index cols(const TileRange& range) { return along(1, range); }

Expr row_indices(const TileRange& range) {
  return with_extent(row_indices(range.capacity) + range.start, 0, range.extent);
}
Expr col_indices(const TileRange& range) {
  return with_extent(col_indices(range.capacity) + range.start, 1, range.extent);
}

Expr full(const TileSide& rows, const TileSide& cols, const Expr& value) {
  return full(std::vector{rows, cols}, value);
}

void grid(const std::vector<Tiling>& axes, const std::function<void(const std::vector<TileRange>&)>& body,
          const Schedule& schedule) {
  if (axes.empty()) fail<CompileError>("a grid needs at least one axis");
  std::vector<Expr> counts;
  counts.reserve(axes.size());
  for (const Tiling& axis : axes) counts.push_back(axes.size() == 1 ? axis.steps() : maximum(axis.steps(), 0));
  // Just past what a grid may have, so that a product of two cannot wrap.
  const auto capped = [](const Expr& count) { return minimum(count, int64_t{1} << 31); };
  Expr total = counts[0];
  for (size_t axis = 1; axis < axes.size(); ++axis) {
    const Expr so_far = capped(total);
    total = so_far * capped(counts[axis]);
  }

  const auto one_step = [&](const Expr& index) {
    std::vector<Expr> steps(axes.size(), index);
    for (size_t axis = axes.size() - 1; axis > 0; --axis) {
      steps[axis] = trunc_rem(steps[0], counts[axis]);
      steps[0] = trunc_div(steps[0], counts[axis]);
    }
    std::vector<TileRange> ranges;
    ranges.reserve(axes.size());
    for (size_t axis = 0; axis < axes.size(); ++axis) ranges.push_back(axes[axis][steps[axis]]);
    body(ranges);
  };
  grid(total, one_step, schedule);
}

void grid(const Tiling& axis, const std::function<void(const TileRange&)>& body, const Schedule& schedule) {
  grid(
      std::vector{axis}, [&](const std::vector<TileRange>& ranges) { body(ranges[0]); }, schedule);
}

void loop(const Tiling& axis, const std::function<void(const TileRange&)>& body) {
  loop(0, axis.steps(), [&](const Expr& step) { body(axis[step]); });
}

}  // namespace zellige::lang
