// Lays an operand out for a narrow dot (narrow_shape.h). On the way it rounds float32, and finds the smallest element.
#include "backend/cpu/elementwise.h"
#include "backend/cpu/narrow_shape.h"
#include "backend/cpu/steps.h"

namespace zellige::cpu {
namespace {

constexpr int kSourceRowsAhead = 8;  // the hardware does not prefetch from one row of a tile to the next

// Takes `ways` runs that lie end to end, and gives their first elements, then their second, and so on.
Expr interleaved(Expr vector, int ways, int first = 0, int count = 0) {
  std::vector<int> picks(count > 0 ? count : vector.lanes());
  for (int i = 0; i < picks.size(); ++i) picks[i] = (first + i) / ways + (first + i) % ways * (vector.lanes() / ways);
  return vector.builder->shuffle(vector, vector, picks);
}

class NarrowPacker {
 public:
  NarrowPacker(const Context& context, const ir::Op& op)
      : context_(context),
        builder_(context.builder),
        pack_(context.program, op, context.target),
        lanes_(pack_.lanes),
        in_word_(4 / bytes_of(pack_.dtype)),
        source_dtype_(context.type(op.operands[0]).dtype),
        source_op_(context.fusion.definitions[op.operands[0].id]),
        source_(context.view(op.operands[0])),
        start_(context.buffer(op.result()).base),
        depth_(context.reach(context.demands.of_tiles[op.result().id][0].edges, pack_.depth, pack_.granule(0))),
        width_(context.reach(context.demands.of_tiles[op.result().id][1].edges, pack_.width)) {}

  void emit() const {
    Exprs least;
    if (pack_.instruction.emit_without_flushing)
      least = {builder_.constant(builder_.type_of(DType::I16, 2 * lanes_), -1)};
    least = pack_.transposes() ? transpose_rows(least) : pack_.is_turned ? copy_rows(least) : interleave_rows(least);
    if (!least.empty()) {
      const Expr all = builder_.intrinsic("llvm.vector.reduce.umin", {least[0].type()}, least);
      builder_.store(start_, builder_.resize(all, DType::I32, false) >> 8);
    }
    if (pack_.instruction.offsets_left && pack_.panel_cols > 0) write_first_sums();
  }

 private:
  Expr as_words(Expr vector) const { return builder_.reinterpret(vector, builder_.type_of(DType::I32, lanes_)); }
  Expr steps_in(Expr count, int step) const { return (count + (step - 1)) / step; }

  // Twice a magnitude, less one, keeps the order of the others and makes zero the greatest.
  void note_least(Expr words, Exprs& least) const {
    if (least.empty()) return;
    const Expr halves = builder_.reinterpret(words, least[0].type()), key = halves + halves - 1;
    least[0] = builder_.intrinsic("llvm.umin", {key.type()}, {least[0], key});
  }

  Expr rounded_in_software(Exprs pieces) const {
    for (Expr& piece : pieces) piece = emit_cast(context_.target, piece, DType::F32, DType::BF16);
    return concatenate(pieces);
  }

  // The instruction takes a subnormal as zero. Exp2 gives none.
  Expr rounded(const Exprs& pieces) const {
    if (!context_.target.has_bfloat16) return rounded_in_software(pieces);
    const auto in_hardware = [&] {
      return Exprs{builder_.intrinsic_on_bits("llvm.x86.avx512bf16.cvtne2ps2bf16.512", {}, {pieces[1], pieces[0]},
                                              builder_.type_of(DType::BF16, 2 * lanes_))};
    };
    if (source_op_ != nullptr && source_op_->kind == ir::OpKind::Exp2) return in_hardware()[0];
    const auto is_subnormal = [&](Expr x) {
      const Expr subnormals = builder_.constant(builder_.type_of(DType::I32), 0x20);
      return builder_.intrinsic("llvm.x86.avx512.fpclass.ps.512", {}, {x, subnormals});
    };
    return builder_.branch(builder_.all(~(is_subnormal(pieces[0]) | is_subnormal(pieces[1]))), in_hardware,
                           [&] { return Exprs{rounded_in_software(pieces)}; })[0];
  }

  // From as many vectors of the source as a word has elements: those elements, end to end.
  Expr converted(const Exprs& pieces) const {
    if (source_dtype_ == DType::F32) return rounded(pieces);
    const Expr elements = emit_cast(context_.target, concatenate(pieces), source_dtype_, pack_.dtype);
    return pack_.instruction.offsets_left && pack_.panel_cols == 0 ? elements ^ 0x80 : elements;
  }

  void fetch_ahead(Expr address, int rows) const {
    if (source_op_ != nullptr && source_op_->kind == ir::OpKind::Load)
      builder_.prefetch(builder_.advance(address, source_.pitch * rows));
  }

  Expr place_of_column(Expr col) const {
    const Expr first = builder_.advance(start_, NarrowPack::kStart);
    if (pack_.panel_cols == 0 || pack_.width <= pack_.panel_cols)
      return builder_.advance(first, col * pack_.width_pitch);
    const Expr panel = builder_.binary(LLVMUDiv, col, col.like(pack_.panel_cols));
    return builder_.advance(first, panel * pack_.panel_pitch + (col - panel * pack_.panel_cols) * pack_.width_pitch);
  }

  // Each of `words` has a word for each column, and they follow one another along the depth from element `k` on.
  void store_groups(Expr k, Expr col, const Exprs& words) const {
    const int in_group = pack_.instruction.group_bytes() / 4;
    const Expr first = builder_.advance(place_of_column(col), k * (pack_.group_pitch / pack_.instruction.depth));
    for (int i = 0; i < words.size(); ++i) {
      const int group = i / in_group, part = i % in_group;
      const Expr whole = concatenate({words.begin() + group * in_group, words.begin() + (group + 1) * in_group});
      builder_.store(builder_.advance(first, group * pack_.group_pitch + part * 4 * lanes_),
                     interleaved(whole, in_group, part * lanes_, lanes_));
    }
  }

