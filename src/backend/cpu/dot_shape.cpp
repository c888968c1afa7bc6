#include "backend/cpu/dot_shape.h"

#include <algorithm>
#include <numeric>

namespace zellige::cpu {
namespace {

constexpr int kMaxRows = 8;  // each may need a general register for its address
constexpr int kMinSums = 9;  // eight would only just cover the latency of the multipliers
// Past this, the left operand or a walk down the result no longer fits the first-level cache.
constexpr int kMaxSideByPanels = 128;

// Half cycles for one trip, on a core with two multipliers and two load ports.
double cost_of_trip(int rows, int vectors) {
  const int products = rows * vectors, loads = rows + vectors;
  return products == 0 ? 0 : std::max({products, loads, kMinSums}) + 0.25 * loads;
}

double cost_of_dot(const Layout& result, int depth, RegisterTile tile) {
  const auto cost_of_panel = [&](int vectors) {
    const int full_tiles = result.rows / tile.rows;
    return full_tiles * cost_of_trip(tile.rows, vectors) + cost_of_trip(result.rows % tile.rows, vectors);
  };
  const int full_panels = result.vectors() / tile.vectors;
  const double cost = full_panels * cost_of_panel(tile.vectors) + cost_of_panel(result.vectors() % tile.vectors);
  // Saving loads from the first-level cache is not worth compiling a second tile for the last rows or vectors.
  const bool is_near = std::max(result.rows, result.cols) <= kMaxSideByPanels &&
                       int64_t{depth} * tile.vectors * result.lanes <= kMaxElementsWithoutPacking / 2;
  const bool is_even = result.rows % tile.rows == 0 && result.vectors() % tile.vectors == 0;
  return is_near && is_even ? 0.98 * cost : cost;
}

RegisterTile choose_register_tile(const Layout& result, int depth, const Target& target, bool is_narrow) {
  // LLVM starts a product instruction's loads early, and spills unless it has room.
  const int registers = is_narrow ? target.registers - target.registers / 16 : target.registers;
  RegisterTile best;
  for (int rows = 1; rows <= std::min(kMaxRows, result.rows); ++rows) {
    // The sums, a row of the right operand and one broadcast element must all fit.
    for (int vectors = 1; vectors <= result.vectors() && (rows + 1) * vectors + 1 <= registers; ++vectors) {
      if (cost_of_dot(result, depth, {rows, vectors}) < cost_of_dot(result, depth, best)) best = {rows, vectors};
    }
  }
  return best;
}

}  // namespace

DotShape::DotShape(const ir::Type& type, int depth, const Target& target, bool is_narrow)
    : result(type, target), depth(depth), tile(choose_register_tile(result, depth, target, is_narrow)) {}

DotShape::DotShape(const ir::Program& program, const ir::Op& dot, const Target& target)
    : DotShape(program.type(dot.result()), depth_of(program, dot), target, dot.attributes.span > 0) {}

int depth_of(const ir::Program& program, const ir::Op& dot) {
  if (dot.attributes.span > 0) return dot.attributes.span;
  return program.type(dot.operands[0]).extent(dot.attributes.transpose_a ? 0 : 1);
}

RegisterTile DotShape::narrower_tile(int vectors) const {
  return {tile.rows * vectors >= kMaxRows ? tile.rows : std::min(kMaxRows, result.rows), vectors};
}

int DotShape::row_granule() const { return std::lcm(tile.rows, narrower_tile(1).rows); }

ir::Type DotShape::packed_type() const {
  return ir::Type::tile(DType::F32, int64_t{panels()} * rows_in_panel(depth), panel_cols());
}

bool DotShape::goes_by_bands() const { return std::max(result.rows, result.cols) > kMaxSideByPanels; }

}  // namespace zellige::cpu
