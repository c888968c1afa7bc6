#pragma once

#include <string>

#include "zellige/support.h"

namespace zellige {

[[noreturn]] void fail_internally(const char* file, int line, const std::string& message);

}  // namespace zellige

// For faults that no input should be able to cause.
#define ZL_UNREACHABLE(...) ::zellige::fail_internally(__FILE__, __LINE__, ::zellige::concat(__VA_ARGS__))
#define ZL_ASSERT(condition, ...) ((condition) ? void() : ZL_UNREACHABLE(#condition __VA_OPT__(, ": ", ) __VA_ARGS__))
