#include "attention/shared_parameters.h"

#include <cmath>

namespace zellige::attend {

using namespace lang;
using masking::as_position;

namespace {

std::vector<Index> tile_in(const Ref& array, const TokenBlock& block, int width) {
  std::vector<Index> place{block.b, block.h, block.tokens};
  if (array.rank() == 4) place.push_back(cols(0, width));
  return place;
}

// Padding is put outside the array.
std::vector<Expr> elements_in(const Ref& array, const TokenBlock& block, int width) {
  const Index& tokens = block.tokens;
  const Expr number = row_indices(tokens.size), left = block.positions->size(2) - tokens.start;
  const Expr is_live = number < (tokens.valid ? minimum(left, *tokens.valid) : left);
  const Expr position = whole(block.positions->load({block.b, block.h, tokens}));
  std::vector<Expr> place{block.b, block.h, where(is_live, position, -1)};
  if (array.rank() == 4) place.push_back(col_indices(width));
  return place;
}

}  // namespace

Expr TokenBlock::load(const Ref& array, int width) const {
  return positions ? array.at(elements_in(array, *this, width)) : whole(array.load(tile_in(array, *this, width)));
}

void TokenBlock::store(const Ref& array, const Expr& tile) const {
  if (positions) return array.set(elements_in(array, *this, tile.cols()), tile);
  array.store(tile_in(array, *this, tile.cols()), tile);
}

std::optional<VisitTables> SharedParameters::tables_for(masking::BlockShape shape) const {
  return variant.has_visits ? std::optional(VisitTables{shape}) : std::nullopt;
}

Expr SharedParameters::kv_len(const Expr& b) const {
  return masking::as_length(kv_lens ? minimum(kv_lens->at({b}), k.size(2)) : k.size(2));
}

Expr SharedParameters::is_out_of_range(const Expr& b) const {
  const Expr faulty = offset.is_out_of_range(b);
  return kv_lens ? faulty | (cast(kv_lens->at({b}), DType::I64) != kv_len(b)) : faulty;
}

std::optional<Ref> SharedParameters::declare_marks() const {
  if (variant.repair == Repair::None) return std::nullopt;
  return (variant.is_careful() ? input : output)(DType::Bool, {kAnySize, kAnySize});
}

Expr SharedParameters::query_position(const Expr& b, const Expr& h, const Expr& row) const {
  return (query_positions ? as_position(query_positions->at({b, h, row})) : row) + offset.of(b);
}

Expr SharedParameters::key_position(const Expr& b, const Expr& kv_head, const Expr& row) const {
  return key_positions ? as_position(key_positions->at({b, kv_head, row})) : row;
}

// One that adds a bias of -inf does so too, though it gives NaN for a score that is NaN or +inf.
Expr SharedParameters::score_hides(std::vector<Expr> arguments, const Expr& result) const {
  Expr hides_any_score = !isfinite(arguments[0]);
  for (const double extreme : {-0x1p60, 0x1p60}) {
    arguments[0] = extreme;
    hides_any_score = hides_any_score & ((*score)(arguments) == -INFINITY);
  }
  return (result == -INFINITY) | hides_any_score;
}

std::optional<Ref> SharedParameters::positions_if_sorted() const {
  return variant.looks_up_positions ? std::optional(input(DType::I32, {kAnySize, kAnySize, kAnySize})) : std::nullopt;
}

std::optional<Ref> SharedParameters::vector_of(std::optional<DType> dtype) {
  return dtype ? std::optional(input(*dtype, {kAnySize})) : std::nullopt;
}

std::optional<Captures> SharedParameters::captures_of(const std::optional<FunctionCode>& code) {
  return code ? std::optional(Captures(*code)) : std::nullopt;
}

// The runtime bounds a grid, so 32 bits suffice.
Work choose_work(const Expr& wide_index, const Ref& array, const Expr& wide_blocks, int together, int packed) {
  const auto narrow = [](const Expr& x) { return cast(x, DType::I32); };
  const Expr index = narrow(wide_index), blocks = narrow(wide_blocks), heads = trunc_div(narrow(array.size(1)), packed);
  const Expr first_plane = trunc_div(trunc_div(index, blocks), together) * together;
  const Expr planes = clamp(narrow(array.size(0)) * heads - first_plane, 1, together);
  const Expr place = index - first_plane * blocks;
  const Expr plane = (first_plane + trunc_rem(place, planes)) & INT32_MAX;
  return {trunc_div(plane, heads), trunc_rem(plane, heads) * packed, as_position(trunc_div(place, planes))};
}

}  // namespace zellige::attend
