// Slices, transposes, reshapes, tilings and swizzles of arrays.
#include "ir/views.h"

#include <algorithm>
#include <numeric>

#include "language/tracer.h"
#include "language/view_sizes.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

using ir::OpKind;
using ir::Value;
using Shape = std::span<const Expr>;

constexpr double kMaxElements = 0x1p56;

// `sizes` are those of the axes that the view makes.
Ref make_view(OpKind kind, const Ref& source, std::vector<Value> operands, Shape sizes, const ir::Attributes& all) {
  Tracer& tracer = Tracer::current();
  ViewSizes settler;
  operands.insert(operands.begin(), tracer.value_of(source));
  std::vector<int64_t> made;
  for (const Expr& given : sizes) {
    const Expr size = settler.settle(given);
    const std::optional<int64_t> known = settler.known(size);
    made.push_back(known ? std::clamp<int64_t>(*known, 0, kMaxAxisSize) : ir::kDynamic);
    if (!known) operands.push_back(tracer.value_of(size));
  }
  const ir::Type type = ir::view_type(kind, tracer.program().type(operands[0]), all, made);
  return tracer.ref_of(tracer.emit(kind, std::move(operands), type, all));
}

Ref regroup(const Ref& source, size_t axis, size_t span, Shape sizes) {
  return make_view(OpKind::ViewReshape, source, {}, sizes,
                   {.axis = static_cast<int>(axis), .span = static_cast<int>(span)});
}

Value as_position(const Ref& array, int axis, const Expr& x) {
  if (axis < 0 || axis >= array.rank()) fail<CompileError>("an array of ", array.rank(), " axes has no axis ", axis);
  if (!x.is_scalar() || !is_integer(x.dtype())) fail<CompileError>("a position in a view must be an integer scalar");
  return Tracer::current().value_of(cast(x, DType::I64));
}

// Such as "[{}, {}]".
std::string places(size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += i == 0 ? "{}" : ", {}";
  return "[" + text + "]";
}

Expr product(Shape sizes, DType dtype = DType::I64) {
  Expr all = constant(1, dtype);
  for (const Expr& size : sizes) all = all * cast(size, dtype);
  return all;
}

// How many leading axes of each have, as the tracer can see, as many elements as those of the other. 0 if none do.
std::pair<size_t, size_t> first_group(ViewSizes& sizes, Shape from, Shape to) {
  for (size_t i = 1; i <= from.size(); ++i) {
    for (size_t j = 1; j <= to.size(); ++j) {
      const auto count = sizes.known(sizes.settle(product(from.first(i))));
      const bool match = count > 0 && count == sizes.known(sizes.settle(product(to.first(j))));
      if (match || (i == 1 && j == 1 && sizes.same(from[0], to[0]))) return {i, j};
    }
  }
  return {0, 0};
}

void check_tile(const Ref& array, const std::vector<int>& sizes, size_t axes_needed) {
  if (sizes.empty() || std::ranges::min(sizes) < 1) fail<CompileError>("a tiling needs sizes of at least 1");
  if (axes_needed > array.rank())
    fail<CompileError>("tiles of ", sizes.size(), " sizes need an array of ", axes_needed, " axes or more, not ",
                       array.rank());
}

// With `first` axes in front, then pairs of (count, size): the order that puts all the counts before the sizes.
std::vector<int> counts_first(int first, int pairs) {
  std::vector<int> order(first);
  std::iota(order.begin(), order.end(), 0);
  for (const int part : {0, 1})
    for (int i = 0; i < pairs; ++i) order.push_back(first + 2 * i + part);
  return order;
}

}  // namespace

Ref Ref::slice(int axis, const Expr& start, const Expr& count, int step) const {
  if (step == 0) fail<CompileError>("a slice's step cannot be 0");
  return make_view(OpKind::ViewSlice, *this, {as_position(*this, axis, start)}, {&count, 1},
                   {.axis = axis, .step = step});
}

Ref Ref::pick(int axis, const Expr& position) const {
  return make_view(OpKind::ViewPick, *this, {as_position(*this, axis, position)}, {}, {.axis = axis});
}

Ref Ref::transpose(const std::vector<int>& order) const {
  if (!std::ranges::is_permutation(order, counts_first(rank_, 0))) {
    std::string given;
    for (const int axis : order) given += concat(given.empty() ? "" : ", ", axis);
    fail<CompileError>("a transpose must name each of the array's ", rank_, " axes once, unlike (", given, ")");
  }
  return make_view(OpKind::ViewPermute, *this, {}, {}, {.order = order});
}

