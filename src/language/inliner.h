#pragma once

#include <map>
#include <variant>
#include <vector>

#include "language/tracer.h"

namespace zellige::lang {

using Captured = std::variant<Ref, Expr>;

// Repeats a function's ops in the current trace.
class Inliner {
 public:
  Inliner(const Function& function, const std::vector<Captured>& captures, const std::vector<Expr>& arguments);

  void run(const ir::Op& op) { run(op, operands_of(op)); }
  void run(const ir::Op& op, std::vector<Expr> operands);  // in place of its own
  Expr run_all();
  // From now on, a read beyond a table gives its nearest entry, and not zero.
  void clamp_reads() { clamps_reads_ = true; }
  void set(ir::Value value, const Expr& given) { values_[value.id] = given; }

  const Expr& expr(ir::Value value) const { return std::get<Expr>(values_[value.id]); }
  const Ref& ref(ir::Value value) const { return std::get<Ref>(values_[value.id]); }
  std::vector<Expr> operands_of(const ir::Op& op) const;  // less any array

 private:
  const ir::Program& program_;
  std::vector<Captured> values_;
  bool clamps_reads_ = false;
};

// Makes the function that is being traced capture what `function` does.
std::vector<Captured> capture_all(const Function& function);

// Inlines into the function being traced just what one of `function`'s values needs. Those in `known` are taken as
// given.
Expr inline_value(const Function& function, const std::vector<Expr>& arguments, ir::Value wanted,
                  const std::map<ir::Value, Expr>& known = {});

}  // namespace zellige::lang
