// What the ops that view an array have in common. ir.h defines each.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ir/ir.h"

namespace zellige::ir {

// Where an axis of a view gets its size: from an axis of the source, from an operand, or else from the view's type.
struct ViewAxis {
  int source_axis = kNoAxis;
  Value size;
};

std::vector<ViewAxis> view_axes(const Program& program, const Op& view);

// Its sizes in one run. `integer` gives the value of an operand.
std::vector<int64_t> view_shape(const Program& program, const Op& view, std::span<const int64_t> source_shape,
                                const std::function<int64_t(Value)>& integer);

// The type of a view, given the sizes of the axes that it makes: one for ViewSlice, any number for ViewReshape. Throws
// CompileError if the attributes do not suit the source.
Type view_type(OpKind kind, const Type& source, const Attributes& attributes, std::span<const int64_t> made);

// Those sizes, of a view that exists. Each is pinned or kDynamic.
std::vector<int64_t> made_sizes(const Program& program, const Op& view);

// The attributes that do the same to an array with `count` further axes in front.
Attributes with_leading_axes(OpKind kind, Attributes attributes, int count);

// Brings the types of all views up to date, after those of the arrays under them have changed.
void retype_views(Program& program);

// Throws CompileError unless the op's operands, attributes and result agree.
void verify_view(const Program& program, const Op& view);

}  // namespace zellige::ir
