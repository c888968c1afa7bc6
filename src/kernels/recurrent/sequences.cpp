#include "recurrent/sequences.h"

namespace zellige::recurrent {

using namespace lang;

Expr load_floats(const Ref& array, const Indices& indices) { return whole(cast(array.load(indices), DType::F32)); }

Ref staged(const Expr& tile) {
  const Ref copy = scratch(tile.dtype(), {tile.rows(), tile.cols()});
  copy.store({rows(0, tile.rows()), cols(0, tile.cols())}, tile);
  return copy;
}

Expr exp_of_decay(const Expr& x) {
  const Expr series = fma(x, fma(x, fma(x, fma(x, 1.0F / 24, 1.0F / 6), 0.5F), 1), 1);
  return where(abs(x) < 1.0F / 16, series, exp(x));
}

Expr silu(const Expr& x) { return x * sigmoid(x); }

Expr slope_of_silu(const Expr& x) {
  const Expr s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

Expr Chunk::is_real() const { return cast(row_indices(size), DType::I32) < cast(count, DType::I32); }

Indices Chunk::at(Indices before, const Indices& rest) const {
  before.insert(before.end(), {row, rows(start, size, count)});
  before.insert(before.end(), rest.begin(), rest.end());
  return before;
}

Chunk Tokens::chunk(const Expr& number, int size) const {
  const Expr start = begin + number * size;
  return {row, start, minimum(end - start, size), size};
}

void Tokens::for_each_chunk(int size, const std::function<void(const Chunk&)>& body) const {
  loop(0, chunks(size), [&](const Expr& number) { body(chunk(number, size)); });
}

void grid_of_sequences(const Parameters& parameters, const Ref& tokens, const Expr& places,
                       const std::function<void(const Sequence&, const Expr&)>& body) {
  const bool is_packed = parameters.has("cu_seqlens");
  const Expr count = is_packed ? parameters["cu_seqlens"].size(0) - 1 : tokens.size(0), length = tokens.size(1);
  const auto one_place = [&](const std::vector<TileRange>& at) {
    const Expr number = at[0].start;
    if (!is_packed) return body({{number, 0, length}, number}, at[1].start);
    // The results of a faulty table are replaced afterwards, so its loops need only end.
    const auto entry = [&](const Expr& i) { return cast(parameters["cu_seqlens"].at({i}), DType::I64); };
    const Expr begin = clamp(entry(number), 0, length);
    body({{0, begin, clamp(entry(number + 1), begin, length)}, number}, at[1].start);
  };
  grid({tiled(count, 1), tiled(places, 1)}, one_place, {.dynamic = is_packed});
}

Expr StateTile::initial() const {
  return parameters.has("initial_state") ? load_floats(parameters["initial_state"], at) : full(rows, cols, 0.0F);
}

void StateTile::store_final(const Expr& state) const {
  if (parameters.has("final_state", Role::Result)) parameters.result("final_state").store(at, state);
}

Expr StateTile::final_cotangent() const {
  const bool is_given = parameters.has("final_state", Role::Cotangent);
  return is_given ? load_floats(parameters.cotangent("final_state"), at) : full(rows, cols, 0.0F);
}

void StateTile::store_initial_gradient(const Expr& gradient) const {
  if (parameters.has("initial_state")) parameters.gradient("initial_state").store(at, gradient);
}

Checkpoints::Checkpoints(const Ref& tokens, const Expr& places, int span, int rows, int cols)
    : span_(span),
      states_(scratch(DType::F32, {tokens.size(0), places, floor_div(tokens.size(1), span), rows, cols})) {}

void Checkpoints::retrace(const Sequence& sequence, const Expr& place, const StateTile& tile, const Visit& advance,
                          const Visit& undo) const {
  const auto span = [&](const Expr& number) {
    const Chunk all = sequence.chunk(number, span_);
    return Tokens{all.row, all.start, all.start + all.count};
  };
  // A sequence's first span has no checkpoint. So in a row any two are a span apart, whichever sequences they serve.
  const auto before = [&](const Expr& number) -> Indices {
    return {sequence.row, place, floor_div(span(number).begin, span_) - 1, rows(0, tile.rows), cols(0, tile.cols)};
  };
  const Expr spans = sequence.chunks(span_);
  {
    Var state(tile.initial());
    loop(1, spans, [&](const Expr& number) {
      advance(state, span(number - 1));
      states_.store(before(number), state);
    });
  }
  loop(0, spans, [&](const Expr& step) {
    const Expr number = spans - 1 - step;
    Var state(full(tile.rows, tile.cols, 0.0F));
    when(
        number == 0, [&] { state = tile.initial(); }, [&] { state = load_floats(states_, before(number)); });
    undo(state, span(number));
  });
}

}  // namespace zellige::recurrent
