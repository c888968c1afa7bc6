#include "backend/cpu/prefetch.h"

#include <algorithm>
#include <utility>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/orient.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;

constexpr size_t kMaxWatchedLoads = 2;
constexpr int kMaxStripsPerPass = 2;
constexpr int64_t kMinBytes = 16 * kCacheLine;
// More would push out of the cache what is being worked on.
constexpr int64_t kMaxBytesForDot = 64 << 10, kMaxBytesForPasses = 256 << 10;
constexpr size_t kMaxShares = 4;
// Of a history.
enum Slot : uint8_t { kPlaceSlot, kMoveSlot, kStrideSlot, kLastRowsSlot, kCornerSlot, kPitchSlot, kRowsSlot };

struct Guess {
  Expr corner, pitch, rows;
};

Expr slot_in(Expr history, Slot slot) { return history.builder->advance(history, 8 * int64_t{slot}); }

// A short tile is the last along its axis. If its rows lie end to end, what follows them is likely to come next.
Guess guess_tile(const Context& context, const Op& op, Expr history) {
  Builder& builder = context.builder;
  const Layout tile = context.layout(ir::TileAccess(op).tile);
  const View view = view_in_array(context, op);
  const Expr rows = context.reach(context.demands.of_op(op, 0), tile.rows);
  const Expr corner = guess_next(view.base, history);
  if (rows.is_constant()) return {corner, view.pitch, rows};
  const Expr last_rows = builder.load(slot_in(history, kLastRowsSlot), DType::I64);
  builder.store(slot_in(history, kLastRowsSlot), rows);
  const Expr runs_on = (rows < tile.rows) & equal(view.pitch, tile.cols * tile.element_bytes);
  return {select(runs_on, builder.advance(view.base, rows * view.pitch), corner), view.pitch,
          at_least(rows, last_rows)};
}

Guess guess_left_in(Expr history) {
  Builder& builder = *history.builder;
  const auto load = [&](Slot slot) { return builder.load(slot_in(history, slot), DType::I64); };
  return {builder.cast(LLVMIntToPtr, load(kCornerSlot), history.type()), load(kPitchSlot), load(kRowsSlot)};
}

class Planner {
 public:
  Planner(const ir::Program& program, const Fusion& fusion, Buffers& buffers)
      : program_(program), fusion_(fusion), buffers_(buffers) {}

  Prefetches run(const Steps& steps) && {
    if (has_dot(program_)) {
      scan(steps, {});
      scan_around_loops(steps);
    } else {
      scan_passes(steps);
    }
    return std::move(prefetches_);
  }

 private:
  bool is_worth_watching(const Op& load, int64_t most) const {
    if (fusion_.is_scratch(load.operands[0])) return false;
    const ir::Type& tile = program_.type(load.results.empty() ? load.operands.back() : load.result());
    const int64_t bytes = int64_t{tile.rows()} * tile.cols() * bytes_of(tile.dtype);
    return load.attributes.col_axis == program_.type(load.operands[0]).unit_axis && bytes >= kMinBytes && bytes <= most;
  }

  bool gathers_rows(const Op& op) const {
    if (op.kind != OpKind::Gather || fusion_.is_scratch(op.operands[0]) || is_scattered(program_, op)) return false;
    const ir::Type& tile = program_.type(op.result());
    return int64_t{tile.rows()} * tile.cols() * bytes_of(tile.dtype) >= kMinBytes &&
           std::ranges::none_of(ir::ElementAccess(op).indices,
                                [&](ir::Value index) { return is_matrix(program_.type(index)); });
  }

  int64_t new_history() { return std::exchange(buffers_.arena_bytes, buffers_.arena_bytes + kCacheLine); }

  // The steps after a load that read through a tile of its shape, one for each loop nest: a reduction or a store is
  // what ends one.
  std::vector<const Op*> passes_after(const Steps& steps, size_t load) const {
    std::vector<const Op*> passes;
    bool nest_has_one = false;
    for (size_t i = load + 1; i < steps.size() && passes.size() < kMaxShares; ++i) {
      const Op& op = *steps[i].op;
      const bool is_pass = (steps[i].reduce || op.kind == OpKind::Store) &&
                           domain_of(program_, op).shape == program_.type(steps[load].op->result()).shape;
      if (is_pass && (!nest_has_one || op.kind == OpKind::Store)) passes.push_back(&op);
      nest_has_one = is_pass;
    }
    return passes;
  }

