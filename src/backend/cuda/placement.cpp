#include "backend/cuda/placement.h"

#include <algorithm>

#include "backend/cuda/access.h"
#include "backend/cuda/lookahead.h"
#include "backend/cuda/runs.h"
#include "backend/cuda/scratch.h"
#include "support/check.h"

namespace zellige::cuda {

using ir::Op;
using ir::OpKind;
using ir::Value;

namespace {

constexpr int kMaxWarpgroups = 4;
constexpr int kMaxTensorWarpgroups = 3;  // with a producer, a fourth would leave each thread 112 registers
constexpr int kMaxTensorMapRank = 5;
constexpr int kTmaAlignment = 16;
constexpr int kFewestBoxLines = 8;  // the period of a swizzle
constexpr int kMaxAnywhereOps = 8;
constexpr int kMaxScratchBytesOfThread = 256;

bool is_half(DType dtype) { return dtype == DType::BF16 || dtype == DType::F16; }

std::string why_not_operands(const Facts& facts, const Op& dot, bool mma, bool tf32) {
  const ir::Type &a = facts.type(dot.operands[0]), &b = facts.type(dot.operands[1]);
  if (a.dtype != b.dtype || !(is_half(a.dtype) || tf32)) {
    if (a.dtype == b.dtype) return "its operands are float32, and tf32 is not allowed";
    return concat(mma ? "mma.sync" : "wgmma", " needs two operands of one dtype");
  }
  return std::min({a.rows(), a.cols(), b.rows(), b.cols()}) == 1 ? "an operand is a vector" : "";
}

class Placer {
 public:
  Placer(const Facts& facts, const Target& target, const Budget& budget)
      : facts_(facts), target_(target), budget_(budget) {
    placement_.homes.resize(facts.program().types.size());
    placement_.mma = suits_mma(facts, target);
  }

  Placement run() {
    find_cheap_values();
    find_large_transposes();
    decide({OpKind::Dot}, &Placer::why_no_tensor_cores, placement_.tensor_dots);
    count_threads();
    if (budget_.spill) spill_scratch();
    choose_distributions(facts_, placement_);
    for (const Op* dot : placement_.tensor_dots) {
      if (can_stay_in_registers(*dot)) placement_.register_operands.insert(dot);
    }
    decide({OpKind::Load, OpKind::LoadPages}, &Placer::why_no_ring, placement_.ring_loads);
    if (placement_.mma) find_pipelined_loads();
    decide({OpKind::Store, OpKind::AtomicAdd}, &Placer::why_no_staging, placement_.staged_stores);
    for (int id = 0; id < placement_.homes.size(); ++id) lay_out_shared({id});
    choose_fusion(facts_, placement_);
    find_runs();
    return std::move(placement_);
  }

 private:
  void decide(std::initializer_list<OpKind> kinds, std::string (Placer::*why_not)(const Op&) const, OpSet& chosen) {
    for (const Op* op : facts_.ops()) {
      if (std::ranges::find(kinds, op->kind) == kinds.end()) continue;
      std::string reason = (this->*why_not)(*op);
      if (reason.empty()) {
        chosen.insert(op);
      } else {
        placement_.reasons[op] = std::move(reason);
      }
    }
  }

  // These tie no layouts together and hold no registers.
  void find_cheap_values() {
    std::vector<int> cost(placement_.homes.size());
    for (const Op* op : facts_.ops()) {
      const bool simple = op->kind == OpKind::Iota || op->kind == OpKind::Broadcast || ir::is_elementwise(op->kind);
      const bool slow =
          (op->kind >= OpKind::Sqrt && op->kind <= OpKind::Erf) || (op->kind >= OpKind::Div && op->kind <= OpKind::Rem);
      if (!simple || slow || !facts_.type(op->result()).is_tile()) continue;
      int total = 1;
      for (Value operand : op->operands) {
        if (facts_.type(operand).is_tile()) total += cost[operand.id] ? cost[operand.id] : kMaxAnywhereOps;
      }
      if (total > kMaxAnywhereOps) continue;
      cost[op->result().id] = total;
      placement_.homes[op->result().id].kind = Home::Kind::Anywhere;
    }
  }

