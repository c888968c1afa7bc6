#include "recurrent/mamba.h"

namespace zellige::recurrent {

using namespace lang;

void add_mamba_inputs(Call& call, const MambaInputs& inputs) {
  const Shape shape = linear::shape_of(inputs.x);
  call.token_input("dt", inputs.dt, {shape[2]});
  call.input("D", inputs.D, {shape[2]});
  call.token_input("z", inputs.z, {shape.begin() + 2, shape.end()});
  call.input("dt_bias", inputs.dt_bias, {shape[2]});
  const auto [low, high] = inputs.dt_limit;
  if (!(low <= high)) call.checks().refuse("dt_limit must run from low to high, not from ", low, " to ", high);
  call.number("dt_softplus", int64_t{inputs.dt_softplus});
  call.number("dt_low", low);
  call.number("dt_high", high);
}

void add_mamba_gradients(Call& call, const MambaGradients& gradients, const RecurrentViews& cotangents, int64_t parts) {
  call.cotangents(cotangents, gradients.initial_state);
  call.gradient("x", gradients.x);
  call.gradient("z", gradients.z);
  call.gradient_in_parts("A", gradients.A, parts);
  call.gradient_in_parts("D", gradients.D, parts);
  call.gradient_in_parts("dt_bias", gradients.dt_bias, parts);
}

MambaEnds::Steps MambaEnds::steps(const Chunk& chunk) const {
  Expr dt = chunk.load(parameters_["dt"], {own_});
  if (parameters_.has("dt_bias")) dt = dt + load_floats(parameters_["dt_bias"], {own_});
  const Expr is_soft = parameters_.number("dt_softplus") != 0;
  const Expr size = where(is_soft, maximum(dt, 0) + log1p(exp(-abs(dt))), dt), slope = where(is_soft, sigmoid(dt), 1);
  const Expr low = parameters_.number("dt_low"), high = parameters_.number("dt_high");
  return {where(chunk.is_real(), where(size < low, low, where(size > high, high, size)), 0),
          where((size < low) | (size > high) | !chunk.is_real(), 0, slope)};
}

Expr MambaEnds::with_skip(const Expr& tile, const Expr& term) const {
  return parameters_.has("D") ? tile + load_floats(parameters_["D"], {own_}) * term : tile;
}

Expr MambaEnds::output(const Chunk& chunk, const Expr& y, const Expr& x) const {
  return parameters_.has("z") ? with_skip(y, x) * silu(chunk.load(parameters_["z"], columns_)) : with_skip(y, x);
}

Expr MambaEnds::undo_output(const Chunk& chunk, const std::function<Expr()>& y, const Expr& x) const {
  const Expr d_out = chunk.load(parameters_.cotangent("out"), columns_);
  if (!parameters_.has("z")) return d_out;
  const Expr z = chunk.load(parameters_["z"], columns_);
  chunk.store(parameters_.gradient("z"), columns_, d_out * with_skip(y(), x) * slope_of_silu(z));
  return d_out * silu(z);
}

void MambaEnds::store_totals(const Expr& part, const Expr& d_skip, const Expr& d_bias) const {
  if (parameters_.has("D")) parameters_.gradient("D").store({part, own_}, d_skip);
  if (parameters_.has("dt_bias")) parameters_.gradient("dt_bias").store({part, own_}, d_bias);
}

}  // namespace zellige::recurrent
