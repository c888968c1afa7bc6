#include "backend/cuda/explain.h"

#include <algorithm>

#include "support/check.h"

namespace zellige::cuda {
namespace {

std::string describe_work(const low::Kernel& kernel) {
  using enum low::Kernel::Work;
  if (kernel.work == ThreadPerIndex) return "one thread for each index, since it has no tiles";
  if (kernel.work == BlockPerIndex) return concat("one block of ", kernel.threads, " threads for each index");
  if (!kernel.has_producer()) return concat("persistent blocks of ", kernel.threads, " threads");
  return concat("persistent blocks of ", kernel.threads, " threads and a producer warp, which ",
                kernel.work == Published ? "draws indices from a counter" : "takes indices at a fixed stride");
}

std::string describe_path(const Facts& facts, const Placement& placement, const low::Kernel& kernel, const ir::Op& op) {
  const std::string layout = describe(placement.distributions.at(&op));
  if (placement.ring_loads.contains(&op)) {
    const int ring =
        std::ranges::find(kernel.buffers, concat("s", facts.number(op.result())), &low::Buffer::name)->ring;
    return concat("TMA, by the producer, into ring ", ring, " of depth ", kernel.rings[ring].stages);
  }
  if (placement.tensor_dots.contains(&op)) {
    return concat("wgmma, ", layout, ", left operand in ",
                  placement.register_operands.contains(&op) ? "registers" : "shared memory");
  }
  if (placement.staged_stores.contains(&op)) return "TMA, through a staging buffer";
  const std::string& reason = placement.reasons.at(&op);
  if (op.kind == ir::OpKind::Dot) return concat("multiply-adds, ", layout, ", because ", reason);
  return concat("element by element, because ", reason);
}

}  // namespace

std::string explain(const Facts& facts, const Placement& placement, const low::Kernel& kernel) {
  std::string text = concat(kernel.launch.name, ": ", describe_work(kernel), "; ", kernel.launch.shared_bytes,
                            " bytes of shared memory\n");
  for (const ir::Op* op : facts.ops()) {
    using enum ir::OpKind;
    if (op->kind == Scratch) {
      text += concat("  ", facts.describe(*op), ": in ",
                     placement.spilled_scratch.contains(op) ? "global memory, because shared memory is short\n"
                                                            : "shared memory\n");
    }
    if (op->kind != Load && op->kind != Dot && op->kind != Store && op->kind != AtomicAdd) continue;
    text += concat("  ", facts.describe(*op), ": ", describe_path(facts, placement, kernel, *op), "\n");
  }
  return text;
}

}  // namespace zellige::cuda
