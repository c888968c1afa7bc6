#include <algorithm>
#include <numeric>
#include <optional>

#include "backend/cpu/prepare.h"
#include "ir/shuffles.h"
#include "ir/verify.h"
#include "passes/ranges.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

constexpr int kMaxDepth = 8;                     // of the ops that make an index
constexpr int kMaxSpread = 4;                    // elements loaded for each that is gathered
constexpr int64_t kMaxOffset = 1 << 30;          // as a magnitude; also of a factor
constexpr int64_t kMaxIndex = int64_t{1} << 60;  // so that no sum of them wraps

// A vector of indices as `start + offsets`.
struct Run {
  Value start;         // an int64 scalar
  int64_t factor = 1;  // of the start; 0 if that is 0
  std::vector<int64_t> offsets;
  Value tile;  // the offsets, as int32
};

class GatherRewriter {
 public:
  GatherRewriter(ir::Program& grid, const ir::Program& source) : grid_(grid), source_(source) {}

  // The ops that stand for a gather, or none if it stays.
  std::vector<Op> rewrite(const Op& gather) {
    const size_t values = grid_.types.size();
    ops_.clear();
    if (grid_.type(gather.result()).is_tile() && try_to_load(gather)) return ops_;
    grid_.types.resize(values);
    return {};
  }

 private:
  Value number(int64_t value, DType dtype = DType::I64) {
    return append(grid_, ops_, {Constant, {}, {}, {.value = ir::Scalar::from_int(value)}}, Type::scalar(dtype));
  }
  Value cast(Value value, DType dtype) {
    return append(grid_, ops_, {Cast, {value}}, grid_.type(value).with_dtype(dtype));
  }
  Value binary(ir::OpKind kind, Value a, Value b) {
    const std::vector operands{a, b};
    return append(grid_, ops_, {kind, operands}, ir::elementwise_type(grid_, kind, operands));
  }

  bool cannot_wrap(Value value) const {
    const passes::Range range = ranges_[value.id], all = passes::range_of_type(source_.type(value));
    return range.within(-kMaxIndex, kMaxIndex) && (range.low > all.low || range.high < all.high);
  }

  // What an op multiplies or divides its first operand by, if that is a small positive constant.
  std::optional<int64_t> scale_of(const Op& op) const {
    const passes::Range range = ranges_[op.operands[1].id];
    const bool shifts = op.kind == Shl || op.kind == Shr;
    if (!range.is_point() || !range.within(shifts ? 0 : 1, shifts ? 30 : kMaxOffset)) return {};
    return shifts ? int64_t{1} << range.low : range.low;
  }

  int64_t factor_of(Value scalar, int depth) const {
    const passes::Range range = ranges_[scalar.id];
    if (range.is_point()) return range.within(-kMaxOffset, kMaxOffset) ? std::abs(range.low) : 1;
    const Op* op = definitions_[scalar.id];
    if (op == nullptr || depth == 0 || !is_elementwise(op->kind) || !cannot_wrap(scalar)) return 1;
    const auto of = [&](int operand) { return factor_of(op->operands[operand], depth - 1); };
    if (op->kind == Add || op->kind == Sub) return std::gcd(of(0), of(1));
    if (op->kind == Cast) return is_integer(source_.type(op->operands[0]).dtype) ? of(0) : 1;
    const int64_t product = op->kind == Mul ? of(0) * of(1) : op->kind == Shl ? of(0) * scale_of(*op).value_or(1) : 1;
    return product <= kMaxOffset ? product : 1;
  }

  std::optional<Run> run_of(Value value, int depth) {
    const Type& type = source_.type(value);
    if (!is_integer(type.dtype) || depth == 0 || std::min(type.rows(), type.cols()) > 1) return {};
    std::optional<Run> run;
    if (type.is_scalar()) {
      run = {cast(value, DType::I64), factor_of(value, kMaxDepth), {0}, number(0, DType::I32)};
    } else if (auto known = ir::known_elements(
                   source_, [&](Value each) { return definitions_[each.id]; }, value)) {
      run = {number(0), 0, std::move(*known), cast(value, DType::I32)};
    } else if (const Op* op = definitions_[value.id]; op != nullptr && is_elementwise(op->kind) && cannot_wrap(value)) {
      run = run_of(*op, depth - 1);
    }
    const auto is_small = [](int64_t offset) { return offset >= -kMaxOffset && offset <= kMaxOffset; };
    return run && std::ranges::all_of(run->offsets, is_small) ? run : std::nullopt;
  }

