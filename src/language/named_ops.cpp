#include <algorithm>

#include "language/closed_forms.h"
#include "language/extended.h"
#include "language/slopes.h"
#include "zellige/front_end.h"
#include "zellige/support.h"

namespace zellige::lang {
namespace {

template <class... Operands>
struct NamedOp {
  std::string_view name;  // NumPy's, where it has one
  Expr (*apply)(const Operands&...);
};

constexpr NamedOp<Expr> kUnary[] = {{"negative", lang::operator- },
                                     {"invert", lang::operator~},
                                      {"absolute", lang::abs},
                                      {"floor", lang::floor},
                                      {"ceil", lang::ceil},
                                      {"sqrt", lang::sqrt},
                                      {"exp", lang::exp},
                                      {"exp2", lang::exp2},
                                      {"log", lang::log},
                                      {"log2", lang::log2},
                                      {"tanh", lang::tanh},
                                      {"erf", lang::erf},
                                      {"rint", lang::round},
                                      {"trunc", lang::trunc},
                                      {"sign", lang::sign},
                                      {"isnan", lang::isnan},
                                      {"isinf", lang::isinf},
                                      {"isfinite", lang::isfinite},
                                      {"expm1", lang::expm1},
                                      {"log1p", lang::log1p},
                                      {"sigmoid", lang::sigmoid},
                                      {"sin", lang::sin},
                                      {"cos", lang::cos},
                                      {"tan", lang::tan},
                                      {"arcsin", lang::asin},
                                      {"arccos", lang::acos},
                                      {"arctan", lang::atan},
                                      {"sinh", lang::sinh},
                                      {"cosh", lang::cosh},
                                      {"arcsinh", lang::asinh},
                                      {"arccosh", lang::acosh},
                                      {"arctanh", lang::atanh},
                                      {"erfc", lang::erfc},
                                      {"cbrt", lang::cbrt},
                                      {"log10", lang::log10},
                                      {"signbit", lang::signbit}};

constexpr NamedOp<Expr, Expr> kBinary[] = {
    {"add", lang::operator+ },
     {"subtract", lang::operator- },
      {"multiply", lang::operator* }, {"divide", lang::true_div}, {"floor_divide", lang::floor_div},
       {"remainder", lang::operator% }, {"trunc_divide", lang::trunc_div}, {"fmod", lang::trunc_rem},
        {"power", lang::pow},
        {"bitwise_and", lang::operator& },
         {"bitwise_or", lang::operator| },
          {"bitwise_xor", lang::operator^ },
           {"left_shift", lang::operator<< },
            {"right_shift", lang::operator>> },
             {"equal", lang::operator== },
              {"not_equal", lang::operator!= },
               {"less", lang::operator<},
                {"less_equal", lang::operator<= },
                 {"greater", lang::operator> },
                  {"greater_equal", lang::operator>= },
                   {"minimum", lang::minimum},
                   {"maximum", lang::maximum},
                   {"arctan2", lang::atan2},
                   {"hypot", lang::hypot},
                   {"copysign", lang::copysign}};

// These are no library's functions, but what some of those come to.
constexpr NamedOp<Expr> kInnerUnary[] = {
    {"nearest_exp", lang::nearest::exp},     {"nearest_exp2", lang::nearest::exp2},
    {"nearest_expm1", lang::nearest::expm1}, {"nearest_sigmoid", lang::nearest::sigmoid},
    {"nearest_log", lang::nearest::log},     {"nearest_log2", lang::nearest::log2},
    {"stop_gradient", lang::stop_gradient}};
constexpr NamedOp<Expr, Expr> kInnerBinary[] = {{"nearest_power", lang::nearest::pow},
                                                {"integer_power", lang::integer_pow},
                                                {"with_slope_of", lang::with_slope_of}};

template <class Op, size_t Size>
const Op* find_named(const Op (&ops)[Size], std::string_view name) {
  const Op* found = std::ranges::find(ops, name, &Op::name);
  return found == ops + Size ? nullptr : found;
}

}  // namespace

Expr apply(std::string_view name, const std::vector<Expr>& operands) {
  if (operands.size() == 1) {
    if (const auto* op = find_named(kUnary, name)) return op->apply(operands[0]);
    if (const auto* op = find_named(kInnerUnary, name)) return op->apply(operands[0]);
  } else if (operands.size() == 2) {
    if (const auto* op = find_named(kBinary, name)) return op->apply(operands[0], operands[1]);
    if (const auto* op = find_named(kInnerBinary, name)) return op->apply(operands[0], operands[1]);
  } else if (name == "where" && operands.size() == 3) {
    return lang::where(operands[0], operands[1], operands[2]);
  }
  fail<TypeError>(name, " cannot take ", operands.size(), " operands");
}

std::vector<std::string> op_names() {
  std::vector<std::string> names = {"where"};
  for (const auto& op : kUnary) names.emplace_back(op.name);
  for (const auto& op : kBinary) names.emplace_back(op.name);
  return names;
}

}  // namespace zellige::lang
