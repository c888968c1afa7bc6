#include "attention/work_order.h"

#include "masks/positions.h"

namespace zellige::attend {

using namespace lang;

// The runtime bounds a grid, so 32 bits suffice.
Work WorkOrder::operator[](const Expr& index) const {
  const auto narrow = [](const Expr& x) { return cast(x, DType::I32); };
  const Expr number = narrow(trunc_div(index, pieces)), ranks = narrow(blocks);
  const Expr heads = trunc_div(narrow(array.size(1)), packed);
  if (sequences) {
    const masking::SequenceBlocks::Entry entry = (*sequences)[trunc_div(number, heads)];
    const Expr place = (number - narrow(entry.first) * heads) & INT32_MAX, count = narrow(entry.count);
    return {constant(0, DType::I32), trunc_div(place, count) * packed,
            masking::as_position(entry.first + trunc_rem(place, count)), 0, index};
  }
  const Expr first_plane = trunc_div(trunc_div(number, ranks), together) * together;
  const Expr planes = clamp(narrow(array.size(0)) * heads - first_plane, 1, together);
  const Expr place = number - first_plane * ranks;
  const Expr plane = (first_plane + trunc_rem(place, planes)) & INT32_MAX;
  return {trunc_div(plane, heads), trunc_rem(plane, heads) * packed, masking::as_position(trunc_div(place, planes)),
          trunc_rem(index, pieces), index};
}

void WorkOrder::grid(const std::function<void(const Work&)>& body, const lang::Schedule& schedule) const {
  const Expr count = trunc_div(array.size(0) * array.size(1), packed) * blocks * pieces;
  lang::grid(
      count, [&](const Expr& index) { body((*this)[index]); }, schedule);
}

}  // namespace zellige::attend
