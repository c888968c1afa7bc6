#include "grouped/groups.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace zellige::grouped {
namespace {

using namespace lang;

constexpr int kCpuSizesTogether = 32, kGpuSizesTogether = 256;
constexpr int kFilledRows = 16, kFilledCols = 256;

// The bounds are 0, the end of each group, and a flag for a fault.
void trace_bounds(DType dtype, int together) {
  const Ref sizes = input("sizes", dtype, {kAnySize}), bounds = output("bounds", DType::I64, {kAnySize});
  const Expr rows = parameter("rows", DType::I64), count = sizes.size(0);
  grid(1, [&](const Expr&) {
    Var total(full(1, 1, constant(0, DType::I64)));
    loop(0, ceil_div(count, together), [&](const Expr& step) {
      const Expr first = step * together, given = cast(whole(sizes.load({cols(first, together)})), DType::I64);
      // Any size out of range takes the total past the rows, and none makes it overflow.
      const Expr size = where((given < 0) | (given > rows), rows + 1, given);
      bounds.store({cols(first + 1, together, count - first)}, total + cumsum(size, 1));
      total += sum(size, 1);
    });
    bounds.set({0}, 0);
    bounds.set({count + 1}, cast(to_scalar(total) > rows, DType::I64));
  });
}

void trace_fill(DType dtype) {
  const Ref out = output("out", dtype, {kAnySize, kAnySize});
  const Bounds bounds;
  grid(ceil_div(out.size(0), kFilledRows), [&](const Expr& index) {
    const Expr row = where(bounds.is_faulty(), 0, bounds.start(bounds.count())) + index * kFilledRows;
    loop(0, where(row < out.size(0), ceil_div(out.size(1), kFilledCols), 0), [&](const Expr& step) {
      out.store({rows(row, kFilledRows), cols(step * kFilledCols, kFilledCols)},
                full(kFilledRows, kFilledCols, where(bounds.is_faulty(), NAN, 0.0F)));
    });
  });
}

std::vector<int64_t> checked_sizes(const linear::Checks& checks, const ArrayView& array, int64_t rows) {
  std::vector<int64_t> sizes(array.shape[0]);
  int64_t start = 0;
  for (int64_t group = 0; group < array.shape[0]; start += sizes[group++]) {
    const int64_t offset = group * array.strides[0];
    const int64_t size = sizes[group] = array.dtype == DType::I32 ? static_cast<const int32_t*>(array.data)[offset]
                                                                  : static_cast<const int64_t*>(array.data)[offset];
    if (size < 0) checks.refuse("group_sizes[", group, "] is ", size, ", but a size cannot be negative");
    if (size > rows - start) {
      checks.refuse("group_sizes[", group, "] is ", size, ", but that group starts at row ", start, ", and x has ",
                    rows, " rows");
    }
  }
  return sizes;
}

}  // namespace

Groups::Groups(const linear::Site& site, const linear::Checks& checks, const ArrayView& sizes, int64_t rows)
    : site(site), count(sizes.shape[0]), rows(rows), bounds(site.scratch(DType::I64, {count + 2})) {
  if (sizes.device.is_cpu()) known_sizes_ = checked_sizes(checks, sizes, rows);
  if (is_precompiling()) known_sizes_.reset();  // the other machine will have other sizes
  NamedArguments arguments;
  arguments.add("sizes", sizes).add("bounds", bounds).add("rows", rows);
  const int together = site.is_cpu() ? kCpuSizesTogether : kGpuSizesTogether;
  site.run(cached_kernel("group_bounds", trace_bounds, sizes.dtype, together), arguments);
}

bool Groups::may_have(int64_t least, int64_t most) const {
  if (!known_sizes_) return count > 0 && least <= rows;
  return std::ranges::any_of(*known_sizes_, [&](int64_t size) { return size >= least && size <= most; });
}

void Groups::fill_unowned_rows(const ArrayView& out) const {
  if (known_sizes_ && std::reduce(known_sizes_->begin(), known_sizes_->end()) == rows) return;
  NamedArguments arguments;
  arguments.add("out", out).add("bounds", bounds);
  site.run(cached_kernel("fill_ungrouped_rows", trace_fill, out.dtype), arguments);
}

Bounds::Bounds() : array_(input("bounds", DType::I64, {kAnySize})) {}

}  // namespace zellige::grouped
