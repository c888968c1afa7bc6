// What a front end in another language needs of the tile language, beyond language.h. Python's is one.
#pragma once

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

}  // namespace zellige::lang
