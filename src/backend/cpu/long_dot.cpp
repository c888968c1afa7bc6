// A dot of a few rows whose right operand lies in long rows of an array, as a layer's weights do. It runs at the speed
// of memory, which is highest for a few streams that each go straight on. So the rows are dealt into runs of
// neighbours, and a pass takes one row from each run. It stops exactly where its operands do, and so needs no copy.
#include <algorithm>
#include <bit>

#include "backend/cpu/dot_shape.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kMinLongRow = 512;
constexpr int kBytesInFlight = 8192;  // of all streams together

// Two are faster than four, if that leaves enough sums to cover the latency of a multiply-add.
int streams_for(const ir::Program& program, const ir::Op& dot, const Target& target) {
  const int rows = program.type(dot.result()).rows(), bytes = bytes_of(program.type(dot.operands[1]).dtype);
  if (dot.attributes.transpose_b && rows == 1 && 2 * target.lanes * bytes >= kCacheLine) return 2;
  return std::min<int>(std::bit_floor<unsigned>(target.registers / 2 / rows), 4);
}

class LongDotEmitter {
 public:
  LongDotEmitter(const Context& context, const Step& step)
      : context_(context),
        builder_(context.builder),
        step_(step),
        op_(*step.op),
        lanes_(context.target.lanes),
        rows_(context.type(op_.result()).rows()),
        dtype_(context.type(op_.operands[1]).dtype),
        streams_(streams_for(context.program, op_, context.target)),
        left_(context.view(op_.operands[0])),
        right_(context.view(op_.operands[1])),
        result_(context.buffer(op_.result())),
        zero_(builder_.int64(0)),
        cols_(context.demanded(op_.result(), 1)),
        depth_(context.count(context.demands.depths[op_.result().id], depth_of(context.program, op_))) {}

  void emit() const { op_.attributes.transpose_b ? sum_along_rows() : add_scaled_rows(); }

 private:
  // Gets a vector from the same place in each stream. At the rows' ends, the lanes that are not `live` hold zeros.
  using Visitor = std::function<void(Expr place, const Exprs& vectors, Expr live, Exprs& carried)>;

  Exprs take_step(const Exprs& lines, Expr start, int step, const Visitor& visit, Exprs carried) const {
    const int bytes = right_.element_bytes;
    // An 8-bit float is widened by way of 16 bits, of which a register holds twice as many.
    const int together = is_float8(dtype_) ? std::min(step, 2 * lanes_) : lanes_;
    const Expr ahead = op_.attributes.transpose_b ? builder_.int64(kBytesInFlight / streams_) : right_.pitch;
    for (int first = 0; first < step; first += together) {
      const auto place_in = [&](Expr line) {
        return builder_.advance(builder_.advance(line, start * bytes), first * bytes);
      };
      Exprs wide;
      for (const Expr line : lines) {
        if (first * bytes % kCacheLine == 0) builder_.prefetch(place_in(builder_.advance(line, ahead)), true);
        wide.push_back(load_widened(context_.target, place_in(line), dtype_, together));
      }
      for (int part = 0; part < together; part += lanes_) {
        Exprs vectors = wide;
        for (Expr& each : vectors) each = some_lanes(each, part, lanes_);
        visit(start + (first + part), vectors, {}, carried);
      }
    }
    return carried;
  }

  // Goes along these rows of the right operand, by cache lines and then by vectors.
  Exprs walk(const Exprs& rows, Expr end, Exprs so_far, const Visitor& visit) const {
    Exprs lines;
    for (const Expr row : rows) lines.push_back(builder_.opaque(right_.at(row, zero_)));
    Expr done = zero_;
    for (const int step : {std::max(kCacheLine / right_.element_bytes, 2 * lanes_), lanes_}) {
      const Expr steps = whole_steps(end - done, step);
      so_far = builder_.loop(zero_, steps, so_far, [&](Expr number, const Exprs& carried) {
        return take_step(lines, done + number * step, step, visit, carried);
      });
      done = done + steps * step;
    }
    const auto finish = [&] {
      const Expr live = builder_.lane_numbers(DType::I32, lanes_) < builder_.resize(end - done, DType::I32);
      Exprs vectors, carried = so_far;
      for (const Expr line : lines) {
        const Expr part = builder_.load_where(live, builder_.advance(line, done * right_.element_bytes), dtype_);
        vectors.push_back(emit_cast(context_.target, part, dtype_, DType::F32));
      }
      visit(done, vectors, live, carried);
      return carried;
    };
    return builder_.branch(done < end, finish, [&] { return so_far; });
  }

