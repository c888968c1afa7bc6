// How each of a function's reads of a table can be bounded, and so which summaries of its tables that takes.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <vector>

#include "language/function_reads.h"

namespace zellige::lang::intervals {

struct Summary {
  enum class Kind : uint8_t { Extremes, Values, Lists };  // the last two are ValueIndexes
  Kind kind;
  int place;  // of the table, among the captures
  int axis;

  auto operator<=>(const Summary&) const = default;
};

class Reads : public FunctionReads {
 public:
  Reads(const Function& function, const std::vector<int>& varying, const std::vector<int>& wide);

  bool varies(ir::Value value) const { return sources_[value.id].varies; }
  bool is_wide(ir::Value value) const { return sources_[value.id].is_wide; }
  static std::span<const ir::Value> indices_of(const ir::Op& read) {
    return std::span(read.operands).subspan(1, count_indices(read));
  }
  std::vector<bool> varying_indices(const ir::Op& read) const;

  std::set<Summary> summaries() const;
  // Whether any read can tell where its next match is.
  bool can_look_ahead() const { return can_look_ahead_; }

  // Whether many positions may share an entry, as in `keep[i // 64, j // 64]`.
  bool may_read_few_entries(const ir::Op& gather) const;
  std::optional<Summary> extremes_for(const ir::Op& gather) const;
  // For a `listed` that chooses its list by a wide value, and seeks a narrow one.
  std::optional<Summary> index_for(const ir::Op& listed) const;

  // A test of whether two entries are equal, of which one is read at a wide index: `ids[i] == ids[j]`.
  struct Match {
    const ir::Op *sought, *among;
    int sought_axis;
    Summary index;  // of the table that it is sought among
  };
  std::optional<Match> match_of(const ir::Op& op) const;

 private:
  struct Sources {
    bool varies = false, is_wide = false;
    bool is_coarse = false;  // it varies by way of a quotient, a float or a table
  };

  std::optional<Summary> along_one_axis(Summary::Kind kind, const ir::Op& read) const;
  const ir::Op* gather_behind(ir::Value value) const;

  std::vector<Sources> sources_;
  bool can_look_ahead_ = false;
};

}  // namespace zellige::lang::intervals
