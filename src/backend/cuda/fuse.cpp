// A tile needs no registers of its own if all its uses end in one loop over elements of its shape. Nor does a row that
// is broadcast down a tile, if that computes nothing twice or the tile leaves it no room.
#include <algorithm>
#include <unordered_map>

#include "backend/cuda/placement.h"

namespace zellige::cuda {

using ir::Op;
using ir::OpKind;

namespace {

constexpr int kMaxChain = 200;  // the lowering recurses along a chain

struct Loop {
  const void* owner = nullptr;  // an op, or a block for its yields
  int index = 0;                // each carried value has a loop of its own
  bool operator==(const Loop&) const = default;
};

class Fuser {
 public:
  Fuser(const Facts& facts, Placement& placement) : facts_(facts), placement_(placement) {}

  // Nothing moves past a dot, a loop or a branch, since the order of the source is the pipeline.
  void fuse(const ir::Block& block) {
    Stretch stretch = {{&block, {}}};
    for (auto op = block.ops.rbegin(); op != block.ops.rend(); ++op) {
      if (!facts_.live().has(*op)) continue;
      for (const ir::Block& nested : op->blocks) fuse(nested);
      if (op->kind == OpKind::Dot || !op->blocks.empty()) stretch = {};
      stretch[&*op] = try_to_fuse(*op, stretch);
    }
  }

 private:
  struct Link {
    Loop loop;  // that the op is fused into, if any
    int depth = 0;
    bool crowded = false;  // the loop is over a fragment that leaves few registers
  };
  using Stretch = std::unordered_map<const void*, Link>;

  // 8-bit floats on their way to a product, which would each take a register.
  bool only_widens_for_product(const Op& load) const {
    const auto& uses = facts_.uses(load.result());
    return is_float8(facts_.type(load.result()).dtype) && !facts_.is_written(load.operands[0]) && uses.size() == 1 &&
           uses[0].op->kind == OpKind::Cast && !placement_.tensor_dots.empty() &&
           placement_.home(uses[0].op->result()).kind == Home::Kind::OnlyShared;
  }

  bool can_move(const Op& op) const {
    if (ir::loads_tile(op.kind) && only_widens_for_product(op)) return true;
    if (op.kind == OpKind::LoadPages || tries_short_tanh(facts_, placement_, op)) return false;
    if (mostly_ones(facts_, placement_, op)) return false;
    if (ir::reads_memory(op.kind)) return !facts_.is_written(op.operands[0]) && !placement_.ring_loads.contains(&op);
    return ir::is_elementwise(op.kind) || op.kind == OpKind::Broadcast || op.kind == OpKind::UnpackBits;
  }

  // Where a load is written, it runs under a dot, or beside the next load if all that follows is to widen it.
  bool gains_by_waiting(const Op& load, const Link& link) const {
    if (facts_.domain(load)[1] == 1) return false;
    if (only_widens_for_product(load)) return true;
    if (!placement_.tensor_dots.empty()) return link.crowded;
    return link.depth > 1 || facts_.uses(load.result())[0].op->kind != OpKind::Cast;
  }

  Link try_to_fuse(const Op& op, const Stretch& stretch) {
    if (!can_move(op) || !facts_.type(op.result()).is_tile()) return {};
    Home& home = placement_.homes[op.result().id];
    if (home.kind != Home::Kind::Registers || (home.shared && !placement_.ring_loads.contains(&op))) return {};
    Link link;
    for (const Use& use : facts_.uses(op.result())) {
      const auto user = stretch.find(use.yield ? static_cast<const void*>(use.block) : use.op);
      const bool carried = !use.op->blocks.empty();
      const bool changes_layout = use.op->kind == OpKind::Transpose || use.op->kind == OpKind::Shuffle ||
                                  (use.op->kind == OpKind::Dot && use.index < 2);
      if (user == stretch.end() || changes_layout) return {};
      const RegisterLayout layout(home.distribution, facts_.domain(carried ? op : *use.op));
      const bool crowded = user->second.crowded || (home.distribution.fragment && layout.size() > kCrowdedFragment);
      const bool is_row = layout.extent(1) > 1 && facts_.domain(op)[1] == layout.extent(1);
      if (layout.extents() != facts_.domain(op) && !(is_row && (layout.slots(0) == 1 || crowded))) return {};
      const Loop loop = user->second.loop.owner ? user->second.loop : Loop{user->first, carried ? use.index : 0};
      if (link.loop.owner && link.loop != loop) return {};
      link = {loop, std::max(link.depth, user->second.depth + 1), crowded};
    }
    if (link.depth > kMaxChain || (ir::loads_tile(op.kind) && !gains_by_waiting(op, link))) return {};
    home.kind = Home::Kind::Fused;
    return link;
  }

  const Facts& facts_;
  Placement& placement_;
};

}  // namespace

void choose_fusion(const Facts& facts, Placement& placement) { Fuser(facts, placement).fuse(facts.grid().blocks[0]); }

}  // namespace zellige::cuda
