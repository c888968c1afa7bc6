#include "backend/cuda/explain.h"

#include <algorithm>

#include "backend/cuda/access.h"
#include "backend/cuda/emitter.h"
#include "backend/cuda/runs.h"
#include "backend/cuda/shuffle_route.h"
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

std::string describe_shared(const Placement& placement, const low::Kernel& kernel) {
  int rings = 0;
  for (const low::Ring& ring : kernel.rings) rings += ring.stages * ring.stage_bytes;
  for (const low::Buffer& buffer : kernel.buffers) rings += buffer.lead == low::kNone ? 0 : buffer.bytes();
  const int staging = kernel.staging_bytes * placement.warpgroups();
  const std::string parts =
      join({rings ? concat(rings, " for loads ahead") : "", staging ? concat(staging, " for stores") : ""}, ", ");
  return concat(kernel.launch.shared_bytes, " bytes of shared memory", parts.empty() ? "" : concat(" (", parts, ")"));
}

// Of the tiles that threads hold, the one that takes most of each.
std::string describe_largest(const Facts& facts, const Placement& placement) {
  RegisterLayout largest({}, {1, 1});
  for (int id = 0; id < placement.homes.size(); ++id) {
    const Home& home = placement.homes[id];
    if (!facts.live().has(ir::Value{id}) || home.kind != Home::Kind::Registers) continue;
    const RegisterLayout layout(home.distribution, facts.extents({id}));
    if (layout.size() > largest.size()) largest = layout;
  }
  if (largest.size() == 1) return "";
  const bool fits = largest.size() <= kAccumulatorRegisters;
  const char* place = !is_unrolled(largest) ? "local memory, which is slow"
                      : fits                ? "registers"
                                            : "registers that spill to local memory";
  return concat("  the largest tile held is ", largest.extent(0), " x ", largest.extent(1), ": ", largest.size(),
                " elements a thread, in ", place, "\n");
}

// An access that the computing threads make themselves.
std::string describe_own_access(const Facts& facts, const Placement& placement, const ir::Op& op) {
  const Distribution& distribution = placement.distributions.at(&op);
  const ir::Type& array = facts.type(op.operands[0]);
  const bool to_shared = ir::loads_tile(op.kind) && placement.home(op.result()).kind == Home::Kind::OnlyShared;
  const std::string& no_tma = placement.reasons.at(&op);
  const bool tma_in_reach =
      (distribution.fragment && !placement.mma) || (ir::loads_tile(op.kind) && !placement.tensor_dots.empty());
  const std::string layout = to_shared ? "into shared memory" : describe(distribution);
  if (const int run = placement.run(op); run > 1) {
    return concat("vectors of ", run * bytes_of(array.dtype), " bytes", array.aligned ? "" : " where aligned", ", ",
                  layout,
                  tma_in_reach ? concat("; no ", placement.mma ? "cp.async" : "TMA", ", because ", no_tma) : "");
  }
  if (adds_traded_pairs(facts, op, {distribution, facts.domain(op)})) return "atomic adds of 32 bytes a row, " + layout;
  const std::string reason = tma_in_reach ? no_tma : why_no_runs(facts, op);
  return concat("element by element, ", layout, ", because ",
                reason.empty() ? "that layout suits the ops around it" : reason);
}

std::string describe_copy(const Placement& placement, const ir::Op& load, const low::Buffer& buffer) {
  if (placement.reasons.contains(&load)) return "cp.async, not ahead, because " + placement.reasons.at(&load);
  if (buffer.lead == low::kNone) return "cp.async";
  return concat("cp.async, ",
                buffer.lead ? concat(buffer.lead, buffer.lead > 1 ? " iterations" : " iteration") : "a product",
                " ahead, into ", buffer.stages, buffer.stages > 1 ? " stages" : " stage");
}

