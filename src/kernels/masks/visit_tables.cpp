#include "masks/visit_tables.h"

#include <bit>

#include "masks/positions.h"

namespace zellige::masking {

using namespace lang;

VisitTables::Row VisitTables::row(const Expr& b, const Expr& h, const Expr& rank) const {
  const auto field = [&](int which) { return rows.at({b, h, rank, which}); };
  return {as_position(field(kRowStart)), field(kFirstVisit) & (INT32_MAX >> 1), as_position(field(kVisitCount))};
}

// A binary search.
Expr VisitTables::visits_before(const Row& row, const Expr& end) const {
  const int steps = std::bit_width(static_cast<uint64_t>(kMaxLength / shape.inner()));
  Var kept(constant(0, DType::I32));
  loop(0, steps, [&](const Expr& step) {
    const Expr more = kept + ((1 << (steps - 1)) >> cast(step, DType::I32));
    kept = where((more <= row.count) & (starts.at({row.first_visit + more - 1}) < end), more, kept);
  });
  return as_position(kept);
}

std::vector<Expr> VisitTables::words_of(const Expr& tile) const {
  std::vector<Expr> words;
  words.reserve(shape.words());
  for (int word = 0; word < shape.words(); ++word)
    words.push_back(whole(bits.load({tile, lang::rows(word * shape.outer(), shape.outer())})));
  return words;
}

std::vector<Expr> VisitTables::words_of(const Expr& tile, const Expr& positions) const {
  std::vector<Expr> words;
  words.reserve(shape.words());
  for (int word = 0; word < shape.words(); ++word) words.push_back(bits.at({tile, word * shape.outer() + positions}));
  return words;
}

}  // namespace zellige::masking