  void find_large_transposes() {
    for (const Op* op : facts_.ops()) {
      if (op->kind != OpKind::Transpose) continue;
      const ir::Type& type = facts_.type(op->result());
      if (type.rows() * type.cols() * bytes_of(type.dtype) > kMaxTransposeBytes)
        placement_.banded_transposes.insert(op);
    }
  }

  std::string why_no_tensor_cores(const Op& dot) const {
    if (!target_.has_mma()) return "tensor cores are used only from sm_80 on";
    const bool mma = placement_.mma || !target_.has_wgmma();
    if (std::string reason = why_not_operands(facts_, dot, mma, target_.allow_tf32); !reason.empty()) return reason;
    if (!mma && !is_half(facts_.type(dot.operands[0]).dtype)) return "tf32 needs mma.sync, and the grid uses wgmma";
    return budget_.tensor_cores ? "" : "the padding that tensor cores need does not fit";
  }

  void count_threads() {
    int largest = 0;
    int64_t scratch = 0;
    for (const Op* op : facts_.ops()) {
      if (op->kind == OpKind::Scratch) scratch += scratch_bytes(facts_.type(op->result()));
      for (const auto* values : {&op->operands, &op->results}) {
        for (Value value : *values) {
          const ir::Type& type = facts_.type(value);
          if (type.is_tile() && facts_.live().has(value)) largest = std::max(largest, type.rows() * type.cols());
        }
      }
    }
    const int asked = facts_.grid().attributes.schedule.warpgroups;
    if (largest == 0 && scratch <= kMaxScratchBytesOfThread) {
      placement_.thread_per_index = true;
      placement_.threads = kWarpgroup;
    } else if (!placement_.tensor_dots.empty()) {
      const bool large = std::ranges::any_of(placement_.tensor_dots, [&](const Op* dot) {
        return facts_.domain(*dot)[0] > kWgmmaRows || facts_.domain(*dot)[1] > 256;
      });
      placement_.threads = kWarpgroup * (asked > 0 ? std::min(asked, kMaxTensorWarpgroups) : large ? 2 : 1);
    } else if (asked > 0) {
      placement_.threads = kWarpgroup * std::min(asked, kMaxWarpgroups);
    } else {
      placement_.threads = largest <= 128 ? kWarp : largest <= 4096 ? kWarpgroup : 2 * kWarpgroup;
      if (largest > 2 * kWarpgroup * 64 && !facts_.has(OpKind::Dot)) placement_.threads = kMaxWarpgroups * kWarpgroup;
    }
  }

  void find_runs() {
    for (const Op* op : facts_.ops()) {
      if (!accesses_tile(op->kind) || placement_.staged_stores.contains(op)) continue;
      const RegisterLayout layout(placement_.distributions.at(op), facts_.domain(*op));
      const bool from_ring = placement_.ring_loads.contains(op);
      if (from_ring && (layout.distribution().fragment || !placement_.home(op->result()).shared->swizzle)) continue;
      const bool to_shared = op->kind == OpKind::Load && placement_.home(op->result()).kind == Home::Kind::OnlyShared;
      int run = run_of(facts_, *op, to_shared ? kMaxRun : layout.run());
      // Four lanes can trade their pairs, so that each stores 16 bytes of one row.
      const bool may_trade = op->kind == OpKind::Store && layout.distribution().is_for_mma() && layout.extent(0) > 1 &&
                             bytes_of(facts_.type(op->operands[0]).dtype) == 2;
      if (may_trade && run_of(facts_, *op, kMaxRun) == kMaxRun) run = kMaxRun;
      if (run > 1) placement_.runs[op] = run;
    }
  }

