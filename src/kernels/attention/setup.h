#pragma once

#include <optional>
#include <vector>

#include "attention/problem.h"
#include "attention/variant.h"
#include "masks/planner.h"
#include "zellige/named_arguments.h"

namespace zellige::attend {

// What a call of either pass starts with: the mask planned for each block shape, the variant chosen, and the arguments
// of SharedParameters. It keeps alive whatever they point to.
class Setup {
 public:
  Setup(const Problem& problem, const std::vector<masking::BlockShape>& shapes, int64_t bit_pool_bytes);

  // Adds the arguments of a VisitTables for each shape. They have no names, and follow all others that have none.
  void add_visits();

  bool visits_differ_by_head() const { return !visits_.empty() && visits_[0]->rows.shape[1] > 1; }
  // Of the first shape, over all rows; so no row has more.
  int64_t visit_count() const { return visits_[0]->starts.size(); }

  std::vector<Array> sequence_blocks;  // for each shape, if the call is packed
  Variant variant;
  NamedArguments arguments{24};

 private:
  void plan(const Problem& problem, const masking::MaskData& mask, const std::vector<masking::BlockShape>& shapes,
            int64_t bit_pool_bytes);

  int64_t batch_, heads_;
  std::optional<lang::Function> score_, inline_mask_;  // with their tables on the device
  std::vector<std::shared_ptr<const masking::Visits>> visits_;
  std::optional<Reading> reading_;
};

}  // namespace zellige::attend
