// Small helpers for an op's host code. Their names are common ones, so zellige.h leaves this header out.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "zellige/errors.h"

namespace zellige {

// Sizes in whole units. Neither size nor unit may be negative.
constexpr auto ceil_div(std::integral auto size, std::integral auto unit) { return (size + unit - 1) / unit; }
constexpr auto round_up(std::integral auto size, std::integral auto unit) { return ceil_div(size, unit) * unit; }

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

// Throws an error whose message is those parts.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace zellige