// Scalar loads and stores are too many to list.
bool is_listed_by_element(const Facts& facts, const ir::Op& op) {
  if (op.kind != ir::OpKind::Gather && op.kind != ir::OpKind::Scatter) return op.kind == ir::OpKind::ScatterAdd;
  return facts.domain(op) != Extents{1, 1};
}

std::string describe_elements(const Facts& facts, const ir::Op& op) {
  if (op.kind != ir::OpKind::ScatterAdd) return "element by element, because each has its own index";
  const bool swaps = op.attributes.reduction != ir::Reduction::Sum && is_float(facts.type(op.operands[0]).dtype);
  return concat("an atomic ", ir::name_of(op.attributes.reduction), " for each element",
                swaps ? ", by compare and swap" : "", op.results.empty() ? "" : ", whose old value is waited for");
}

std::string describe_shuffle(const Facts& facts, const ir::Op& op, const Distribution& distribution) {
  const ShuffleRoute route(facts, op, distribution);
  if (!route.is_in_registers()) return "through shared memory, because " + route.why_shared;
  const int count =
      route.warp_shuffles() * RegisterLayout(distribution, facts.domain(op)).slots(1 - op.attributes.axis);
  return count == 0 ? "moves within each thread"
                    : concat("in registers, by ", count, count == 1 ? " warp shuffle" : " warp shuffles");
}

std::string describe_path(const Facts& facts, const Placement& placement, const low::Kernel& kernel, const ir::Op& op) {
  if (is_listed_by_element(facts, op)) return describe_elements(facts, op);
  if (op.kind == ir::OpKind::Shuffle) return describe_shuffle(facts, op, placement.distributions.at(&op));
  if (op.kind == ir::OpKind::Scratch)
    return placement.spilled_scratch.contains(&op) ? "in global memory, because shared memory is short"
                                                   : "in shared memory";
  const std::string layout = describe(placement.distributions.at(&op));
  const bool paged = op.kind == ir::OpKind::LoadPages;
  if (placement.ring_loads.contains(&op)) {
    const auto buffer = std::ranges::find(kernel.buffers, concat("s", facts.number(op.result())), &low::Buffer::name);
    if (placement.mma) return describe_copy(placement, op, *buffer);
    const int ring = buffer->ring;
    return concat(
        "TMA, by the producer, into ring ", ring, " of depth ", kernel.rings[ring].stages,
        kernel.rings[ring].host == low::kNone ? "" : concat(", on the barriers of ring ", kernel.rings[ring].host),
        paged ? concat(", in boxes of ", paged_box_lines(facts, op), " positions") : "");
  }
  if (placement.tensor_dots.contains(&op)) {
    const bool tf32 = facts.type(op.operands[0]).dtype == DType::F32;
    return concat(placement.mma ? "mma.sync" : "wgmma", tf32 ? " in tf32, " : ", ", layout, ", left operand in ",
                  placement.register_operands.contains(&op) ? "registers" : "shared memory");
  }
  if (placement.staged_stores.contains(&op)) return "TMA, through a staging buffer";
  if (op.kind == ir::OpKind::Dot) return concat("multiply-adds, ", layout, ", because ", placement.reasons.at(&op));
  return (paged ? "one lookup for each position, then " : "") + describe_own_access(facts, placement, op);
}

}  // namespace

std::string explain(const Facts& facts, const Placement& placement, const low::Kernel& kernel) {
  std::string text = concat(kernel.launch.name, ": ", describe_work(kernel), "; ", describe_shared(placement, kernel),
                            "\n", describe_largest(facts, placement));
  for (const ir::Op* op : facts.ops()) {
    using enum ir::OpKind;
    if (!accesses_tile(op->kind) && op->kind != Dot && op->kind != Scratch && op->kind != Shuffle &&
        !is_listed_by_element(facts, *op))
      continue;
    text += concat("  ", op->line ? concat("line ", op->line, ", ") : "", facts.describe(*op), ": ",
                   describe_path(facts, placement, kernel, *op), "\n");
  }
  return text;
}

}  // namespace zellige::cuda
