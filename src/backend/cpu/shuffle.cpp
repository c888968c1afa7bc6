// One vector of a shuffle, by the path that shuffle_plan.h chose. Its tiles are read at other points, which compute
// them there if they are fused.
#include <algorithm>
#include <numeric>

#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

using ir::Value;
using Path = ShufflePlan::Path;

class ShuffleEmitter {
 public:
  ShuffleEmitter(Point& point, const ir::Op& op)
      : point_(point),
        context_(point.context),
        builder_(context_.builder),
        plan_(context_.fusion.shuffles.at(&op)),
        tiles_(plan_.operands.tiles),
        dtype_(context_.type(op.result()).dtype),
        lanes_(point.domain.lanes) {}

  Expr emit() const {
    if (plan_.path == Path::Shuffles) return shuffle_by_phase();
    const Expr index = point_.read(plan_.operands.indices);
    if (plan_.path == Path::Rows) return pick_row(builder_.resize(index, DType::I64));
    if (plan_.path == Path::Permutes) return permute(builder_.splat(index, lanes_));
    const Expr at = plan_.path == Path::Elements && index.lanes() > 1 ? builder_.lane(index, 0) : index;
    Expr found = read_memory(tiles_[0], at);
    for (size_t i = 1; i < tiles_.size(); ++i) {
      const int start = plan_.operands.starts[i];
      found = select(at >= start, read_memory(tiles_[i], at - start), found);
    }
    return found;
  }

 private:
  using Arm = std::function<Expr(size_t number, Trip& trip)>;

  // Takes the first arm whose end lies beyond `value`, or else the last. What one arm computes, no other code may
  // reuse.
  Expr choose(Expr value, const std::vector<int>& ends, Trip& trip, const Arm& arm, size_t first = 0) const {
    if (first + 1 == ends.size()) return arm(first, trip);
    Trip below, beyond;
    return builder_.branch(
        value < ends[first], [&] { return Exprs{arm(first, below)}; },
        [&] { return Exprs{choose(value, ends, beyond, arm, first + 1)}; })[0];
  }

  Expr read_at(Value tile, Expr row, const Sweep& sweep, Trip& trip) const {
    return builder_.splat(trip.point(context_, context_.layout(tile), row, sweep).read(tile), lanes_);
  }

  // Of an index into tiles that are so long together.
  Expr is_inside(Expr index, int length) const {
    const auto fits = [&](int64_t each) { return each >= 0 && each < length; };
    const bool always =
        length == plan_.operands.starts.back() && plan_.indices && std::ranges::all_of(*plan_.indices, fits);
    return always && index.lanes() == 1 ? builder_.constant(builder_.type_of(DType::Bool), 1) : below(index, length);
  }

  Expr pick_row(Expr index) const {
    const std::vector<int>& starts = plan_.operands.starts;
    const Expr inside = is_inside(index, starts.back());
    const Expr row = select(inside, index, 0);
    const Expr vector = choose(row, {starts.begin() + 1, starts.end()}, *point_.trip, [&](size_t tile, Trip& trip) {
      return read_at(tiles_[tile], row - starts[tile], point_.sweep, trip);
    });
    return select(inside, vector, 0);
  }

  // If the loop's trips are not whole periods apart, they take turns.
  Expr shuffle_by_phase() const {
    const Sweep& all = point_.sweep;
    const int phases = plan_.period / std::gcd(plan_.period, all.step / lanes_);
    const int count = all.end - all.first;
    if (phases == 1 || count <= phases) return shuffle_by_case(all, *point_.trip);
    std::vector<int> ends(phases);
    std::iota(ends.begin(), ends.end(), 1);
    const Expr number = all.number();
    return choose(builder_.binary(LLVMURem, number, number.like(phases)), ends, *point_.trip,
                  [&](size_t arm, Trip& trip) {
                    const int phase = static_cast<int>(arm), up = phases - 1 - phase;
                    return shuffle_by_case({all.counter, all.unit * phases, (all.first + up) / phases,
                                            (all.end + up) / phases, all.step * phases, all.offset + phase * all.step},
                                           trip);
                  });
  }

  Expr shuffle_by_case(const Sweep& all, Trip& outer) const {
    const std::vector<ShuffleCase> cases =
        plan_.cases(all.offset + all.first * all.step, all.step, all.end - all.first);
    std::vector<int> ends;
    ends.reserve(cases.size());
    for (const ShuffleCase& each : cases) ends.push_back((ends.empty() ? all.first : ends.back()) + each.count);
    return choose(all.number(), ends, outer, [&](size_t number, Trip& trip) {
      const int end = ends[number], first = end - cases[number].count;
      Exprs vectors;
      for (const ShuffleCase::Source& source : cases[number].sources) {
        const Sweep sweep{all.counter, all.unit, first, end, source.step, source.col - first * source.step};
        vectors.push_back(read_at(tiles_[source.tile], point_.row, sweep, trip));
      }
      return pick_lanes(vectors, cases[number].picks);
    });
  }

