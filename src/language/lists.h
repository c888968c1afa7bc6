// Lists of blocks: the op `listed` (ir/ir.h), which a function keeps whole so that it can be bounded and checked.
#pragma once

#include <cstdint>
#include <vector>

#include "zellige/language.h"

namespace zellige::lang {

inline constexpr int kUnusedEntry = -1, kStrayEntry = -2;
inline constexpr int64_t kNoLength = INT32_MAX;

// The op's operands after its table.
struct ListQuery {
  ListQuery(std::vector<Expr> indices, const Expr& position, const Expr& size, const Expr& length)
      : indices(std::move(indices)), position(position), size(size), length(length) {}
  explicit ListQuery(const std::vector<Expr>& all)
      : ListQuery({all.begin(), all.end() - 3}, all.end()[-3], all.end()[-2], all.end()[-1]) {}

  // In a kernel, as int32: the block that a position lies in, and the one that an entry counts as.
  Expr block_of(const Expr& at) const;
  Expr meaning_of(const Expr& entry) const;

  std::vector<Expr> indices;
  Expr position, size, length;
};

// In a function it is the op. In a kernel it is a loop over the list, and the query may have tiles.
Expr is_listed(const Ref& table, const ListQuery& query);

}  // namespace zellige::lang