  void spill_scratch() {
    for (const Op* op : facts_.ops()) {
      if (op->kind == OpKind::Scratch && scratch_bytes(facts_.type(op->result())) > kSmallScratchBytes)
        placement_.spilled_scratch.insert(op);
    }
  }

  bool can_stay_in_registers(const Op& dot) const {
    const Home& a = placement_.home(dot.operands[0]);
    const Op* source = facts_.definition(dot.operands[0]);
    const Distribution& result = placement_.distributions.at(&dot);
    return !dot.attributes.transpose_a && a.kind == Home::Kind::Registers && a.distribution == result &&
           result.split[1] == 1 && !(source && ir::reads_memory(source->kind));
  }

  // cp.async asks the same of an array as TMA does, but for its rank.
  std::string why_no_tma(const Op& op) const {
    const Access access(op);
    const ir::Type& array = facts_.type(access.array);
    if (facts_.is_scratch(access.array)) return "the array is scratch";
    // The runtime looks at the alignment of a parameter only if it holds floats and TMA could gain from it.
    if (!array.aligned && !is_float(array.dtype)) return "the array holds no floats";
    if (!array.aligned && std::ranges::min(facts_.domain(op)) == 1) return "it is a vector";
    if (!array.aligned)
      return "the array needs an axis of stride 1, a base and strides that are multiples of 16 bytes, and no elements "
             "that share memory";
    if (!placement_.mma && array.rank() > kMaxTensorMapRank)
      return concat("the array has more than ", kMaxTensorMapRank, " axes");
    const auto is_contiguous = [&](int side) {
      return access.axes[side] == array.unit_axis && facts_.domain(op)[side] > 1;
    };
    if (!is_contiguous(0) && !is_contiguous(1)) return "neither side of the tile has stride 1";
    if (access.is_looked_up(array.unit_axis)) return "the axis of stride 1 runs through pages";
    if (!facts_.is_multiple(access.origin[array.unit_axis], kTmaAlignment / bytes_of(array.dtype))) {
      return "the origin along the axis of stride 1 may not be a multiple of 16 bytes";
    }
    return "";
  }

  std::string why_no_paged_boxes(const Op& load) const {
    const ir::PagedAccess access(load);
    const int64_t slots = facts_.type(access.array).shape[access.slot_axis];
    const Extents domain = facts_.domain(load);
    if (std::ranges::min(domain) == 1) return "it is a vector";
    if (slots % kFewestBoxLines) return concat("the page size, ", slots, ", is no multiple of ", kFewestBoxLines);
    const int lines = paged_box_lines(facts_, load);
    if (lines < kFewestBoxLines) return concat("its first position may be no multiple of ", kFewestBoxLines);
    if (domain[access.side] > kWarp * lines) return concat("it spans more than ", kWarp, " boxes of ", lines, " lines");
    return "";
  }

  std::string why_no_ring(const Op& load) const {
    if (placement_.tensor_dots.empty()) return "the grid uses no tensor cores";
    if (std::string reason = why_no_tma(load); !reason.empty()) return reason;
    if (placement_.mma) return why_no_copies(load);
    const bool paged = load.kind == OpKind::LoadPages;
    if (std::string reason = paged ? why_no_paged_boxes(load) : ""; !reason.empty()) return reason;
    if (facts_.is_written(load.operands[0])) return "the grid writes the array";
    for (const Op* op : facts_.slice({&load}).ops) {
      if (facts_.keeps_memory_order(*op)) {
        return "its origin or a condition around it depends on memory that the grid writes";
      }
    }
    if (!feeds_tensor_cores(load.result()) && !paged && !facts_.in_loop(load))
      return "it is outside loops and feeds no wgmma";
    return budget_.loads_ahead ? "" : "rings do not fit in shared memory";
  }

