#include "passes/ranges.h"

#include <algorithm>
#include <initializer_list>

#include "ir/evaluate.h"

namespace zellige::passes {
namespace {

using ir::Op;
using enum ir::OpKind;

// Wide enough that no bound overflows; a result that leaves its dtype may have wrapped, and so could be anything.
using Wide = __int128;
struct Bounds {
  Wide low, high;
};
constexpr Bounds kUnknown{Wide{INT64_MIN} - 1, INT64_MAX};

Bounds hull(std::initializer_list<Wide> values) { return {std::min(values), std::max(values)}; }
Bounds decided(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }
Wide magnitude(Bounds x) { return std::max(-x.low, x.high); }

Bounds quotient(Bounds a, Bounds b, bool floors) {
  if (a.low >= 0 && b.low >= 0) return {b.low == 0 ? 0 : a.low / b.high, a.high / std::max<Wide>(b.low, 1)};
  if (b.low <= 0) return {-magnitude(a), magnitude(a)};
  const auto divide = [&](Wide x, Wide y) { return x / y - (floors && x % y < 0 ? 1 : 0); };
  return hull({divide(a.low, b.low), divide(a.low, b.high), divide(a.high, b.low), divide(a.high, b.high)});
}

Bounds remainder(Bounds a, Bounds b, bool floors) {
  const Wide most = std::max<Wide>(magnitude(b) - 1, 0);
  if (a.low >= 0 && (b.low >= 0 || !floors)) return {0, std::min(a.high, most)};
  return {floors && b.low >= 0 ? 0 : -most, most};
}

Bounds bitwise(ir::OpKind kind, Bounds a, Bounds b) {
  if (kind == And && (a.low >= 0 || b.low >= 0)) {
    if (a.low == 1 && a.high == 1 && b.low == 1 && b.high == 1) return a;
    return {0, a.low < 0 ? b.high : b.low < 0 ? a.high : std::min(a.high, b.high)};
  }
  if (a.low < 0 || b.low < 0) return kUnknown;
  Wide ones = 0;
  while (ones < std::max(a.high, b.high)) ones = 2 * ones + 1;
  return {kind == Or ? std::max(a.low, b.low) : 0, ones};
}

Bounds elementwise(ir::OpKind kind, DType dtype, Bounds a, Bounds b) {
  const bool plain_shift = b.low >= 0 && b.high < 8 * bytes_of(dtype);
  switch (kind) {
    case Cast:
      return dtype == DType::Bool ? decided(a.low > 0 || a.high < 0, a.low == 0 && a.high == 0) : a;
    case Neg:
      return {-a.high, -a.low};
    case Abs:
      return {std::max({a.low, -a.high, Wide{0}}), magnitude(a)};
    case Not:
      return dtype == DType::Bool ? Bounds{1 - a.high, 1 - a.low} : Bounds{~a.high, ~a.low};
    case Add:
      return {a.low + b.low, a.high + b.high};
    case Sub:
      return {a.low - b.high, a.high - b.low};
    case Mul:
      return hull({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
    case FloorDiv:
    case TruncDiv:
      return quotient(a, b, kind == FloorDiv);
    case Mod:
    case Rem:
      return remainder(a, b, kind == Mod);
    case Min:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Max:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case And:
    case Or:
    case Xor:
      return bitwise(kind, a, b);
    case Shl:
      return plain_shift ? elementwise(Mul, dtype, a, {Wide{1} << b.low, Wide{1} << b.high}) : kUnknown;
    case Shr:
      return plain_shift ? hull({a.low >> b.low, a.low >> b.high, a.high >> b.low, a.high >> b.high}) : kUnknown;
    case Eq:
      return decided(a.low == b.high && a.high == b.low, a.high < b.low || b.high < a.low);
    case Ne:
      return elementwise(Not, dtype, elementwise(Eq, dtype, a, b), {});
    case Lt:
      return decided(a.high < b.low, a.low >= b.high);
    case Le:
      return decided(a.high <= b.low, a.low > b.high);
    default:
      return kUnknown;
  }
}

Bounds bounds_of(const ir::Program& program, const Op& op, int result, const std::vector<Range>& ranges) {
  const auto of = [&](ir::Value value) { return Bounds{ranges[value.id].low, ranges[value.id].high}; };
  const auto either = [&](ir::Value a, ir::Value b) { return hull({of(a).low, of(a).high, of(b).low, of(b).high}); };
  const ir::Type& type = program.type(op.results[result]);
  switch (op.kind) {
    case Constant:
      return hull({op.attributes.value.as_int()});
    case Size: {
      const int64_t size = program.type(op.operands[0]).shape[op.attributes.axis];
      return size == ir::kDynamic ? Bounds{0, INT32_MAX} : hull({size});
    }
    case Iota:
      return {0, type.extent(op.attributes.axis) - 1};
    case Broadcast:
    case Transpose:
      return of(op.operands[0]);
    case Shuffle: {
      Bounds all{0, 0};
      for (const ir::Value tile : std::span(op.operands).subspan(1))
        all = hull({all.low, all.high, of(tile).low, of(tile).high});
      return all;
    }
    case Select:
      return either(op.operands[1], op.operands[2]);
    case If:
      return either(op.blocks[0].yields[result], op.blocks[1].yields[result]);
    case For:
      return either(op.operands[2 + result], op.blocks[0].yields[result]);
    case Reduce: {
      const int terms = program.type(op.operands[0]).extent(op.attributes.axis);
      const Bounds each = of(op.operands[0]);
      return op.attributes.reduction == ir::Reduction::Sum ? Bounds{each.low * terms, each.high * terms} : each;
    }
    default:
      if (!ir::is_elementwise(op.kind) || is_float(program.type(op.operands[0]).dtype)) return kUnknown;
      return elementwise(op.kind, type.dtype, of(op.operands.front()), of(op.operands.back()));
  }
}

// A carried value that starts as a constant is supposed to stay so, until a run of this finds that it does not.
class RangeFinder {
 public:
  explicit RangeFinder(const ir::Program& program) : program_(program), changes_(program.types.size()) {}

  std::vector<Range> run() {
    for (const ir::Type& type : program_.types) ranges_.push_back(range_of_type(type));
    while (!visit(program_.body)) continue;
    return std::move(ranges_);
  }

 private:
  // Returns whether all suppositions held.
  bool visit(const ir::Block& block) {
    bool held = true;
    for (const Op& op : block.ops) {
      if (op.kind == For || op.kind == Grid) ranges_[op.blocks[0].arguments[0].id] = range_of_counter(op, ranges_);
      const size_t carried = op.kind == For ? op.results.size() : 0;
      for (size_t i = 0; i < carried; ++i) {
        const ir::Value value = op.blocks[0].arguments[1 + i];
        const Range initial = ranges_[op.operands[2 + i].id];
        ranges_[value.id] = initial.is_point() && !changes_[value.id] ? initial : range_of_type(program_.type(value));
      }
      for (const ir::Block& inner : op.blocks) held &= visit(inner);
      for (size_t i = 0; i < carried; ++i) {
        const ir::Value value = op.blocks[0].arguments[1 + i];
        if (ranges_[op.blocks[0].yields[i].id].within(ranges_[value.id].low, ranges_[value.id].high)) continue;
        changes_[value.id] = true;
        held = false;
      }
      for (int i = 0; i < op.results.size(); ++i) ranges_[op.results[i].id] = range_of_result(program_, op, i, ranges_);
    }
    return held;
  }

  const ir::Program& program_;
  std::vector<Range> ranges_;
  std::vector<bool> changes_;
};

}  // namespace

Range range_of_type(const ir::Type& type) {
  return is_float(type.dtype) ? Range{} : Range{ir::lowest(type.dtype), ir::highest(type.dtype)};
}

Range range_of_counter(const Op& loop_or_grid, const std::vector<Range>& ranges) {
  const bool is_grid = loop_or_grid.kind == Grid;
  const int64_t first = is_grid ? 0 : ranges[loop_or_grid.operands[0].id].low;
  const int64_t end = std::min(ranges[loop_or_grid.operands[is_grid ? 0 : 1].id].high, is_grid ? INT32_MAX : INT64_MAX);
  return {first, end > first ? end - 1 : first};
}

Range range_of_result(const ir::Program& program, const Op& op, int result, const std::vector<Range>& ranges) {
  const ir::Type& type = program.type(op.results[result]);
  const Range all = range_of_type(type);
  if (is_float(type.dtype)) return all;
  const Bounds bounds = bounds_of(program, op, result, ranges);
  if (bounds.low < all.low || bounds.high > all.high) return all;
  return {static_cast<int64_t>(bounds.low), static_cast<int64_t>(bounds.high)};
}

std::vector<Range> value_ranges(const ir::Program& program) { return RangeFinder(program).run(); }

}  // namespace zellige::passes
