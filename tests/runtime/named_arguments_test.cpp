#include "zellige/named_arguments.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <utility>

#include "zellige/signature.h"

namespace zellige::test::named_arguments_test {
namespace {

using namespace lang;
using enum DType;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Writes its four numbers as the digits of one.
Kernel digits_kernel() {
  return trace_kernel("digits", [] {
    const Expr a = parameter("a", I64), second = parameter(I64);
    const Ref out = output("out", I64, {1});
    const Expr c = parameter("c", I64), fourth = parameter(I64);
    grid(1, [&](const Expr&) { out.set({0}, ((a * 10 + second) * 10 + c) * 10 + fourth); });
  });
}

TEST(NamedArguments, MayComeInAnyOrder) {
  const Kernel kernel = digits_kernel();
  std::string order = "acouu";
  do {
    int64_t written = 0, next_unnamed = 2;
    NamedArguments arguments;
    arguments.add("absent", std::optional<ArrayView>());
    for (const char which : order) {
      if (which == 'a') arguments.add("a", int64_t{1});
      if (which == 'c') arguments.add("c", std::optional<int64_t>(3));
      if (which == 'o') arguments.add("out", ArrayView(&written, I64, {1}));
      if (which == 'u') arguments.add_unnamed(std::vector<Argument>{std::exchange(next_unnamed, 4)});
    }
    kernel.interpret(arguments.line_up(kernel));
    EXPECT_EQ(written, 1234) << order;
  } while (std::ranges::next_permutation(order).found);
}

TEST(NamedArguments, OneMissingOrLeftOverIsRefusedByName) {
  const Kernel kernel = digits_kernel();
  const int64_t one = 1;
  const auto expect_refusal = [&](NamedArguments arguments, const std::string& message) {
    EXPECT_THAT([&] { arguments.line_up(kernel); }, ThrowsMessage<std::exception>(HasSubstr(message)));
  };
  NamedArguments arguments;
  expect_refusal(arguments, "[digits] needs an argument `a`");
  expect_refusal(arguments.add("a", one).add("out", one).add("c", one).add("", one), "needs an argument with no name");
  arguments.add("", one);
  expect_refusal(NamedArguments(arguments).add("d", one), "no parameter left for an argument `d`");
  expect_refusal(NamedArguments(arguments).add("a", one), "no parameter left for an argument `a`");
  expect_refusal(NamedArguments(arguments).add("", one), "no parameter left for an argument with no name");
}

}  // namespace
}  // namespace zellige::test::named_arguments_test