  std::string why_no_copies(const Op& load) const {
    const bool paged = load.kind == OpKind::LoadPages;
    if (paged && std::ranges::min(facts_.domain(load)) == 1) return "it is a vector";
    if (facts_.is_written(load.operands[0])) return "the grid writes the array";
    if (feeds_tensor_cores(load.result())) return "";
    if (!facts_.in_loop(load)) return paged && budget_.loads_ahead ? "" : "it is outside loops and feeds no mma.sync";
    return why_not_ahead(load);
  }

  std::string why_not_ahead(const Op& load) const {
    if (facts_.parent(load).kind != OpKind::For) return "it is under a condition within its loop";
    if (!Lookahead(facts_, {&load}).is_possible)
      return "its origin or extent comes from a nested loop or branch, or from memory that the grid writes";
    return budget_.loads_ahead ? "" : "stages do not fit in shared memory";
  }

  void find_pipelined_loads() {
    for (const Op* load : placement_.ring_loads) {
      if (!facts_.in_loop(*load)) continue;
      if (std::string reason = why_not_ahead(*load); reason.empty()) {
        placement_.pipelined_loads.insert(load);
      } else {
        placement_.reasons[load] = std::move(reason);
      }
    }
  }

  std::string why_no_staging(const Op& store) const {
    const Value array = store.operands[0];
    const ir::Type& type = facts_.type(array);
    if (placement_.mma) return "the grid uses mma.sync";
    if (!placement_.distributions.at(&store).fragment) return "it is no fragment";
    if (std::ranges::min(facts_.domain(store)) == 1) return "it is a vector";
    if (std::string reason = why_no_tma(store); !reason.empty()) return reason;
    if (!is_half(type.dtype) && type.dtype != DType::F32) return "its dtype is not float32, bfloat16 or float16";
    // TMA writes land in no particular order.
    const auto& accesses = facts_.accesses(array);
    const bool only_adds = std::ranges::all_of(accesses, [](const Op* op) { return op->kind == OpKind::AtomicAdd; });
    if (!only_adds && (accesses.size() > 1 || facts_.in_loop(store))) {
      return "it must stay in order with other accesses to the array";
    }
    return budget_.staging_bytes > 0 ? "" : "a staging buffer does not fit in shared memory";
  }

  void lay_out_shared(Value value) {
    if (!facts_.live().has(value) || !facts_.type(value).is_tile()) return;
    const Op* source = facts_.definition(value);
    const auto& uses = facts_.uses(value);
    const auto shared_uses = std::ranges::count_if(uses, [&](const Use& use) { return reads_shared(placement_, use); });
    const bool from_ring = placement_.ring_loads.contains(source);
    if (shared_uses == 0 && !from_ring) return;

    SharedLayout layout{facts_.type(value).dtype, facts_.extents(value)};
    if (from_ring && std::ranges::min(layout.room) == 1 && std::ranges::max(layout.room) <= kMaxBoxSide) {
      layout.inner = layout.room[0] == 1 ? 1 : 0;  // one line, which no swizzle helps
      layout.room = zero_padded(layout.room);
    } else if (from_ring || feeds_tensor_cores(value)) {
      swizzle(value, from_ring ? source : nullptr, layout);
    }
    Home& home = placement_.homes[value.id];
    home.shared = layout;
    const bool needs_registers = !source || !source->blocks.empty() || source->kind == OpKind::Dot ||
                                 source->kind == OpKind::Reduce || source->kind == OpKind::Transpose ||
                                 source->kind == OpKind::Shuffle;
    if (shared_uses == uses.size() && !needs_registers && home.kind == Home::Kind::Registers) {
      home.kind = Home::Kind::OnlyShared;
    }
  }

  bool is_shared_operand(const Use& use) const {
    return placement_.tensor_dots.contains(use.op) && reads_shared(placement_, use);
  }

  bool feeds_tensor_cores(Value tile) const {
    return std::ranges::any_of(facts_.uses(tile), [&](const Use& use) { return is_shared_operand(use); });
  }

