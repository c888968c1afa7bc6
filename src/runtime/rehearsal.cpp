#include "runtime/rehearsal.h"

#include <sstream>

#include "support/system.h"

namespace zellige::runtime {

const Rehearsal* rehearsal() {
  static const Rehearsal* const setting = []() -> const Rehearsal* {
    std::istringstream words(environment("ZELLIGE_REHEARSAL"));
    Rehearsal read;
    words >> read.threads;
    for (std::string target; words >> target;) read.targets.emplace_back(target);
    return read.targets.empty() ? nullptr : new Rehearsal(std::move(read));
  }();
  return setting;
}

}  // namespace zellige::runtime

bool zellige::is_precompiling() { return runtime::rehearsal() != nullptr; }