Ref Ref::reshape(const std::vector<Expr>& shape) const {
  ViewSizes sizes;
  std::vector<Expr> from = sizes.shape_of(*this), to;
  for (const Expr& size : shape) to.push_back(sizes.settle(size));
  std::vector<Expr> numbers = from;
  numbers.insert(numbers.end(), to.begin(), to.end());
  const std::string refusal = concat("cannot reshape an array of ", places(from.size()), " to ", places(to.size()));

  // Axes that stay as they are, and groups that stay apart, can keep their strides whatever the others do.
  while (!from.empty() && !to.empty() && sizes.same(from.back(), to.back())) {
    from.pop_back();
    to.pop_back();
  }
  const auto is_open = [&](const Expr& size) { return sizes.known(size) == -1; };
  if (std::ranges::count_if(to, is_open) > 1) fail<CompileError>("a reshape can work out only one size, given as -1");
  Ref view = *this;
  size_t done = 0;
  while (!from.empty() || !to.empty()) {
    const size_t closed = std::ranges::find_if(to, is_open) - to.begin();
    auto [taken, made] = first_group(sizes, from, Shape(to).first(closed));
    const bool stays = taken == 1 && made == 1;
    if (taken == 0) {
      taken = from.size();
      made = to.size();
      if (closed < made) to[closed] = floor_div(product(from), -product(to));
    }
    const Shape old_sizes = Shape(from).first(taken), new_sizes = Shape(to).first(made);
    if (!stays) {
      Expr fits = (product(old_sizes) == product(new_sizes)) & (product(new_sizes, DType::F64) <= kMaxElements) &
                  (product(old_sizes, DType::F64) <= kMaxElements);
      for (const Expr& size : new_sizes) fits = fits & (size >= 0) & (size <= kMaxAxisSize);
      sizes.require(fits, refusal, numbers);
      view = regroup(view, done, taken, new_sizes);
    }
    done += made;
    from.erase(from.begin(), from.begin() + taken);
    to.erase(to.begin(), to.begin() + made);
  }
  return view;
}

Ref Ref::tile(const std::vector<int>& sizes) const {
  check_tile(*this, sizes, sizes.size());
  const int pairs = static_cast<int>(sizes.size()), first = rank_ - pairs;
  Ref view = *this;
  for (int i = 0; i < pairs; ++i) {
    const Expr length = size(first + i);
    ViewSizes().require(length % sizes[i] == 0, "tiles of {} do not divide axis {} of an array, which has the size {}",
                        {sizes[i], first + i, length});
    view = regroup(view, first + 2 * i, 1, std::vector<Expr>{floor_div(length, sizes[i]), sizes[i]});
  }
  return view.transpose(counts_first(first, pairs));
}

Ref Ref::untile(const std::vector<int>& sizes) const {
  check_tile(*this, sizes, 2 * sizes.size());
  const int pairs = static_cast<int>(sizes.size()), first = rank_ - 2 * pairs;
  const std::vector<int> tiled = counts_first(first, pairs);
  std::vector<int> order(rank_);
  for (int axis = 0; axis < rank_; ++axis) order[tiled[axis]] = axis;
  Ref view = transpose(order);
  for (int i = 0; i < pairs; ++i) {
    const int inner = first + pairs + i;
    const Expr length = size(first + i) * sizes[i];
    ViewSizes().require(size(inner) == sizes[i], "cannot undo tiles of {} where axis {} of an array has the size {}",
                        {sizes[i], inner, size(inner)});
    ViewSizes().require(length <= kMaxAxisSize, "undoing tiles would give an axis of {} elements, more than {}",
                        {length, kMaxAxisSize});
    view = regroup(view, first + i, 2, {&length, 1});
  }
  return view;
}

Ref Ref::swizzle(int bytes) const {
  if (bytes != 32 && bytes != 64 && bytes != 128)
    fail<CompileError>("a swizzle spans 32, 64 or 128 bytes, not ", bytes);
  if (rank_ == 0) fail<CompileError>("a swizzle needs an array with an axis");
  const Tracer& tracer = Tracer::current();
  const ir::Op* earlier = tracer.definition(tracer.value_of(*this));
  if (earlier != nullptr && earlier->kind == OpKind::ViewSwizzle && earlier->attributes.span == bytes)
    return tracer.ref_of(earlier->operands[0]);
  const Expr last = size(rank_ - 1);
  ViewSizes().require(last * bytes_of(dtype_) == bytes,
                      concat("a swizzle of {} bytes needs a last axis of {} ", name_of(dtype_), " elements, not {}"),
                      {bytes, bytes / bytes_of(dtype_), last});
  return make_view(OpKind::ViewSwizzle, *this, {}, {}, {.span = bytes});
}

}  // namespace zellige::lang
