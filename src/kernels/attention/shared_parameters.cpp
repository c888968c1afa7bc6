#include "attention/shared_parameters.h"

#include <cmath>

#include "attention/repair.h"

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

SequenceBlocks::Entry SharedParameters::enter_sequence(const SequenceBlocks& blocks, std::optional<VisitTables>& visits,
                                                       Work& work) {
  SequenceBlocks::Entry entry = blocks[work.rank];
  sequence = entry.sequence;
  q = entry.queries.of(q);
  for (Ref* array : {&k, &v}) *array = entry.keys.of(*array);
  if (visits) visits->rows = visits->rows.slice(2, entry.first, entry.count);
  work.rank = as_position(work.rank - entry.first);
  return entry;
}

Expr SharedParameters::kv_len(const Expr& b) const {
  return masking::as_length(kv_lens ? minimum(kv_lens->at({b}), k.size(2)) : k.size(2));
}

Expr SharedParameters::is_out_of_range(const Expr& b) const {
  if (variant.is_packed) return false;  // Sequences sees to that
  const Expr faulty = offset.is_out_of_range(b);
  return kv_lens ? faulty | (cast(kv_lens->at({b}), DType::I64) != kv_len(b)) : faulty;
}

std::optional<Ref> SharedParameters::declare_marks() const {
  if (variant.repair == Repair::None) return std::nullopt;
  return attend::declare_marks(variant.is_careful(), {kAnySize, kAnySize});
}

Expr SharedParameters::query_position(const Expr& b, const Expr& h, const Expr& row) const {
  return (query_positions ? as_position(query_positions->at({b, h, row})) : row) + offset.of(sample(b));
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

std::optional<Ref> SharedParameters::positions_if_sorted(const std::string& name) const {
  return variant.looks_up_positions ? std::optional(input(name, DType::I32, {kAnySize, kAnySize, kAnySize}))
                                    : std::nullopt;
}

std::optional<Ref> SharedParameters::vector_of(const std::string& name, std::optional<DType> dtype) {
  return dtype ? std::optional(input(name, *dtype, {kAnySize})) : std::nullopt;
}

std::optional<Captures> SharedParameters::captures_of(const std::optional<FunctionCode>& code) {
  return code ? std::optional(Captures(*code)) : std::nullopt;
}

}  // namespace zellige::attend
