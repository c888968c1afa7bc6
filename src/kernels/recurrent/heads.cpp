#include "recurrent/heads.h"

namespace zellige::recurrent {
namespace {

using namespace lang;

constexpr float kNormEpsilon = 1e-6F;
// A decay below 2^-100 counts as zero. Its products would be subnormal, which is very slow on some CPUs.
constexpr float kLeastLogDecay = -69.3F;

Expr later_token(int chunk) { return cast(row_indices(chunk), DType::I32); }
Expr earlier_token(int chunk) { return cast(col_indices(chunk), DType::I32); }

Expr decay_by(const Expr& g) { return where(g < kLeastLogDecay, 0, exp_of_decay(maximum(g, kLeastLogDecay))); }

Expr blocks_of_head(const Parameters& parameters, const HeadVariant& variant) {
  return lang::ceil_div(parameters[HeadNames(variant).v].size(3), variant.block);
}

// Of 1 + `lower`, which is zero from the diagonal on. Each step joins the inverses of neighbouring diagonal blocks.
// A series of powers would take as many products, but its terms grow large and cancel when keys are alike.
Expr inverse_of_one_plus(const Expr& lower) {
  const Expr apart = later_token(lower.rows()) ^ earlier_token(lower.rows());
  Expr inverse = where(apart == 0, 1, where(apart == 1, -lower, 0));
  for (int side = 2; side < lower.rows(); side *= 2) {
    const Expr joining = where((apart >= side) & (apart < 2 * side), -lower, 0);
    inverse = dot(inverse, dot(joining, inverse), inverse);
  }
  return inverse;
}

// Both take the state through their tokens, and give q @ S.
Expr take_token(const Head& head, const HeadChunk& in, Var& state) {
  const Expr k = transpose(in.k.values), decay = decay_by(in.g);
  const Expr error = head.variant.is_ssd ? in.v : in.v - decay * sum(state * k, 0);
  state = fma(k, in.beta * error, state * decay);
  return sum(state * transpose(in.q.values), 0);
}

Expr take_chunk(const Head& head, const HeadChunk& in, Var& state) {
  const Decays decays(in.g);
  const Expr u = head.update(in, decays, state).u(in.beta), out = Head::read(in, decays, state, u);
  state = Head::advanced(in, decays, state, u);
  return out;
}

}  // namespace

Expr is_earlier(int chunk) { return earlier_token(chunk) < later_token(chunk); }
Expr is_not_later(int chunk) { return earlier_token(chunk) <= later_token(chunk); }

Decays::Decays(const Expr& g)
    : between(where(is_not_later(g.rows()), decay_by(cumsum(where(is_earlier(g.rows()), g, 0), 0)), 0)),
      from_start(decay_by(cumsum(g, 0))),
      to_end(transpose(decay_by(sum(where(is_earlier(g.rows()), g, 0), 0)))),
      across(decay_by(sum(g, 0))) {}

Head::Head(const Parameters& parameters, const HeadVariant& variant, const Expr& number)
    : parameters(parameters),
      variant(variant),
      names(variant),
      blocks(blocks_of_head(parameters, variant)),
      head(floor_div(number, blocks)),
      block(number % blocks),
      key_columns{floor_div(head * parameters[names.k].size(2), parameters[names.v].size(2)),
                  cols(0, variant.key_size)},
      columns{head, cols(block * variant.block, variant.block)},
      ends(parameters, head, columns) {}

Expr Head::count(const Parameters& parameters, const HeadVariant& variant) {
  return parameters[HeadNames(variant).v].size(2) * blocks_of_head(parameters, variant);
}

StateTile Head::state_of(const Sequence& sequence) const {
  Indices at = {sequence.number, head, rows(0, variant.key_size), columns[1]};
  if (variant.is_ssd) std::swap(at[2], at[3]);
  return {parameters, at, variant.key_size, variant.block};
}

HeadChunk Head::load(const Chunk& chunk) const {
  const auto vectors = [&](std::string_view name) -> Vectors {
    const Expr given = chunk.load(parameters[name], key_columns);
    if (!variant.normalizes) return {given};
    const Expr inverse_norm = rsqrt(sum(given * given, 1) + kNormEpsilon);
    return {given * inverse_norm, inverse_norm};
  };
  const Vectors q = vectors(names.q), k = vectors(names.k);
  const Expr v = chunk.load(parameters[names.v], columns);
  if (!variant.is_ssd) return {q, k, v, chunk.load(parameters["g"], {head}), chunk.load(parameters["beta"], {head})};
  const MambaEnds::Steps steps = ends.steps(chunk);
  return {q,          k,          v, where(chunk.is_real(), steps.size * load_floats(parameters["A"], {head}), 0),
          steps.size, steps.slope};
}

Update Head::update(const HeadChunk& in, const Decays& decays, const Expr& state) const {
  if (variant.is_ssd) return {in.v};
  const Expr& k = in.k.values;
  const Expr overlap = where(is_earlier(variant.chunk), dot(k, transpose(k)) * decays.between * in.beta, 0);
  return {in.v - decays.from_start * dot(k, state), inverse_of_one_plus(overlap)};
}

Expr Head::read(const HeadChunk& in, const Decays& decays, const Expr& state, const Expr& u) {
  const Expr scores = dot(in.q.values, transpose(in.k.values)) * decays.between;
  return dot(scores, u, decays.from_start * dot(in.q.values, state));
}

Expr Head::advanced(const HeadChunk& in, const Decays& decays, const Expr& state, const Expr& u) {
  return dot(transpose(in.k.values), decays.to_end * u, state * decays.across);
}

void trace_heads(const Signature& signature, const HeadVariant& variant) {
  const Parameters parameters(signature);
  const auto one_head = [&](const Sequence& sequence, const Expr& number) {
    const Head head(parameters, variant, number);
    const StateTile tile = head.state_of(sequence);
    Var state(tile.initial());
    sequence.for_each_chunk(variant.chunk, [&](const Chunk& chunk) {
      const HeadChunk in = head.load(chunk);
      const Expr y = (variant.chunk == 1 ? take_token : take_chunk)(head, in, state);
      chunk.store(parameters.result("out"), head.columns,
                  variant.is_ssd ? head.ends.output(chunk, y, in.v) : y * parameters.number("scale"));
    });
    tile.store_final(state);
  };
  grid_of_sequences(parameters, parameters.result("out"), Head::count(parameters, variant), one_head);
}

}  // namespace zellige::recurrent
