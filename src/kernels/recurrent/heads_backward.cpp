// The chunks of heads.h in reverse. An index takes some of a group's heads, one after another, and adds up their
// gradients of q and k in a part of its own, so that no sum depends on which thread ran first.
#include "recurrent/heads.h"

namespace zellige::recurrent {
namespace {

using namespace lang;

constexpr int kChunksInSpan = 8;

class HeadBackward {
 public:
  HeadBackward(const Head& head, const Sequence& sequence, const Expr& part, const Expr& is_first_of_part)
      : head_(head),
        parameters_(head.parameters),
        size_(head.variant.chunk),
        sequence_(sequence),
        tile_(head.state_of(sequence)),
        part_(part),
        is_first_of_part_(is_first_of_part),
        d_state_(tile_.final_cotangent()),
        d_rate_(full(size_, 1, 0.0F)),
        d_skip_(full(size_, 1, 0.0F)),
        d_bias_(full(size_, 1, 0.0F)) {}

  void trace(const Checkpoints& checkpoints, const Expr& place) {
    const auto advance = [&](Var& state, const Tokens& span) {
      span.for_each_chunk(size_, [&](const Chunk& chunk) { take(chunk, state); });
    };
    checkpoints.retrace(sequence_, place, tile_, advance, [&](Var& state, const Tokens& span) { undo(span, state); });
    tile_.store_initial_gradient(d_state_);
    if (!head_.variant.is_ssd) return;
    const Expr part = sequence_.number * head_.blocks + head_.block;
    parameters_.gradient("A").store({part, head_.head}, sum(d_rate_, 0));
    head_.ends.store_totals(part, sum(d_skip_, 0), sum(d_bias_, 0));
  }

 private:
  Update take(const Chunk& chunk, Var& state) const {
    const HeadChunk in = head_.load(chunk);
    const Decays decays(in.g);
    const Update update = head_.update(in, decays, state);
    state = Head::advanced(in, decays, state, update.u(in.beta));
    return update;
  }

  void undo(const Tokens& span, Var& state) {
    const bool is_ssd = head_.variant.is_ssd;
    const auto kept = [](int rows, int cols) { return scratch(DType::F32, {kChunksInSpan, rows, cols}); };
    const auto at = [](const Expr& number, int height, int width) -> Indices {
      return {number, rows(0, height), cols(0, width)};
    };
    const Ref states = kept(tile_.rows, tile_.cols);
    std::optional<Ref> errors, inverses;
    if (!is_ssd) errors = kept(size_, tile_.cols), inverses = kept(size_, size_);
    const Expr chunks = span.chunks(size_);
    loop(0, chunks, [&](const Expr& number) {
      states.store(at(number, tile_.rows, tile_.cols), state);
      const Update update = take(span.chunk(number, size_), state);
      if (!errors || !inverses || !update.inverse) return;
      errors->store(at(number, size_, tile_.cols), update.error);
      inverses->store(at(number, size_, size_), *update.inverse);
    });
    loop(0, chunks, [&](const Expr& step) {
      const Expr number = chunks - 1 - step;
      const Chunk chunk = span.chunk(number, size_);
      const HeadChunk in = head_.load(chunk);
      Update update{in.v};
      if (errors && inverses)
        update = {load_floats(*errors, at(number, size_, tile_.cols)),
                  load_floats(*inverses, at(number, size_, size_))};
      undo(chunk, in, update, load_floats(states, at(number, tile_.rows, tile_.cols)));
    });
  }