  // With one pass over one row, the hardware does as well. An array of one axis is likely to stay in the cache.
  void scan_passes(const Steps& steps) {
    size_t watched = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      for (const Steps& block : steps[i].blocks) scan_passes(block);
      const Op& op = *steps[i].op;
      if (op.kind != OpKind::Load || program_.type(op.operands[0]).rank() == 1) continue;
      if (watched == kMaxWatchedLoads || !is_worth_watching(op, kMaxBytesForPasses)) continue;
      const std::vector<const Op*> passes = passes_after(steps, i);
      if (passes.size() < (program_.type(op.result()).rows() > 1 ? 1 : 2)) continue;
      ++watched;
      const int64_t history = new_history();
      const int shares = static_cast<int>(passes.size());
      for (int share = 0; share < shares; ++share)
        prefetches_.of_steps[passes[share]].push_back({&op, history, share, shares});
    }
  }

  // A load goes to the next dot that runs no more often than it does.
  void scan(const Steps& steps, std::vector<const Op*> waiting) {
    for (const Step& step : steps) {
      if (loads_tile(step.op->kind) && is_worth_watching(*step.op, kMaxBytesForDot) &&
          program_.type(step.op->result()).rows() > 1) {
        if (waiting.size() == kMaxWatchedLoads) waiting.erase(waiting.begin());
        waiting.push_back(step.op);
      } else if (step.op->kind == OpKind::Dot) {
        for (const Op* load : std::exchange(waiting, {}))
          prefetches_.of_steps[step.op].push_back({load, new_history()});
      }
      for (const Op* op : step.ops())
        if (gathers_rows(*op)) prefetches_.gathers[op] = new_history();
      const size_t dots = prefetches_.of_steps.size();
      for (const Steps& block : step.blocks) scan(block, step.op->kind == OpKind::If ? waiting : decltype(waiting){});
      if (step.op->kind == OpKind::If && prefetches_.of_steps.size() > dots) waiting.clear();
    }
  }

  size_t load_on(const Op* dot) const {
    const auto found = prefetches_.of_steps.find(dot);
    return found == prefetches_.of_steps.end() ? 0 : found->second.size();
  }

  bool is_watched(const Op& load) const {
    return std::ranges::any_of(prefetches_.of_steps, [&](const auto& step) {
      return std::ranges::count(step.second, &load, &WatchedLoad::load) > 0;
    });
  }

  // What no dot follows goes to the least busy one in the loops beside it.
  void scan_around_loops(const Steps& steps) {
    std::vector<const Op*> dots;
    for (const Step& step : steps) {
      for (const Steps& block : step.blocks) scan_around_loops(block);
      for (const ir::Block& block : step.op->blocks) {
        ir::walk(block, [&](const Op& op) {
          const bool is_thin = op.kind == OpKind::Dot && program_.type(op.result()).rows() <= kMaxThinRows;
          if (op.kind == OpKind::Dot && !is_thin && fusion_.in_memory[op.result().id]) dots.push_back(&op);
        });
      }
    }
    for (const Step& step : steps) {
      const Op& op = *step.op;
      if (dots.empty() || (op.kind != OpKind::Load && op.kind != OpKind::Store)) continue;
      if (!is_worth_watching(op, kMaxBytesForDot) || program_.type(ir::TileAccess(op).tile).rows() == 1) continue;
      const Op* dot = std::ranges::min(dots, {}, [&](const Op* each) { return load_on(each); });
      if (load_on(dot) >= kMaxWatchedLoads || is_watched(op)) continue;
      prefetches_.outside[&op] = new_history();
      prefetches_.of_steps[dot].push_back({.load = &op, .history = prefetches_.outside[&op], .is_outside = true});
    }
  }

  const ir::Program& program_;
  const Fusion& fusion_;
  Buffers& buffers_;
  Prefetches prefetches_;
};

}  // namespace

