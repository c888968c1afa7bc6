#include "backend/interpreter/audit.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "ir/evaluate.h"
#include "support/check.h"

namespace zellige::interpreter {
namespace {

// Such as "[2, 0]".
std::string position_of(const ArrayView& array, int64_t number) {
  std::string text;
  for (int axis = array.rank; axis-- > 0; number /= array.shape[axis])
    text = concat(number % array.shape[axis], text.empty() ? "" : ", ", text);
  return concat("[", text, "]");
}

// Of the element with that number, in row-major order.
void* address_at(const ArrayView& array, int64_t number) {
  int64_t offset = 0;
  for (int axis = array.rank; axis-- > 0; number /= array.shape[axis])
    offset += number % array.shape[axis] * array.strides[axis];
  return static_cast<char*>(array.data) + offset * bytes_of(array.dtype);
}

std::string lines_of(int first, int second) {
  if (first == 0 || second == 0) return "";
  return first == second ? concat(" on line ", first) : concat(" on lines ", first, " and ", second);
}

}  // namespace

Audit::Audit(const ir::Program& program, const ir::Frame& frame) : program_(program), frame_(frame) {
  for (size_t i = 0; i < program.signature.size(); ++i) {
    if (!program.signature[i].is_result) continue;
    const ArrayView& result = frame.array(program.body.arguments[i]);
    if (!is_float(result.dtype)) continue;
    for (int64_t number = 0; number < result.size(); ++number)
      std::memset(address_at(result, number), 0xFF, bytes_of(result.dtype));
  }
}

std::string Audit::name_of(ir::Value array) const {
  const size_t place = std::ranges::find(program_.body.arguments, array) - program_.body.arguments.begin();
  if (place >= program_.signature.size()) return "a scratch array";
  const std::string& name = program_.signature[place].name;
  return name.empty() ? concat("argument ", place) : name;
}

void Audit::note_write(const ir::Op& op, ir::Value array, const void* address, ir::Scalar value) {
  if (program_.signature.empty()) return;
  const bool adds = op.kind == ir::OpKind::AtomicAdd || op.kind == ir::OpKind::ScatterAdd;
  Write& last = writes_.try_emplace(address, Write{-1, 0, 0, false, false, false}).first->second;
  const bool is_shared = last.grid == grid_ && (last.step != step_ || last.is_shared);
  const ArrayView& memory = frame_.array(array);
  if (is_shared && (adds != last.adds || (!adds && ir::read_element(address, memory.dtype) != value))) {
    int64_t number = 0;
    while (address_at(memory, number) != address) ++number;
    fail("[", program_.name, "] two steps of grid ", grid_, " write element ", position_of(memory, number), " of ",
         name_of(array), lines_of(last.line, op.line), ", and steps run in parallel. Step ", step_,
         " is the second; give each step its own elements, or use atomic_add alone");
  }
  // A step that sets a place and then adds to it still races with another's addition.
  const bool only_adds = adds && (last.grid != grid_ || last.adds);
  last = {grid_, op.line, step_, only_adds, is_shared, last.is_set || !adds};
}

void Audit::require_results_written() const {
  for (size_t i = 0; i < program_.signature.size(); ++i) {
    if (!program_.signature[i].is_result) continue;
    const ir::Value array = program_.body.arguments[i];
    const ArrayView& result = frame_.array(array);
    int64_t missed = 0, first = 0;
    for (int64_t number = result.size(); number-- > 0;) {
      const auto write = writes_.find(address_at(result, number));
      if (write == writes_.end() || !write->second.is_set) ++missed, first = number;
    }
    if (missed == 0) continue;
    fail("[", program_.name, "] nothing wrote element ", position_of(result, first), " of ", name_of(array),
         ", so it is unwritten memory (", missed, " of its ", result.size(),
         " elements are). Cover it with the grid, or start it as zeros");
  }
}

}  // namespace zellige::interpreter
