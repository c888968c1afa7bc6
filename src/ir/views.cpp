#include "ir/views.h"

#include <algorithm>
#include <numeric>

#include "ir/text.h"
#include "support/check.h"
#include "zellige/array.h"

namespace zellige::ir {
namespace {

using enum OpKind;

std::vector<int> first_axes(int count) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

// The source's axis for each of the view's, with kNoAxis for the `made` new ones.
std::vector<int> source_axes(OpKind kind, int rank, const Attributes& attributes, size_t made) {
  if (kind == ViewPermute) return attributes.order;
  std::vector<int> axes = first_axes(rank);
  if (kind == ViewSwizzle) return axes;
  const auto first = axes.begin() + attributes.axis;
  axes.insert(axes.erase(first, first + (kind == ViewReshape ? attributes.span : 1)), made, kNoAxis);
  return axes;
}

void check_attributes(OpKind kind, const Type& source, const Attributes& all) {
  const auto require = [&](bool holds, const auto&... fault) {
    if (!holds) fail<CompileError>(name_of(kind), " of ", print(source), " ", fault...);
  };
  require(source.is_array(), "needs an array");
  Attributes used;
  if (kind == ViewPermute) {
    used.order = all.order;
    require(std::ranges::is_permutation(all.order, first_axes(source.rank())), "needs each axis once");
  } else {
    used.axis = all.axis;
    const int span = kind == ViewReshape ? used.span = all.span : 1;
    require(all.axis >= 0 && span >= 0 && all.axis <= source.rank() - span, "has no axis ", all.axis);
  }
  if (kind == ViewSlice) {
    used.step = all.step;
    require(all.step != 0 && all.step >= -kMaxAxisSize, "cannot have the step ", all.step);
  }
  if (kind == ViewSwizzle) {
    used.span = all.span;
    require(all.span == 32 || all.span == 64 || all.span == 128, "spans 32, 64 or 128 bytes, not ", all.span);
  }
  require(used == all, "has an attribute that it does not take");
}

size_t first_size_operand(OpKind kind) { return kind == ViewSlice || kind == ViewPick ? 2 : 1; }

}  // namespace

std::vector<int64_t> made_sizes(const Program& program, const Op& view) {
  if (view.kind != ViewSlice && view.kind != ViewReshape) return {};
  const std::vector<int64_t>& shape = program.type(view.result()).shape;
  const int64_t kept = program.type(view.operands[0]).rank() - (view.kind == ViewSlice ? 1 : view.attributes.span);
  const int64_t made = std::ssize(shape) - kept;
  if (made < 0 || (view.kind == ViewSlice && made != 1))
    fail<CompileError>(name_of(view.kind), " cannot give ", shape.size(), " axes");
  return {shape.begin() + view.attributes.axis, shape.begin() + view.attributes.axis + made};
}

std::vector<ViewAxis> view_axes(const Program& program, const Op& view) {
  const int rank = program.type(view.operands[0]).rank();
  size_t operand = first_size_operand(view.kind);
  std::vector<ViewAxis> axes;
  for (const int source : source_axes(view.kind, rank, view.attributes, made_sizes(program, view).size())) {
    const bool has_operand = source == kNoAxis && program.type(view.result()).shape[axes.size()] == kDynamic;
    axes.push_back({source, has_operand ? view.operands[operand++] : Value{}});
  }
  return axes;
}

std::vector<int64_t> view_shape(const Program& program, const Op& view, std::span<const int64_t> source_shape,
                                const std::function<int64_t(Value)>& integer) {
  std::vector<int64_t> shape = program.type(view.result()).shape;
  const std::vector<ViewAxis> axes = view_axes(program, view);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].source_axis != kNoAxis) shape[axis] = source_shape[axes[axis].source_axis];
    if (axes[axis].size) shape[axis] = std::clamp<int64_t>(integer(axes[axis].size), 0, kMaxAxisSize);
  }
  return shape;
}

Type view_type(OpKind kind, const Type& source, const Attributes& attributes, std::span<const int64_t> made) {
  check_attributes(kind, source, attributes);
  Type type = Type::array(source.dtype, {}, source.writable);
  auto next = made.begin();
  for (const int axis : source_axes(kind, source.rank(), attributes, made.size()))
    type.shape.push_back(axis == kNoAxis ? *next++ : source.shape[axis]);
  return type;
}

Attributes with_leading_axes(OpKind kind, Attributes attributes, int count) {
  if (kind != ViewPermute) {
    attributes.axis += count;
    return attributes;
  }
  std::vector<int> order = first_axes(count);
  for (const int axis : attributes.order) order.push_back(axis + count);
  return {.order = order};
}

void retype_views(Program& program) {
  walk(program.body, [&](const Op& op) {
    if (!is_view(op.kind)) return;
    program.types[op.result().id] =
        view_type(op.kind, program.type(op.operands[0]), op.attributes, made_sizes(program, op));
  });
}

void verify_view(const Program& program, const Op& view) {
  if (view.operands.empty()) fail<CompileError>(name_of(view.kind), " needs an array");
  const Type &source = program.type(view.operands[0]), &result = program.type(view.result());
  check_attributes(view.kind, source, view.attributes);
  const std::vector<int64_t> made = made_sizes(program, view);
  if (view.operands.size() != first_size_operand(view.kind) + std::ranges::count(made, kDynamic))
    fail<CompileError>(name_of(view.kind), " has the wrong operand count");
  const Type expected = view_type(view.kind, source, view.attributes, made);
  if (!result.is_array() || Type::array(result.dtype, result.shape, result.writable) != expected)
    fail<CompileError>(name_of(view.kind), " of ", print(source), " gives ", print(expected), ", not ", print(result));
}

}  // namespace zellige::ir
