// The sizes that views are made of. They are checked before any grid runs, even when they are written inside one.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "language/tracer.h"

namespace zellige::lang {

// Gives equal computations of a scalar one value: a constant if it can be, else at the top level if it can be.
class ViewSizes {
 public:
  Expr settle(const Expr& size);
  std::vector<Expr> shape_of(const Ref& array);

  bool is_known_at_launch(const Expr& size) { return is_top_level(tracer_.value_of(settle(size))); }

  // These take settled values.
  std::optional<int64_t> known(const Expr& x) const;
  bool same(const Expr& a, const Expr& b) const { return tracer_.value_of(a) == tracer_.value_of(b); }

  // Refuses now if the condition is known to fail, or else at launch. Each {} in the message stands for a number.
  void require(const Expr& condition, const std::string& message, const std::vector<Expr>& numbers);

 private:
  ir::Value settle(ir::Value value);
  ir::Value settle_size(ir::Value array, int axis);
  ir::Value settle_op(ir::Op op);
  bool is_top_level(ir::Value value) const;

  Tracer& tracer_ = Tracer::current();
  std::map<ir::Value, ir::Value> settled_;
  std::map<std::vector<int>, ir::Value> computed_;
};

}  // namespace zellige::lang
