#include "zellige/named_arguments.h"

#include <algorithm>

#include "ir/ir.h"
#include "runtime/kernel_access.h"
#include "support/check.h"

namespace zellige {
namespace {

template <class T>
void move_up(std::vector<T>& items, size_t from, size_t to) {
  const T item = items[from];
  std::move_backward(items.data() + to, items.data() + from, items.data() + from + 1);
  items[to] = item;
}

std::string describe_argument(std::string_view name) {
  return name.empty() ? "an argument with no name" : concat("an argument `", name, "`");
}

}  // namespace

Arguments NamedArguments::line_up(const Kernel& kernel) {
  const ir::Program& program = runtime::KernelAccess::program_of(kernel);
  const std::vector<uint64_t>& wanted = runtime::KernelAccess::name_hashes_of(kernel);
  for (size_t place = 0; place < wanted.size(); ++place) {
    size_t found = place;
    while (found < names_.size() && names_[found].hash != wanted[place]) ++found;
    if (found == names_.size())
      fail("[", program.name, "] needs ",
           describe_argument(place < program.signature.size() ? program.signature[place].name : ""));
    if (found == place) continue;
    move_up(names_, found, place);
    move_up(values_, found, place);
  }
  if (names_.size() > wanted.size())
    fail("[", program.name, "] has no parameter left for ", describe_argument(names_[wanted.size()].text));
  return values_;
}

}  // namespace zellige