  // An instruction takes two vectors, so each further one is merged into those before it.
  Expr pick_lanes(Exprs vectors, std::vector<int> picks) const {
    if (std::ranges::count(picks, ShuffleCase::kZero) > 0) {
      std::ranges::replace(picks, ShuffleCase::kZero, static_cast<int>(vectors.size()) * lanes_);
      vectors.push_back(builder_.zero(dtype_, lanes_));
    }
    std::ranges::replace(picks, ShuffleCase::kPadding, 0);
    if (dtype_ == DType::Bool)
      for (Expr& vector : vectors) vector = builder_.resize(vector, DType::I32);
    if (vectors.size() == 1) vectors.push_back(vectors[0]);
    Expr merged = vectors[0];
    for (int number = 1; number < vectors.size(); ++number) {
      std::vector<int> step(lanes_);
      for (int lane = 0; lane < lanes_; ++lane) {
        const int source = picks[lane] / lanes_, from = picks[lane] % lanes_;
        step[lane] = source == number ? lanes_ + from : source == 0 && number == 1 ? from : lane;
      }
      merged = builder_.shuffle(merged, vectors[number], step);
    }
    return dtype_ == DType::Bool ? unequal(merged, 0) : merged;
  }

  Expr line_of(Value tile) const { return context_.type(tile).rows() > 1 ? point_.row : builder_.int64(0); }

  Expr permute(Expr index) const {
    const Layout table = context_.layout(tiles_[0]);
    const char* instruction = lanes_ == 16 ? "llvm.x86.avx512.permvar.si.512" : "llvm.x86.avx2.permd";
    Expr found = builder_.zero(DType::I32, lanes_);
    for (int col = 0; col < table.cols; col += lanes_) {
      const Expr address = context_.view(tiles_[0]).at(line_of(tiles_[0]), builder_.int64(col));
      const Expr held = builder_.load(address, dtype_, lanes_);
      const Expr words = dtype_ == DType::F32 ? builder_.bit_cast(held, DType::I32) : builder_.resize(held, DType::I32);
      const Expr is_here = below(index - col, std::min(lanes_, table.cols - col));
      found = select(is_here, builder_.intrinsic(instruction, {}, {words, index}), found);
    }
    return dtype_ == DType::F32 ? builder_.bit_cast(found, dtype_) : builder_.resize(found, dtype_);
  }

  // Zero outside the tile.
  Expr read_memory(Value tile, Expr index) const {
    const ir::Type& type = context_.type(tile);
    const View view = context_.view(tile);
    const Expr inside = is_inside(index, type.extent(plan_.operands.axis)), wide = builder_.resize(index, DType::I64);
    if (plan_.operands.axis == 0) {
      const Expr col = type.cols() > 1 ? point_.col + builder_.lane_numbers(DType::I64, lanes_) : point_.col.like(0);
      const Expr offsets = builder_.splat(wide, lanes_) * view.pitch + col * view.element_bytes;
      return gather_lanes(context_, view.base, offsets, builder_.splat(inside, lanes_), dtype_);
    }
    if (index.lanes() == 1) return load_or_zero(context_, view.at(line_of(tile), wide), inside, dtype_);
    const Expr first = builder_.lane(index, 0);
    const Expr in_order = equal(index, first + builder_.lane_numbers(DType::I32, lanes_));
    const auto as_vector = [&] {
      return Exprs{builder_.load(view.at(line_of(tile), builder_.resize(first, DType::I64)), dtype_, lanes_)};
    };
    const auto one_by_one = [&] {
      const Expr line = view.at(line_of(tile), builder_.int64(0));
      return Exprs{gather_lanes(context_, line, wide * view.element_bytes, inside, dtype_)};
    };
    return builder_.branch(builder_.all(inside & in_order), as_vector, [&] {
      return builder_.branch(
          builder_.all(~inside), [&] { return Exprs{builder_.zero(dtype_, lanes_)}; }, one_by_one);
    })[0];
  }

  Point& point_;
  const Context& context_;
  Builder& builder_;
  const ShufflePlan& plan_;
  const std::span<const Value> tiles_;
  const DType dtype_;
  const int lanes_;
};

}  // namespace

Sweep Sweep::of_loop(Expr counter, int step, int cols, int offset) {
  if (!counter.is_constant()) return {counter, step, 0, cols / step, step, offset};
  return {counter.like(0), 1, 0, 1, 0, static_cast<int>(LLVMConstIntGetSExtValue(counter.ref)) + offset};
}

Expr Sweep::number() const { return counter.builder->binary(LLVMUDiv, counter, counter.like(unit)); }

Expr Sweep::col() const {
  if (step == 0) return counter.like(offset);
  return number() * step + offset;
}

Point& Trip::point(const Context& context, const Layout& domain, Expr row, const Sweep& sweep) {
  const std::tuple key{domain.rows, domain.cols, row.ref, sweep.unit, sweep.step, sweep.offset};
  return points_.try_emplace(key, context, domain, row, sweep, *this).first->second;
}

Expr emit_shuffle(Point& point, const ir::Op& op) { return ShuffleEmitter(point, op).emit(); }

}  // namespace zellige::cpu