  // With transpose_b, the lanes run along the contracted axis. A last run that is short repeats the last row.
  void sum_along_rows() const {
    const Visitor add = [&](Expr k, const Exprs& vectors, Expr live, Exprs& sums) {
      for (int r = 0; r < rows_; ++r) {
        const Expr address = left_.at(k.like(r), k);
        const Expr factors =
            live ? builder_.load_where(live, address, DType::F32) : builder_.load(address, DType::F32, lanes_);
        for (int i = 0; i < streams_; ++i)
          sums[r * streams_ + i] = builder_.multiply_add(factors, vectors[i], sums[r * streams_ + i]);
      }
    };
    const Expr passes = whole_steps(cols_ + (streams_ - 1), streams_);
    builder_.repeat(passes, 1, [&](Expr pass) {
      Exprs cols;
      for (int i = 0; i < streams_; ++i) cols.push_back(at_most(pass + passes * i, cols_ - 1));
      const Exprs zeros(rows_ * streams_, builder_.zero(DType::F32, lanes_));
      const Exprs totals = totals_of(walk(cols, depth_, zeros, add));
      for (int i = 0; i < zeros.size(); ++i)
        builder_.store(result_.at(pass.like(i / streams_), cols[i % streams_]),
                       builder_.lane(totals[i / lanes_], i % lanes_));
    });
  }

  // Otherwise each pass adds its rows to the result, which stays in the cache.
  void add_rows(const Exprs& depths) const {
    Exprs factors;
    for (int r = 0; r < rows_; ++r) {
      for (const Expr k : depths) {
        const Expr address = op_.attributes.transpose_a ? left_.at(k, k.like(r)) : left_.at(k.like(r), k);
        factors.push_back(builder_.splat(builder_.load(address, DType::F32), lanes_));
      }
    }
    walk(depths, cols_, {}, [&](Expr col, const Exprs& vectors, Expr /*live*/, Exprs& /*carried*/) {
      auto factor = factors.begin();
      for (int r = 0; r < rows_; ++r) {
        const Expr address = result_.at(col.like(r), col);
        Expr sum = builder_.load(address, DType::F32, lanes_);
        for (const Expr each : vectors) sum = builder_.multiply_add(*factor++, each, sum);
        builder_.store(address, sum);
      }
    });
  }

  void add_scaled_rows() const {
    builder_.repeat(rows_, 1, [&](Expr row) {
      builder_.repeat(rounded_up(cols_, lanes_), lanes_, [&](Expr col) {
        builder_.store(result_.at(row, col), op_.operands.size() > 2
                                                 ? Point(context_, step_, row, col).read_lanes(op_.operands[2])
                                                 : builder_.zero(DType::F32, lanes_));
      });
    });
    const Expr passes = whole_steps(depth_, streams_);
    builder_.loop(zero_, passes, [&](Expr pass) {
      Exprs depths;
      for (int i = 0; i < streams_; ++i) depths.push_back(pass + passes * i);
      add_rows(depths);
    });
    builder_.loop(passes * streams_, depth_, [&](Expr k) { add_rows({k}); });
  }

  const Context& context_;
  Builder& builder_;
  const Step& step_;
  const ir::Op& op_;
  const int lanes_, rows_;
  const DType dtype_;  // of the right operand
  const int streams_;
  const View left_, right_, result_;
  const Expr zero_;
  const Expr cols_, depth_;  // as many as matter
};

}  // namespace

bool is_long_dot(const ir::Program& program, const ir::Op& dot, bool loads_right) {
  const ir::Type& right = program.type(dot.operands[1]);
  return loads_right && program.type(dot.result()).rows() <= kMaxThinRows && right.cols() >= kMinLongRow;
}

bool is_long_dot(const GridPlan& plan, const ir::Op& dot) {
  const ir::Op* right = plan.fusion.definitions[dot.operands[1].id];
  return is_long_dot(plan.oriented.program, dot, right != nullptr && right->kind == ir::OpKind::Load);
}

void emit_long_dot(const Context& context, const Step& step) { LongDotEmitter(context, step).emit(); }

}  // namespace zellige::cpu
