// What a front end in another language needs of the tile language, beyond language.h. Python's is one.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "zellige/language.h"

namespace zellige::lang {

// An elementwise op by NumPy's name, such as "floor_divide" or "arctan2". Throws TypeError if there is no such op for
// that many operands.
Expr apply(std::string_view name, const std::vector<Expr>& operands);
// Those names. `apply` also takes a few that are no library's: "nearest_exp" and the like, which are rounded correctly
// nearly always, "integer_power", "stop_gradient" and "with_slope_of".
std::vector<std::string> op_names();

// A cast, except that a plain number becomes a capture if a function is being traced.
Expr coerce(const Expr& x, DType dtype);

// What is known of an array only once a kernel's body has run.
struct ArrayUse {
  Ref array;  // a parameter; or scratch, which then becomes a result, after all the parameters
  std::string name;
  std::vector<int64_t> shape;  // its pinned sizes, and kAnySize
  bool is_written = false;
};
Kernel trace_kernel_by_uses(const std::string& name, const std::function<std::vector<ArrayUse>()>& body);

// One side of a `when`. It can be traced ahead, for when what it hands on depends on what the other side does.
class Branch {
 public:
  Branch();
  void extend(const std::function<void()>& body);
  void splice();  // its ops, into the block that is being traced

 private:
  struct Data;
  std::shared_ptr<Data> data_;
};

// The same tile, computed here. A Var holds a tile of three or four axes in this form, and takes one at no cost.
Expr as_carried(const Expr& tile);

// While it lives, loops and branches leave the older Vars alone, and so take no time for them. They must not assign
// one.
class OwnVars {
 public:
  OwnVars();
  OwnVars(const OwnVars&) = delete;
  OwnVars& operator=(const OwnVars&) = delete;
  ~OwnVars();

 private:
  std::vector<Var*>& live_;
  std::vector<Var*> older_;
};

int value_id(const Expr& x);  // equal for one value of the IR
void set_line(int line);      // of the source, for the ops to come

}  // namespace zellige::lang