  Exprs interleave_rows(const Exprs& so_far) const {
    return builder_.repeat(steps_in(depth_, kDepthGranule), 1, so_far, [&](Expr step, const Exprs& before) {
      const Expr k = step * kDepthGranule;
      return builder_.repeat(steps_in(width_, lanes_), 1, before, [&](Expr vector, Exprs least) {
        const Expr col = vector * lanes_;
        Exprs words, pieces;
        for (int i = 0; i < kDepthGranule; ++i) {
          const bool may_overrun = pack_.depth % kDepthGranule != 0 && i >= pack_.depth % kDepthGranule;
          const Expr address = source_.at(may_overrun ? at_most(k + i, pack_.depth - 1) : k + i, col);
          fetch_ahead(address, kSourceRowsAhead);
          const Expr piece = builder_.load(address, source_dtype_, lanes_);
          pieces.push_back(may_overrun ? select(k + i < pack_.depth, piece, 0) : piece);
          if (pieces.size() < in_word_) continue;
          note_least(words.emplace_back(as_words(interleaved(converted(pieces), in_word_))), least);
          pieces.clear();
        }
        store_groups(k, col, words);
        return least;
      });
    });
  }

  // Of a source whose rows run along the depth.
  Exprs copy_row(Expr row, Expr to, int rows_ahead, const Exprs& so_far) const {
    const int run = pack_.granule(0), whole = pack_.depth / run, rest = pack_.depth % run;
    const auto copy_run = [&](Expr number, int count, Exprs least) {
      Exprs pieces(in_word_, builder_.zero(source_dtype_, lanes_));
      fetch_ahead(source_.at(row, number * run), rows_ahead);
      for (int first = 0; first < count; first += lanes_) {
        Expr& piece = pieces[first / lanes_];
        piece = builder_.load(source_.at(row, number * run + first), source_dtype_, lanes_);
        if (count - first < lanes_) piece = select(builder_.lane_numbers(DType::I32, lanes_) < count - first, piece, 0);
      }
      const Expr words = as_words(converted(pieces));
      note_least(words, least);
      builder_.store(builder_.advance(to, number * (4 * lanes_)), words);
      return least;
    };
    const Expr runs = whole == 0 ? builder_.int64(0) : at_most(steps_in(depth_, run), whole);
    Exprs least = builder_.repeat(runs, 1, so_far,
                                  [&](Expr number, const Exprs& before) { return copy_run(number, run, before); });
    if (rest == 0) return least;
    return builder_.branch(
        depth_ > whole * run, [&] { return copy_run(builder_.int64(whole), rest, least); },
        [&] { return Exprs(least); });
  }

  Exprs copy_rows(const Exprs& so_far) const {
    return builder_.repeat(width_, 1, so_far, [&](Expr row, const Exprs& least) {
      return copy_row(row, place_of_column(row), kSourceRowsAhead, least);
    });
  }

  // A vector's worth of rows become words in the staging area, and those are transposed as float32 would be.
  Exprs transpose_rows(const Exprs& so_far) const {
    const View staging = {builder_.advance(start_, pack_.staging), builder_.int64(pack_.staging_pitch), 4};
    return builder_.repeat(steps_in(width_, lanes_), 1, so_far, [&](Expr vector, const Exprs& before) {
      const Expr col = vector * lanes_;
      Exprs least = builder_.repeat(lanes_, 1, before, [&](Expr row, const Exprs& carried) {
        return copy_row(at_most(col + row, width_ - 1), staging.at(row, row.like(0)), lanes_, carried);
      });
      builder_.repeat(steps_in(depth_, kGroup * in_word_), 1, [&](Expr step) {
        Exprs groups;
        for (int i = 0; i < kGroup; ++i) {
          Exprs pieces;
          for (int row = i; row < lanes_; row += kGroup)
            pieces.push_back(builder_.load(staging.at(step.like(row), step * kGroup), DType::I32, kGroup));
          groups.push_back(concatenate(pieces));
        }
        store_groups(step * (kGroup * in_word_), col, transpose_groups(groups));
      });
      return least;
    });
  }

  // They cancel the 128 that is added to each of the left operand's bytes.
  void write_first_sums() const {
    const Expr zero = builder_.zero(DType::I32, lanes_), offsets = zero.like(int64_t{0x80808080});
    builder_.repeat(steps_in(width_, lanes_), 1, [&](Expr vector) {
      const Expr column = place_of_column(vector * lanes_);
      const auto add_group = [&](Expr group, const Exprs& sums) {
        const Expr words = builder_.load(builder_.advance(column, group * pack_.group_pitch), DType::I32, lanes_);
        return Exprs{pack_.instruction.emit(sums[0], offsets, words)};
      };
      const Exprs excess = builder_.repeat(steps_in(depth_, pack_.instruction.depth), 1, {zero}, add_group);
      builder_.store(builder_.advance(column, pack_.first_sums), -excess[0]);
    });
  }

  const Context& context_;
  Builder& builder_;
  const NarrowPack pack_;
  const int lanes_, in_word_;
  const DType source_dtype_;
  const ir::Op* source_op_;
  const View source_;
  const Expr start_, depth_, width_;  // as much as matters
};

}  // namespace

void emit_narrow_pack(const Context& context, const ir::Op& op) { NarrowPacker(context, op).emit(); }

}  // namespace zellige::cpu
