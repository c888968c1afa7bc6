// A recurrent kernel's parameters. The host lists what a call has, and the kernel looks them up by name.
#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "zellige/language.h"

namespace zellige::recurrent {

enum class Role : uint8_t { Input, Number, Result, Cotangent, Gradient };

struct Parameter {
  bool operator==(const Parameter&) const = default;

  Role role;
  std::string_view name;  // a literal, since the cache of kernels keeps it
  DType dtype;
  int rank;
};

using Signature = std::vector<Parameter>;

// Declares them, in order.
class Parameters {
 public:
  explicit Parameters(const Signature& signature);

  bool has(std::string_view name, Role role = Role::Input) const;
  const lang::Ref& operator[](std::string_view name) const { return array(Role::Input, name); }
  const lang::Ref& result(std::string_view name) const { return array(Role::Result, name); }
  const lang::Ref& cotangent(std::string_view name) const { return array(Role::Cotangent, name); }
  const lang::Ref& gradient(std::string_view name) const { return array(Role::Gradient, name); }
  const lang::Expr& number(std::string_view name) const;

 private:
  size_t place_of(Role role, std::string_view name) const;
  const lang::Ref& array(Role role, std::string_view name) const;

  Signature signature_;
  std::vector<std::variant<lang::Ref, lang::Expr>> values_;
};

}  // namespace zellige::recurrent
