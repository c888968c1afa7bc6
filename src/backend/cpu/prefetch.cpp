#include "backend/cpu/prefetch.h"

#include <utility>

#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;

constexpr size_t kMaxLoadsPerDot = 2;
constexpr int kMaxStripsPerPass = 2;
constexpr int64_t kMinBytes = 16 * kCacheLine;

class Planner {
 public:
  Planner(const ir::Program& program, const Fusion& fusion, Buffers& buffers)
      : program_(program), fusion_(fusion), buffers_(buffers) {}

  Prefetches run(const Steps& steps) && {
    scan(steps, {});
    return std::move(prefetches_);
  }

 private:
  bool is_worth_watching(const Op& load) const {
    if (fusion_.is_scratch(load.operands[0])) return false;
    const ir::Type& tile = program_.type(load.result());
    return load.attributes.col_axis == program_.type(load.operands[0]).unit_axis && tile.rows() > 1 &&
           int64_t{tile.rows()} * tile.cols() * bytes_of(tile.dtype) >= kMinBytes;
  }

  // A load goes to the next dot that runs no more often than it does.
  void scan(const Steps& steps, std::vector<const Op*> waiting) {
    for (const Step& step : steps) {
      if (step.op->kind == OpKind::Load && is_worth_watching(*step.op)) {
        if (waiting.size() == kMaxLoadsPerDot) waiting.erase(waiting.begin());
        waiting.push_back(step.op);
      } else if (step.op->kind == OpKind::Dot) {
        for (const Op* load : std::exchange(waiting, {})) {
          prefetches_[step.op].push_back({load, buffers_.arena_bytes});
          buffers_.arena_bytes += kCacheLine;
        }
      }
      const size_t dots = prefetches_.size();
      for (const Steps& block : step.blocks) scan(block, step.op->kind == OpKind::If ? waiting : decltype(waiting){});
      if (step.op->kind == OpKind::If && prefetches_.size() > dots) waiting.clear();
    }
  }

  const ir::Program& program_;
  const Fusion& fusion_;
  Buffers& buffers_;
  Prefetches prefetches_;
};

// The history starts as whatever the arena held, and is right from the third load on.
Expr guess_next(Expr corner, Expr history) {
  Builder& builder = *corner.builder;
  const auto exchange = [&](int slot, const std::function<Expr(Expr)>& update) {
    const Expr address = builder.advance(history, 8 * slot), old = builder.load(address, DType::I64);
    builder.store(address, update(old));
    return old;
  };
  const Expr place = builder.cast(LLVMPtrToInt, corner, builder.type_of(DType::I64));
  const Expr move = place - exchange(0, [&](Expr) { return place; });
  const Expr repeated = equal(move, exchange(1, [&](Expr) { return move; }));
  Expr stride;
  exchange(2, [&](Expr old) { return stride = select(repeated, move, old); });
  return builder.advance(corner, stride);
}

}  // namespace

Prefetches plan_prefetches(const ir::Program& program, const Fusion& fusion, Buffers& buffers) {
  return Planner(program, fusion, buffers).run(fusion.steps);
}

Prefetcher::Prefetcher(const Context& context, const WatchedLoad& watched, int passes, int trips) : trips_(trips) {
  const Layout tile = context.layout(watched.load->result());
  const View view = view_in_array(context, *watched.load);
  corner_ = guess_next(view.base, context.arena(watched.history));
  pitch_ = view.pitch;
  lines_ = ceil_div(tile.cols * tile.element_bytes, kCacheLine);
  strips_ = lines_ * ceil_div(tile.rows, trips);
  strips_per_pass_ = std::min<int>(ceil_div(strips_, passes), kMaxStripsPerPass);
}

Exprs Prefetcher::starts(Expr pass) const {
  Builder& builder = *pass.builder;
  Exprs starts;
  for (int i = 0; i < strips_per_pass_; ++i) {
    const Expr strip = at_most(pass * strips_per_pass_ + i, strips_ - 1);
    const Expr band = builder.binary(LLVMUDiv, strip, strip.like(lines_)), line = strip - band * lines_;
    starts.push_back(builder.opaque(builder.advance(corner_, band * trips_ * pitch_ + line * kCacheLine)));
  }
  return starts;
}

}  // namespace zellige::cpu