  std::optional<Run> run_of(const Op& op, int depth) {
    std::optional<Run> run = run_of(op.operands[0], depth);
    if (!run || op.kind == Cast) return run;
    if (op.kind == Add || op.kind == Sub) {
      const std::optional<Run> other = run_of(op.operands[1], depth);
      if (!other) return {};
      std::vector<int64_t> offsets(std::max(run->offsets.size(), other->offsets.size()));
      for (size_t i = 0; i < offsets.size(); ++i) {
        const int64_t term = other->offsets[i % other->offsets.size()];
        offsets[i] = run->offsets[i % run->offsets.size()] + (op.kind == Add ? term : -term);
      }
      return Run{binary(op.kind, run->start, other->start), std::gcd(run->factor, other->factor), std::move(offsets),
                 binary(op.kind, run->tile, other->tile)};
    }
    const bool divides =
        op.kind == Shr || op.kind == FloorDiv || (op.kind == TruncDiv && ranges_[op.operands[0].id].low >= 0);
    const std::optional<int64_t> scale = divides || op.kind == Mul || op.kind == Shl ? scale_of(op) : std::nullopt;
    if (!scale || (divides && run->factor % *scale != 0)) return {};
    for (int64_t& offset : run->offsets) offset = divides ? offset / *scale - (offset % *scale < 0) : offset * *scale;
    const int64_t factor = divides ? run->factor / *scale : run->factor * *scale;
    const auto scaled = [&](Value value) {
      const DType dtype = grid_.type(value).dtype;
      return op.kind == Shr ? binary(Shr, value, number(ranges_[op.operands[1].id].low, dtype))
                            : binary(divides ? FloorDiv : Mul, value, number(*scale, dtype));
    };
    return Run{scaled(run->start), factor <= kMaxOffset ? factor : 1, std::move(run->offsets), scaled(run->tile)};
  }

  // A gather of consecutive elements is as fast as it is.
  bool try_to_load(const Op& gather) {
    if (ranges_.empty()) {
      ranges_ = passes::value_ranges(source_);
      definitions_ = ir::definitions(source_);
    }
    const ir::ElementAccess access(gather);
    const Type& result = source_.type(gather.result());
    Op load{Load, {access.array}, {}, {}, {}, gather.line};
    Type loaded = result;
    Value indices[2];
    for (int axis = 0; axis < access.indices.size(); ++axis) {
      const Value index = access.indices[axis];
      load.operands.push_back(index);
      if (source_.type(index).is_scalar()) continue;
      const int side = source_.type(index).rows() > 1 ? 0 : 1, count = result.extent(side);
      int& taken = side == 0 ? load.attributes.row_axis : load.attributes.col_axis;
      const std::optional<Run> run = run_of(index, kMaxDepth);
      if (!run || taken != ir::kNoAxis || count == 1 || run->offsets.size() != count) return false;
      const auto [least, most] = std::ranges::minmax(run->offsets);
      if (most - least >= int64_t{kMaxSpread} * count) return false;
      taken = axis;
      loaded.shape[side] = most - least + 1;
      load.operands.back() = binary(Add, run->start, number(least));
      const auto skips = [](int64_t a, int64_t b) { return b != a + 1; };
      if (std::ranges::adjacent_find(run->offsets, skips) != run->offsets.end())
        indices[side] = binary(Sub, run->tile, number(least, DType::I32));
    }
    const int unit_axis = source_.type(access.array).unit_axis;
    const bool is_dense = load.attributes.row_axis == unit_axis || load.attributes.col_axis == unit_axis;
    const int64_t most = std::max(loaded.shape[0], result.shape[0]) * std::max(loaded.shape[1], result.shape[1]);
    if ((!indices[0] && !indices[1]) || unit_axis == ir::kNoAxis || !is_dense || most > ir::kMaxTileElements)
      return false;

    load.operands.insert(load.operands.end(), {number(loaded.rows()), number(loaded.cols())});
    Value tile = append(grid_, ops_, std::move(load), loaded);
    for (const int side : {0, 1}) {
      loaded.shape[side] = result.shape[side];
      if (indices[side])
        tile = append(grid_, ops_, {Shuffle, {indices[side], tile}, {}, {.axis = side}, {}, gather.line}, loaded);
    }
    return true;
  }

  ir::Program& grid_;
  const ir::Program& source_;
  std::vector<passes::Range> ranges_;  // these two are of the source, and are found at the first gather
  std::vector<const Op*> definitions_;
  std::vector<Op> ops_;  // that would replace the gather at hand
};

}  // namespace

void load_compact_gathers(ir::Program& grid, const ir::Program& source) {
  GatherRewriter rewriter(grid, source);
  for_each_block_with(Gather, grid.body, [&](ir::Block& block) {
    replace_ops(block, Gather, [&](const Op& gather) { return rewriter.rewrite(gather); });
  });
}

}  // namespace zellige::cpu
