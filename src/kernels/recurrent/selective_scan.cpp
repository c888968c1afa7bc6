// Mamba 1. Each element of its state has a decay of its own, so no matrix product can take a chunk at once. An index
// carries the state [N, block] of a block of channels from token to token, and does all else a chunk at a time.
#include "recurrent/mamba.h"

namespace zellige {
namespace recurrent {
namespace {

using namespace lang;

constexpr int kScanChunk = 32;

struct ScanVariant {
  bool operator==(const ScanVariant&) const = default;

  int state_size, block, chunk;
};

// One block of channels of one sequence.
struct Channels {
  Channels(const Parameters& parameters, const ScanVariant& variant, const Sequence& sequence, const Expr& block)
      : parameters(parameters),
        own(cols(block * variant.block, variant.block)),
        down(rows(0, variant.state_size)),
        across(cols(0, variant.block)),
        tile{parameters, {sequence.number, own, down}, variant.state_size, variant.block},
        ends(parameters, own, {own}),
        rate(load_floats(parameters["A"], {own, down})) {}

  const Parameters& parameters;
  const Index own;           // among all channels
  const Index down, across;  // the sides of the state
  const StateTile tile;
  const MambaEnds ends;
  const Expr rate;
};

// A chunk's inputs, from which its tokens can be taken one by one.
class ScanChunk {
 public:
  ScanChunk(const Channels& channels, const Chunk& chunk)
      : x(chunk.load(channels.parameters["x"], {channels.own})),
        steps(channels.ends.steps(chunk)),
        channels_(channels),
        sizes_(staged(steps.size)),
        weighted_(staged(steps.size * x)),
        b_(staged(chunk.load(channels.parameters["B"], {cols(0, channels.tile.rows)}))),
        c_(staged(chunk.load(channels.parameters["C"], {cols(0, channels.tile.rows)}))) {}

  Expr size(const Expr& t) const { return load_floats(sizes_, {t, channels_.across}); }
  Expr weighted(const Expr& t) const { return load_floats(weighted_, {t, channels_.across}); }
  Expr b(const Expr& t) const { return load_floats(b_, {t, channels_.down}); }
  Expr c(const Expr& t) const { return load_floats(c_, {t, channels_.down}); }
  Expr decay(const Expr& t) const { return exp_of_decay(channels_.rate * size(t)); }
  Expr advanced(const Expr& t, const Expr& state) const { return fma(decay(t), state, b(t) * weighted(t)); }

  const Expr x;
  const MambaEnds::Steps steps;

 private:
  const Channels& channels_;
  const Ref sizes_, weighted_, b_, c_;
};

// A tile that a loop over a chunk's tokens fills, row by row. Rows past the chunk's end are zero.
class TokenRows {
 public:
  TokenRows(const Chunk& chunk, int width)
      : chunk_(chunk), width_(width), rows_(scratch(DType::F32, {chunk.size, width})) {}

  void set(const Expr& t, const Expr& vector) const {
    rows_.store({t, cols(0, width_)}, vector.rows() == 1 ? vector : transpose(vector));
  }
  Expr tile() const { return load_floats(rows_, {rows(0, chunk_.size, chunk_.count), cols(0, width_)}); }

 private:
  const Chunk& chunk_;
  int width_;
  Ref rows_;
};

Expr blocks_of_channels(const Parameters& parameters, const ScanVariant& variant) {
  return lang::ceil_div(parameters["x"].size(2), variant.block);
}

void trace_scan(const Signature& signature, const ScanVariant& variant) {
  const Parameters parameters(signature);
  const auto one_block = [&](const Sequence& sequence, const Expr& block) {
    const Channels channels(parameters, variant, sequence, block);
    Var state(channels.tile.initial());
    sequence.for_each_chunk(variant.chunk, [&](const Chunk& chunk) {
      const ScanChunk in(channels, chunk);
      const TokenRows y(chunk, variant.block);
      loop(0, chunk.count, [&](const Expr& t) {
        const Expr c = in.c(t);
        state = in.advanced(t, state);
        y.set(t, sum(state * c, 0));
      });
      chunk.store(parameters.result("out"), {channels.own}, channels.ends.output(chunk, y.tile(), in.x));
    });
    channels.tile.store_final(state);
  };
  grid_of_sequences(parameters, parameters["x"], blocks_of_channels(parameters, variant), one_block);
}

class ScanBackward {
 public:
  ScanBackward(const Channels& channels, const Expr& block)
      : channels_(channels),
        parameters_(channels.parameters),
        height_(channels.tile.rows),
        width_(channels.tile.cols),
        block_(block),
        d_state_(channels.tile.final_cotangent()),
        d_rate_(full(height_, width_, 0.0F)),
        d_skip_(full(1, width_, 0.0F)),
        d_bias_(full(1, width_, 0.0F)) {}

  void trace(const Checkpoints& checkpoints, const Sequence& sequence, int size) {
    const auto advance = [&](Var& state, const Tokens& span) {
      const ScanChunk in(channels_, span.chunk(0, size));
      loop(0, span.end - span.begin, [&](const Expr& t) { state = in.advanced(t, state); });
    };
    checkpoints.retrace(sequence, block_, channels_.tile, advance,
                        [&](Var& state, const Tokens& span) { undo(span.chunk(0, size), state); });
    channels_.tile.store_initial_gradient(d_state_);
    parameters_.gradient("A").store({sequence.number, channels_.own, channels_.down}, d_rate_);
    channels_.ends.store_totals(sequence.number, d_skip_, d_bias_);
  }

