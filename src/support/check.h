#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "zellige/errors.h"

namespace zellige {

inline void append_text(std::string& out, std::string_view text) { out += text; }
inline void append_text(std::string& out, char letter) { out += letter; }
void append_text(std::string& out, double number);  // the shortest text that reads back exactly
template <std::integral T>
void append_text(std::string& out, T number) {
  out += std::to_string(number);
}

// Joins strings and numbers, whatever the locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string out;
  (append_text(out, parts), ...);
  return out;
}

template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

[[noreturn]] void fail_internally(const char* file, int line, const std::string& message);

}  // namespace zellige

// For faults that no input should be able to cause.
#define ZL_UNREACHABLE(...) ::zellige::fail_internally(__FILE__, __LINE__, ::zellige::concat(__VA_ARGS__))
#define ZL_ASSERT(condition, ...) ((condition) ? void() : ZL_UNREACHABLE(#condition __VA_OPT__(, ": ", ) __VA_ARGS__))
