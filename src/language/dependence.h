#pragma once

#include <map>
#include <set>
#include <vector>

#include "ir/ir.h"

namespace zellige::lang {

// Which values flow into which within a block. What only chooses a branch or counts a loop's steps does not flow.
class Dependence {
 public:
  explicit Dependence(const ir::Block& block);

  void add(ir::Value value, ir::Value source) { sources_[value].push_back(source); }
  // With the value itself.
  std::set<ir::Value> sources_of(ir::Value value) const;
  // Whether an op computes with `source` on the way, and it is not just passed through branches and loops.
  bool is_computed_from(ir::Value value, ir::Value source) const;

 private:
  std::set<ir::Value> computed_;
  std::map<ir::Value, std::vector<ir::Value>> sources_;
};

}  // namespace zellige::lang