// The history starts as whatever the arena held, and is right from the third load on.
Expr guess_next(Expr corner, Expr history) {
  Builder& builder = *corner.builder;
  const auto exchange = [&](Slot slot, const std::function<Expr(Expr)>& update) {
    const Expr address = slot_in(history, slot), old = builder.load(address, DType::I64);
    builder.store(address, update(old));
    return old;
  };
  const Expr place = builder.cast(LLVMPtrToInt, corner, builder.type_of(DType::I64));
  const Expr move = place - exchange(kPlaceSlot, [&](Expr) { return place; });
  const Expr repeated = equal(move, exchange(kMoveSlot, [&](Expr) { return move; }));
  Expr stride;
  exchange(kStrideSlot, [&](Expr old) { return stride = select(repeated, move, old); });
  return builder.advance(corner, stride);
}

Expr guess_from_last(Expr address, Expr history) {
  Builder& builder = *address.builder;
  return builder.advance(address, builder.load(slot_in(history, kStrideSlot), DType::I64));
}

Prefetches plan_prefetches(const ir::Program& program, const Fusion& fusion, Buffers& buffers) {
  return Planner(program, fusion, buffers).run(fusion.steps);
}

void leave_guess(const Context& context, const Op& access) {
  const auto found = context.prefetches.outside.find(&access);
  if (found == context.prefetches.outside.end()) return;
  Builder& builder = context.builder;
  const Expr history = context.arena(found->second);
  const Guess guess = guess_tile(context, access, history);
  builder.store(slot_in(history, kCornerSlot), builder.cast(LLVMPtrToInt, guess.corner, guess.pitch.type()));
  builder.store(slot_in(history, kPitchSlot), guess.pitch);
  builder.store(slot_in(history, kRowsSlot), guess.rows);
}

DotPrefetcher::DotPrefetcher(const Context& context, const WatchedLoad& watched, int passes, int most_trips,
                             Expr trips) {
  const Layout tile = context.layout(ir::TileAccess(*watched.load).tile);
  const Expr history = context.arena(watched.history);
  const Guess guess = watched.is_outside ? guess_left_in(history) : guess_tile(context, *watched.load, history);
  lines_ = ceil_div(tile.cols * tile.element_bytes, kCacheLine);
  strips_per_pass_ = std::min<int>(ceil_div(lines_ * ceil_div(tile.rows, most_trips), passes), kMaxStripsPerPass);
  const Expr is_dense = equal(guess.pitch, tile.cols * tile.element_bytes);
  corner_ = guess.corner;
  end_ = guess.rows * guess.pitch;
  step_ = select(is_dense, trips.like(kCacheLine), guess.pitch);
  to_line_ = select(is_dense, trips * kCacheLine, kCacheLine);
  to_band_ = trips * select(is_dense, trips.like(lines_ * kCacheLine), guess.pitch);
}

// Past the end, a strip stays on the first line.
void DotPrefetcher::add_strips(Expr pass, std::vector<Strip>& strips) const {
  Builder& builder = *pass.builder;
  for (int i = 0; i < strips_per_pass_; ++i) {
    const Expr strip = pass * strips_per_pass_ + i, band = whole_steps(strip, lines_);
    const Expr offset = band * to_band_ + (strip - band * lines_) * to_line_, is_live = offset < end_;
    strips.push_back({builder.opaque(builder.advance(corner_, select(is_live, offset, 0))), select(is_live, step_, 0)});
  }
}

NestPrefetcher::NestPrefetcher(const Context& context, const WatchedLoad& watched) : shares_(watched.shares) {
  Builder& builder = context.builder;
  const Layout tile = context.layout(watched.load->result());
  const View view = view_in_array(context, *watched.load);
  const Expr history = context.arena(watched.history);
  const Expr next = (watched.share == 0 ? guess_next : guess_from_last)(view.base, history);
  element_bytes_ = tile.element_bytes;
  corner_ = builder.advance(next, int64_t{tile.cols} * element_bytes_ * watched.share / shares_);
  pitch_ = view.pitch;
}

// A division by the number of shares would cost more than the prefetch, so it is done in 256ths.
void NestPrefetcher::emit(Expr row, Expr col, int cols) const {
  Builder& builder = *row.builder;
  const Expr start = builder.advance(corner_, row * pitch_ + ((col * ceil_div(256 * element_bytes_, shares_)) >> 8));
  for (int byte = 0; byte * shares_ < cols * element_bytes_; byte += kCacheLine)
    builder.prefetch(builder.advance(start, byte));
}

}  // namespace zellige::cpu