  // The gradient of a decay is kept as that of its logarithm, which is the decay's own times the decay.
  void undo(const Chunk& chunk, const HeadChunk& in, const Update& update, const Expr& state) {
    const Expr &q = in.q.values, &k = in.k.values;
    const Decays decays(in.g);
    const Expr u = update.u(in.beta);
    const Expr dy = head_.variant.is_ssd
                        ? head_.ends.undo_output(
                              chunk, [&] { return Head::read(in, decays, state, u); }, in.v)
                        : chunk.load(parameters_.cotangent("out"), head_.columns) * parameters_.number("scale");

    // Through the next state.
    const Expr du_of_state = decays.to_end * dot(k, d_state_);
    const Expr d_to_end = sum(du_of_state * u, 1);
    const Expr d_across = decays.across * sum(sum(d_state_ * state, 0), 1);
    Expr dk = dot(decays.to_end * u, transpose(d_state_));

    // Through the output.
    const Expr qk = dot(q, transpose(k)), d_qk = dot(dy, transpose(u)) * decays.between;
    const Expr du = dot(transpose(qk * decays.between), dy, du_of_state);
    const Expr d_read = decays.from_start * dy, dq_of_state = dot(d_read, transpose(state));
    Expr d_between = d_qk * qk, d_from_start = sum(dq_of_state * q, 1);
    add_key_gradient(chunk, head_.names.q, in.q, dot(d_qk, k, dq_of_state));
    dk = dot(transpose(d_qk), q, dk);
    d_state_ = dot(transpose(q), d_read, d_state_ * decays.across);

    // Through u.
    const Expr d_weighted = update.inverse ? dot(transpose(*update.inverse), du) : du, dv = in.beta * d_weighted;
    Expr d_beta = sum(d_weighted * update.error, 1);
    if (update.inverse) {
      const Expr d_overlap = where(is_earlier(size_), -dot(d_weighted, transpose(u)) * decays.between, 0);
      const Expr d_factor = d_overlap * dot(k, transpose(k)), d_kk = d_overlap * in.beta;
      const Expr d_predicted = -decays.from_start * dv, dk_of_state = dot(d_predicted, transpose(state));
      d_beta = d_beta + sum(d_factor, 1);
      d_between = d_between + d_factor * in.beta;
      d_from_start = d_from_start + sum(dk_of_state * k, 1);
      dk = dot(d_kk + transpose(d_kk), k, dk + dk_of_state);
      d_state_ = dot(transpose(k), d_predicted, d_state_);
    }
    add_key_gradient(chunk, head_.names.k, in.k, dk);
    chunk.store(parameters_.gradient(head_.names.v), head_.columns, head_.ends.with_skip(dv, dy));

    // A token's g is in each decay that starts before it and does not end before it.
    const Expr ending_later = dot(cast(!is_earlier(size_), DType::F32), where(is_earlier(size_), d_between, 0));
    const Expr dg =
        sum(where(is_earlier(size_), ending_later + transpose(d_to_end), transpose(d_from_start)), 1) + d_across;
    if (!head_.variant.is_ssd) {
      store_gate_gradient(chunk, "g", dg);
      store_gate_gradient(chunk, "beta", d_beta);
      return;
    }
    const Expr d_dt = (d_beta + dg * load_floats(parameters_["A"], {head_.head})) * in.dt_slope;
    store_gate_gradient(chunk, "dt", d_dt);
    d_rate_ += dg * in.beta;
    d_skip_ += sum(dy * in.v, 1);
    d_bias_ += d_dt;
  }

  void store_gate_gradient(const Chunk& chunk, std::string_view of, const Expr& column) const {
    parameters_.gradient(of).store(chunk.at({head_.block}, {head_.head}), column);
  }

  void add_key_gradient(const Chunk& chunk, std::string_view of, const Vectors& vectors, Expr gradient) const {
    if (vectors.inverse_norm)
      gradient = (gradient - vectors.values * sum(gradient * vectors.values, 1)) * *vectors.inverse_norm;
    Chunk written = chunk;
    written.count = where(is_first_of_part_, 0, chunk.count);
    const Ref& parts = parameters_.gradient(of);
    parts.store(chunk.at({part_}, head_.key_columns),
                gradient + load_floats(parts, written.at({part_}, head_.key_columns)));
  }

  const Head& head_;
  const Parameters& parameters_;
  const int size_;
  const Sequence& sequence_;
  const StateTile tile_;
  const Expr part_, is_first_of_part_;
  Var d_state_;
  Var d_rate_, d_skip_, d_bias_;  // of SSD's A, D and dt_bias, for each row of a chunk
};

}  // namespace

void trace_heads_backward(const Signature& signature, const HeadVariant& variant) {
  const Parameters parameters(signature);
  const Ref& keys = parameters[HeadNames(variant).k];
  const Expr parts = parameters.number("parts"), places = keys.size(2) * parts;
  const Checkpoints checkpoints(keys, places, kChunksInSpan * variant.chunk, variant.key_size, variant.block);
  grid_of_sequences(parameters, keys, places, [&](const Sequence& sequence, const Expr& place) {
    const auto first_of = [&](const Expr& at) { return floor_div(at * Head::count(parameters, variant), places); };
    const Expr first = first_of(place);
    loop(first, first_of(place + 1), [&](const Expr& number) {
      const Head head(parameters, variant, number);
      HeadBackward(head, sequence, place % parts, number == first).trace(checkpoints, place);
    });
  });
}

}  // namespace zellige::recurrent
