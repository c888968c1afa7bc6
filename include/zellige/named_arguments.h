// Arguments for a kernel whose parameters have names (signature.h), for an op's host code:
//
//   NamedArguments arguments;
//   arguments.add("x", x).add("bias", optional_bias).add("eps", 1e-5);
//   kernel(arguments.line_up(kernel), stream);
//
// The names are hashed when the op is compiled, so a call compares only integers.
#pragma once

#include <concepts>
#include <optional>
#include <vector>

#include "zellige/kernel.h"

namespace zellige {

// FNV-1a. The empty name is that of a parameter with none.
constexpr uint64_t hash_of_name(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char letter : name) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001B3;
  return hash;
}

class NamedArguments {
 public:
  struct Name {
    consteval Name(const char* text) : text(text), hash(hash_of_name(text)) {}

    const char* text;
    uint64_t hash;
  };

  explicit NamedArguments(size_t expected = 6) {
    names_.reserve(expected);
    values_.reserve(expected);
  }

  template <std::convertible_to<Argument> Value>
  NamedArguments& add(Name name, const Value& value) {
    names_.push_back(name);
    values_.emplace_back(value);
    return *this;
  }
  // One that is absent is left out.
  template <class Value>
  NamedArguments& add(Name name, const std::optional<Value>& value) {
    return value ? add(name, *value) : *this;
  }
  // For lists, such as a function's captures. They go to the parameters that have no name, in order, as
  // does one that is added under the name "".
  NamedArguments& add_unnamed(Arguments values) {
    for (const Argument& value : values) add("", value);
    return *this;
  }

  // Puts them in the kernel's order, and gives them. Throws unless each parameter has exactly one.
  Arguments line_up(const Kernel& kernel);
  // In the order of the last `line_up`.
  Arguments values() const { return values_; }

 private:
  std::vector<Name> names_;
  std::vector<Argument> values_;
};

}  // namespace zellige
