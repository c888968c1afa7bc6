// Writes short random programs into a folder, for the fuzzer to start from.
#include <fstream>
#include <string>

#include "ir/text.h"
#include "random/generator.h"
#include "support/check.h"

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape)
  using namespace zellige;
  constexpr size_t kLongest = 4000;
  if (count != 2) return 2;
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    const std::string text = ir::print(test::Generator::generate(seed).program);
    if (text.size() <= kLongest && !(std::ofstream(concat(arguments[1], "/seed", seed)) << text)) return 1;
  }
  return 0;
}
