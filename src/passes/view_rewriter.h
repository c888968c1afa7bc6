#pragma once

#include <map>
#include <vector>

#include "passes/ranges.h"
#include "passes/rewriter.h"

namespace zellige::passes {

// The base of the passes that remove views. It copies a program so that each scalar and each view that does not depend
// on a grid stands at the top level, once, and it builds the int64 arithmetic of positions.
class ViewRewriter : public Rewriter {
 public:
  explicit ViewRewriter(const ir::Program& source);

 protected:
  // Emits what stands for a memory op whose array or table is a view. `number` counts all memory ops, in program order.
  virtual std::vector<ir::Value> rewrite_access(const ir::Op& op, std::vector<ir::Value> operands, int number) = 0;

  // What is known of a value of the new program.
  struct Facts {
    Range range;
    int64_t factor = 1;  // the value is a multiple of it
    bool is_top_level = false;
    ir::Op definition;  // without results, unless `make` made the value
  };
  const Facts& facts(ir::Value value) { return facts_of(value); }
  // The op that made the array, if it is a view.
  const ir::Op* view_of(ir::Value array);
  ir::Value root_of(ir::Value array);

  ir::Value make(ir::OpKind kind, std::vector<ir::Value> operands, const ir::Type& type,
                 const ir::Attributes& attributes = {});
  ir::Value compute(ir::OpKind kind, std::vector<ir::Value> operands);
  ir::Value constant(int64_t number, DType dtype = DType::I64);
  ir::Value cast(ir::Value value, DType dtype = DType::I64);
  ir::Value multiply_add(ir::Value a, ir::Value b, ir::Value c);
  ir::Value size_of(ir::Value array, int axis);
  ir::Value is_inside(ir::Value position, ir::Value array, int axis);

  // For a ViewReshape: how many axes it makes, and the position in its source that has the row-major number `flat`
  // among the axes that it replaces. Only the first coordinate can be outside. A view that replaces none gives none.
  int axes_made(const ir::Op& reshape) const;
  std::vector<ir::Value> unflatten(const ir::Op& reshape, ir::Value flat);

 private:
  std::vector<ir::Value> rewrite(const ir::Op& op, std::vector<ir::Value> operands) override;
  Facts& facts_of(ir::Value value);
  int64_t factor_of(const ir::Op& op);

  std::vector<Range> source_ranges_, ranges_;
  std::map<ir::Value, Facts> facts_;
  std::map<std::vector<int64_t>, ir::Value> top_level_;
  int accesses_ = 0;
};

}  // namespace zellige::passes
