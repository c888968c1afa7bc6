#include "recurrent/parameters.h"

#include <algorithm>

#include "zellige/signature.h"
#include "zellige/support.h"

namespace zellige::recurrent {

using namespace lang;

Parameters::Parameters(const Signature& signature) : signature_(signature) {
  for (const auto& [role, own_name, dtype, rank] : signature) {
    const std::string name = concat(role == Role::Cotangent || role == Role::Gradient ? "d_" : "", own_name);
    const std::vector<int64_t> shape(rank, kAnySize);
    if (role == Role::Number) {
      values_.emplace_back(parameter(name, dtype));
    } else {
      const bool is_written = role == Role::Result || role == Role::Gradient;
      values_.emplace_back(is_written ? output(name, dtype, shape) : input(name, dtype, shape));
    }
  }
}

size_t Parameters::place_of(Role role, std::string_view name) const {
  const auto matches = [&](const Parameter& each) { return each.role == role && each.name == name; };
  return std::ranges::find_if(signature_, matches) - signature_.begin();
}

bool Parameters::has(std::string_view name, Role role) const { return place_of(role, name) < signature_.size(); }

const Ref& Parameters::array(Role role, std::string_view name) const {
  return std::get<Ref>(values_.at(place_of(role, name)));
}

const Expr& Parameters::number(std::string_view name) const {
  return std::get<Expr>(values_.at(place_of(Role::Number, name)));
}

}  // namespace zellige::recurrent