  // Makes room for all that is loaded and multiplied, and picks panels at which each warpgroup's columns can start.
  void swizzle(Value value, const Op* ring_load, SharedLayout& layout) const {
    for (int& side : layout.room) side = round_up(side, kWgmmaDepth);
    if (ring_load) {
      layout.inner = ring_load->attributes.col_axis == facts_.type(ring_load->operands[0]).unit_axis ? 1 : 0;
      int& lines = layout.room[layout.outer()];
      if (!placement_.mma) lines = round_up(lines, box_lines(lines));
    }
    const int line_bytes = layout.room[layout.inner] * bytes_of(layout.dtype);
    layout.swizzle = line_bytes <= 32 ? 32 : swizzle_dividing(round_up(line_bytes, 64));
    for (const Use& use : facts_.uses(value)) {
      if (!is_shared_operand(use)) continue;
      const RegisterLayout result(placement_.distributions.at(use.op), facts_.domain(*use.op));
      const int kept = 1 - contracted_axis(*use.op, use.index);
      layout.room[kept] = std::max(layout.room[kept], result.covered(use.index));
      if (!placement_.mma && use.index == 1 && kept == layout.inner && result.distribution().split[1] > 1) {
        layout.swizzle = std::min(layout.swizzle, swizzle_dividing(2 * result.group_width()));
      }
    }
  }

  const Facts& facts_;
  const Target& target_;
  const Budget& budget_;
  Placement placement_;
};

}  // namespace

Placement place(const Facts& facts, const Target& target, const Budget& budget) {
  return Placer(facts, target, budget).run();
}

bool suits_mma(const Facts& facts, const Target& target) {
  const auto has_products = [&](bool tf32) {
    return std::ranges::any_of(facts.ops(), [&](const Op* op) {
      return op->kind == OpKind::Dot && why_not_operands(facts, *op, true, tf32).empty();
    });
  };
  return target.has_mma() && has_products(target.allow_tf32) && !(target.has_wgmma() && has_products(false));
}

bool reads_shared(const Placement& placement, const Use& use) {
  if (use.op->kind == OpKind::Transpose) return !placement.banded_transposes.contains(use.op);
  return use.op->kind == OpKind::Dot &&
         (use.index == 1 || (use.index == 0 && !placement.register_operands.contains(use.op)));
}

bool tries_short_tanh(const Facts& facts, const Placement& placement, const Op& op) {
  if (op.kind != OpKind::Tanh || !facts.in_loop(op) || std::ranges::min(facts.domain(op)) == 1) return false;
  const RegisterLayout layout(placement.distributions.at(&op), facts.domain(op));
  return layout.distribution().fragment && layout.size() <= kCrowdedFragment;
}

std::optional<int> mostly_ones(const Facts& facts, const Placement& placement, const Op& op) {
  if (op.kind != OpKind::Mul || !facts.grid().attributes.schedule.skips_ones || !facts.in_loop(op)) return {};
  const Extents domain = facts.domain(op);
  if (std::ranges::min(domain) == 1 || !placement.distributions.at(&op).fragment) return {};
  for (const int place : {0, 1})
    if (facts.extents(op.operands[place]) == Extents{domain[0], 1}) return place;
  return {};
}

int paged_box_lines(const Facts& facts, const Op& load) {
  const ir::PagedAccess access(load);
  const int64_t slots = facts.type(access.array).shape[access.slot_axis];
  const int reach = zero_padded(facts.domain(load))[access.side];
  int lines = kMaxBoxSide;
  while (slots % lines || reach % lines || !facts.is_multiple(access.origin[access.slot_axis], lines)) lines /= 2;
  return lines;
}

int box_lines(int lines) {
  return lines == 1 ? 1 : round_up(ceil_div(lines, ceil_div(lines, kMaxBoxSide)), kWgmmaDepth);
}

}  // namespace zellige::cuda