 private:
  void undo(const Chunk& chunk, Var& state) {
    const ScanChunk in(channels_, chunk);
    const Ref states = scratch(DType::F32, {chunk.size + 1, height_, width_});
    const auto before = [&](const Expr& t) -> Indices { return {t, channels_.down, channels_.across}; };
    const TokenRows y(chunk, width_);
    states.store(before(0), state);
    loop(0, chunk.count, [&](const Expr& t) {
      state = in.advanced(t, state);
      states.store(before(t + 1), state);
      if (parameters_.has("z")) y.set(t, sum(state * in.c(t), 0));
    });

    const Expr dy = channels_.ends.undo_output(
        chunk, [&] { return y.tile(); }, in.x);
    const Ref dy_rows = staged(dy);
    const TokenRows d_weighted(chunk, width_), d_size(chunk, width_), db(chunk, height_), dc(chunk, height_);
    // Adding to the sequence's total chunk by chunk keeps a long sum precise.
    Var d_rate(full(height_, width_, 0.0F));
    loop(0, chunk.count, [&](const Expr& step) {
      const Expr t = chunk.count - 1 - step, dy_row = load_floats(dy_rows, {t, channels_.across});
      dc.set(t, sum(load_floats(states, before(t + 1)) * dy_row, 1));
      const Expr d_after = fma(in.c(t), dy_row, d_state_);
      db.set(t, sum(d_after * in.weighted(t), 1));
      d_weighted.set(t, sum(d_after * in.b(t), 0));
      d_state_ = d_after * in.decay(t);
      const Expr d_exponent = d_state_ * load_floats(states, before(t));
      d_rate = fma(d_exponent, in.size(t), d_rate);
      d_size.set(t, sum(d_exponent * channels_.rate, 0));
    });
    d_rate_ += d_rate;

    const Expr d_product = d_weighted.tile();
    const Expr d_dt = (d_size.tile() + d_product * in.x) * in.steps.slope;
    chunk.store(parameters_.gradient("x"), {channels_.own}, channels_.ends.with_skip(d_product * in.steps.size, dy));
    chunk.store(parameters_.gradient("dt"), {channels_.own}, d_dt);
    parameters_.gradient("B").store(chunk.at({block_}, {cols(0, height_)}), db.tile());
    parameters_.gradient("C").store(chunk.at({block_}, {cols(0, height_)}), dc.tile());
    d_skip_ += sum(dy * in.x, 0);
    d_bias_ += sum(d_dt, 0);
  }

  const Channels& channels_;
  const Parameters& parameters_;
  const int height_, width_;
  const Expr block_;
  Var d_state_, d_rate_, d_skip_, d_bias_;
};

void trace_scan_backward(const Signature& signature, const ScanVariant& variant) {
  const Parameters parameters(signature);
  const Expr blocks = blocks_of_channels(parameters, variant);
  const Checkpoints checkpoints(parameters["x"], blocks, variant.chunk, variant.state_size, variant.block);
  grid_of_sequences(parameters, parameters["x"], blocks, [&](const Sequence& sequence, const Expr& block) {
    const Channels channels(parameters, variant, sequence, block);
    ScanBackward(channels, block).trace(checkpoints, sequence, variant.chunk);
  });
}

class Scan {
 public:
  Scan(const MambaInputs& inputs, const RecurrentOptions& options)
      : call_("selective_scan", "x", inputs.x, {"batch", "T", "channels"}, options), channels_(inputs.x.shape[2]) {
    call_.require_axes("A", inputs.A, {"channels", "N"});
    const int size = call_.state_size("N", inputs.A.shape[1]);
    call_.input("A", inputs.A, {channels_, size});
    call_.token_input("B", inputs.B, {size});
    call_.token_input("C", inputs.C, {size});
    add_mamba_inputs(call_, inputs);
    call_.state({channels_, size});
    variant_ = {size, call_.is_cpu() ? 64 : 16, kScanChunk};
  }

  RecurrentResult forward() {
    RecurrentResult result = call_.allocate();
    forward({result.out, result.final_state});
    return result;
  }

  void forward(const RecurrentViews& results) {
    call_.results(results);
    if (call_.has_few_tokens()) variant_.chunk = 1;
    call_.run("", trace_scan, variant_);
  }

  void backward(const MambaGradients& gradients, const RecurrentViews& cotangents) {
    add_mamba_gradients(call_, gradients, cotangents, call_.sequences());
    call_.gradient("dt", gradients.dt);
    call_.gradient_in_parts("B", gradients.B, ceil_div(channels_, variant_.block));
    call_.gradient_in_parts("C", gradients.C, ceil_div(channels_, variant_.block));
    call_.run("_backward", trace_scan_backward, variant_);
  }

 private:
  Call call_;
  int64_t channels_;
  ScanVariant variant_{};
};

}  // namespace
}  // namespace recurrent

RecurrentResult selective_scan(const MambaInputs& inputs, const RecurrentOptions& options) {
  return recurrent::Scan(inputs, options).forward();
}

void selective_scan_into(const RecurrentViews& results, const MambaInputs& inputs, const RecurrentOptions& options) {
  recurrent::Scan(inputs, options).forward(results);
}

void selective_scan_backward_into(const MambaGradients& gradients, const RecurrentViews& cotangents,
                                  const MambaInputs& inputs, const RecurrentOptions& options) {
  recurrent::Scan(inputs, options).backward(gradients, cotangents);
}

}  // namespace zellige
