#include <algorithm>
#include <numbers>

#include "linear/checks.h"
#include "linear/site.h"
#include "zellige/layers.h"

namespace zellige {
namespace {

using namespace lang;
using namespace linear;

// Each activation is x times a gate between 0 and 1.
struct Gate {
  Expr value, slope;
};

Gate gate_of(Activation activation, const Expr& x) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  if (activation == Activation::Gelu)
    return {0.5 + 0.5 * erf(x * (1 / sqrt2)), exp(-0.5 * x * x) * (inv_sqrtpi / sqrt2)};
  if (activation == Activation::Silu) {
    const Expr value = sigmoid(x);
    return {value, value * (1 - value)};
  }
  constexpr double kScale = 2 * sqrt2 * inv_sqrtpi, kCubic = 0.044715;
  const Expr value = sigmoid(kScale * x * (1 + kCubic * x * x));
  return {value, value * (1 - value) * kScale * (1 + 3 * kCubic * x * x)};
}

void trace_gated(const ArrayType& type, const int64_t& width, const Activation& activation, const bool& is_backward,
                 const bool& is_on_cpu) {
  const Ref gate = input_like("gate", type, width), up = input_like("up", type, width);
  const Ref out = output_like("out", type, width);
  const std::optional<ArrayType> if_backward = is_backward ? std::optional(type) : std::nullopt;
  const std::optional<Ref> cotangent = optional_input("cotangent", if_backward, width);
  const std::optional<Ref> up_gradient = optional_output("up_gradient", if_backward, width);

  const int tile_cols = static_cast<int>(std::min<int64_t>(width, is_on_cpu ? 1 << 15 : 512));
  std::vector<Tiling> axes;
  axes.reserve(type.rank);
  for (int axis = 0; axis < type.rank - 2; ++axis) axes.push_back(tiled(gate.size(axis), 1));
  axes.push_back(tiled(gate.size(type.rank - 2), std::clamp(2048 / tile_cols, 1, 64)));
  axes.push_back(tiled(width, tile_cols));
  grid(axes, [&](const std::vector<TileRange>& ranges) {
    Place leading;
    for (int axis = 0; axis < type.rank - 2; ++axis) leading.push_back(ranges[axis].start);
    const std::vector<Index> tile = at(leading, {rows(ranges.end()[-2]), cols(ranges.back())});
    const auto read = [&](const Ref& array) { return cast(array.load(tile), DType::F32); };
    const Expr x = read(gate), factor = read(up);
    const auto [value, slope] = gate_of(activation, x);
    if (!cotangent || !up_gradient) return out.store(tile, x * value * factor);
    const Expr incoming = read(*cotangent);
    out.store(tile, incoming * factor * (value + x * slope));
    up_gradient->store(tile, incoming * x * value);
  });
}

// The inputs are gate, up and perhaps a cotangent.
void run_gated(std::vector<ArrayView> inputs, std::vector<ArrayView> outputs, Activation activation,
               const Stream& stream) {
  const ArrayView first = inputs[0];
  Checks checks("gated_activation", "gate", first);
  for (size_t i = 1; i < inputs.size(); ++i)
    checks.input(i == 1 ? "up" : "the cotangent", inputs[i], shape_of(first), first.dtype);
  for (const ArrayView& output : outputs) checks.output("a result", output, shape_of(first), first.dtype);
  if (first.size() == 0) return;

  std::vector<ArrayView*> all;
  for (std::vector<ArrayView>* group : {&inputs, &outputs})
    for (ArrayView& array : *group) all.push_back(&(array = with_rank(array, std::max(array.rank, 2))));
  fold_leading_axes(all, all[0]->rank - 1);
  NamedArguments arguments;
  arguments.add("gate", inputs[0]).add("up", inputs[1]).add("out", outputs[0]);
  const bool is_backward = outputs.size() == 2;
  if (is_backward) arguments.add("cotangent", inputs[2]).add("up_gradient", outputs[1]);
  const Site site(first.device, stream);
  const int64_t width = inputs[0].shape[inputs[0].rank - 1];
  site.run(cached_kernel("gated_activation", trace_gated, ArrayType(inputs[0]), width, activation, is_backward,
                         site.is_cpu()),
           arguments);
}

}  // namespace

void gated_activation_into(const ArrayView& out, const ArrayView& gate, const ArrayView& up, Activation activation,
                           const Stream& stream) {
  run_gated({gate, up}, {out}, activation, stream);
}

void gated_activation_backward_into(const ArrayView& gate_gradient, const ArrayView& up_gradient,
                                    const ArrayView& cotangent, const ArrayView& gate, const ArrayView& up,
                                    Activation activation, const Stream& stream) {
  run_gated({gate, up, cotangent}, {gate_gradient, up_gradient}, activation, stream);
}

}  // namespace zellige
