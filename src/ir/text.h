#pragma once

#include <string>
#include <string_view>

#include "ir/ir.h"

namespace zellige::ir {

// Values are numbered in order of appearance, so programs that differ only in their ids print alike.
std::string print(const Program& program);
std::string print(const Type& type);

// Reads what `print` writes, and verifies it. Values may have any names (%acc), and `//` starts a comment.
// Throws CompileError with the line.
Program parse(std::string_view text);

}  // namespace zellige::ir
