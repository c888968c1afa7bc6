// The causal convolution. A sequence's initial state stands before its first token, at the positions from -history
// on. Each chunk copies the positions that it reads into a window, so its taps need not know where they came from.
#include <algorithm>
#include <deque>

#include "recurrent/call.h"
#include "recurrent/sequences.h"

namespace zellige {
namespace recurrent {
namespace {

using namespace lang;

struct ConvolutionVariant {
  bool operator==(const ConvolutionVariant&) const = default;
  int history() const { return (width - 1) * dilation; }

  int width, dilation;
  bool has_silu;
  int block, chunk;
};

// A block of channels, in one of the "parts" into which each sequence's chunks are shared out.
class Strip {
 public:
  Strip(const Parameters& parameters, const ConvolutionVariant& variant, const Sequence& sequence, const Expr& place)
      : parameters_(parameters),
        variant_(variant),
        sequence_(sequence),
        length_(sequence.end - sequence.begin),
        parts_(parameters.number("parts")),
        part_(floor_div(place, blocks(parameters, variant))),
        own_(cols(place % blocks(parameters, variant) * variant.block, variant.block)),
        across_(cols(0, variant.block)),
        weights_(staged(load_floats(parameters["weight"], {own_, rows(0, variant.width)}))) {}

  static Expr blocks(const Parameters& parameters, const ConvolutionVariant& variant) {
    return lang::ceil_div(parameters["x"].size(2), variant.block);
  }

  void forward() const {
    const int size = variant_.chunk, history = variant_.history();
    loop(first_chunk(part_), first_chunk(part_ + 1), [&](const Expr& number) {
      const Expr y = convolved(window(number * size - history, history + size), size);
      sequence_.chunk(number, size).store(parameters_.result("out"), {own_}, variant_.has_silu ? silu(y) : y);
    });
    if (history == 0 || !parameters_.has("final_state", Role::Result)) return;
    when(part_ == 0, [&] {
      parameters_.result("final_state").store(in_state(0, history), with_state(length_ - history, history));
    });
  }

  void backward() const {
    const int size = variant_.chunk, history = variant_.history();
    std::deque<Var> d_weights;
    for (int tap = 0; tap < variant_.width; ++tap) d_weights.emplace_back(full(1, variant_.block, 0.0F));
    Var d_bias(full(1, variant_.block, 0.0F));
    // The chunks before the first are those of the initial state.
    const bool has_state = history > 0 && parameters_.has("initial_state");
    const Expr first = where(part_ == 0, has_state ? -ceil_div(history, size) : 0, first_chunk(part_));
    loop(first, first_chunk(part_ + 1), [&](const Expr& number) {
      const Expr start = number * size;
      const Ref values = window(start - history, size + 2 * history);
      const Ref ahead = staged(cotangent_of_sums(values, start, size + history));
      const Expr dy = run_of(ahead, 0, size);
      d_bias += sum(dy, 0);
      for (int tap = 0; tap < variant_.width; ++tap)
        d_weights[tap] += sum(dy * run_of(values, tap * variant_.dilation, size), 0);

      Expr through_out = dy * weight(variant_.width - 1);
      for (int tap = 0; tap + 1 < variant_.width; ++tap)
        through_out = fma(run_of(ahead, history - tap * variant_.dilation, size), weight(tap), through_out);
      Var dx(through_out);
      if (history > 0 && parameters_.has("final_state", Role::Cotangent)) {
        const Expr in_final = start - (length_ - history);
        when(in_final + size > 0,
             [&] { dx += load_floats(parameters_.cotangent("final_state"), in_state(in_final, size)); });
      }
      when(number >= 0, [&] { sequence_.chunk(number, size).store(parameters_.gradient("x"), {own_}, dx); });
      if (has_state)
        when(number < 0, [&] { parameters_.gradient("initial_state").store(in_state(start + history, size), dx); });
    });
    const Expr part = sequence_.number * parts_ + part_;
    for (int tap = 0; tap < variant_.width; ++tap) weights_.store({tap, across_}, d_weights[tap]);
    parameters_.gradient("weight").store({part, own_, rows(0, variant_.width)}, run_of(weights_, 0, variant_.width));
    if (parameters_.has("bias")) parameters_.gradient("bias").store({part, own_}, d_bias);
  }

 private:
  Expr first_chunk(const Expr& part) const { return floor_div(part * sequence_.chunks(variant_.chunk), parts_); }
  Expr weight(int tap) const { return load_floats(weights_, {tap, across_}); }
  Expr run_of(const Ref& copy, int start, int size) const { return load_floats(copy, {rows(start, size), across_}); }
  Indices in_state(const Expr& start, int size) const { return {sequence_.number, own_, rows(start, size)}; }

  // The rest takes the `size` positions from `start` on.
  static Expr is_before_sequence(const Expr& start, int size) {
    return cast(row_indices(size), DType::I32) < cast(clamp(-start, 0, size), DType::I32);
  }

  // Zeros after the sequence, but anything before it.
  Chunk positions(const Expr& start, int size) const {
    return {sequence_.row, sequence_.begin + start, clamp(length_ - start, 0, size), size};
  }

  Expr with_state(const Expr& start, int size) const {
    const int history = variant_.history();
    const StateTile earlier{parameters_, in_state(start + history, size), size, variant_.block};
    return where(is_before_sequence(start, size), earlier.initial(),
                 positions(start, size).load(parameters_["x"], {own_}));
  }

  Ref window(const Expr& start, int size) const {
    const Ref values = scratch(DType::F32, {size, variant_.block});
    const Indices all = {rows(0, size), across_};
    when(
        start < 0, [&] { values.store(all, with_state(start, size)); },
        [&] { values.store(all, positions(start, size).load(parameters_["x"], {own_})); });
    return values;
  }

  Expr convolved(const Ref& values, int size) const {
    Expr y = run_of(values, 0, size) * weight(0);
    for (int tap = 1; tap < variant_.width; ++tap)
      y = fma(run_of(values, tap * variant_.dilation, size), weight(tap), y);
    return parameters_.has("bias") ? y + load_floats(parameters_["bias"], {own_}) : y;
  }

  Expr cotangent_of_sums(const Ref& values, const Expr& start, int size) const {
    const Chunk chunk = positions(start, size);
    Expr dy = chunk.load(parameters_.cotangent("out"), {own_});
    if (variant_.has_silu) dy = dy * slope_of_silu(convolved(values, size));
    return where(chunk.is_real() & !is_before_sequence(start, size), dy, 0);
  }

  const Parameters& parameters_;
  const ConvolutionVariant& variant_;
  const Sequence& sequence_;
  const Expr length_, parts_, part_;
  const Index own_, across_;  // the block among all channels, and in a copy
  const Ref weights_;
};

void trace_convolution(const Signature& signature, const ConvolutionVariant& variant) {
  const Parameters parameters(signature);
  const Expr places = parameters.number("parts") * Strip::blocks(parameters, variant);
  grid_of_sequences(parameters, parameters["x"], places, [&](const Sequence& sequence, const Expr& place) {
    const Strip strip(parameters, variant, sequence, place);
    parameters.has("out", Role::Result) ? strip.forward() : strip.backward();
  });
}

class Convolution {
 public:
  Convolution(const ConvolutionInputs& inputs, const RecurrentOptions& options)
      : call_("causal_conv1d", "x", inputs.x, {"batch", "T", "channels"}, options),
        state_dtype_(options.initial_state.value_or(inputs.x).dtype) {
    call_.require_axes("weight", inputs.weight, {"channels", "W"});
    const int64_t channels = inputs.x.shape[2], width = inputs.weight.shape[1], dilation = inputs.dilation;
    if (width > kMaxConvolutionWidth) call_.checks().refuse("W may be at most ", kMaxConvolutionWidth, ", not ", width);
    const int64_t most = kMaxConvolutionHistory / std::max<int64_t>(width - 1, 1);
    if (dilation < 1 || dilation > most)
      call_.checks().refuse("with W = ", width, ", dilation must be from 1 to ", most, ", not ", dilation);
    call_.input("weight", inputs.weight, {channels, width});
    call_.input("bias", inputs.bias, {channels});
    variant_ = {static_cast<int>(width), static_cast<int>(dilation), inputs.silu, 64, 32};
    call_.state({channels, variant_.history()});

    if (call_.is_cpu()) {
      // A tile should be long in the direction in which x is dense.
      const bool has_dense_channels = inputs.x.strides[2] == 1;
      variant_.block = has_dense_channels ? 256 : 64;
      variant_.chunk = has_dense_channels ? 16 : 64;
    }
    const int64_t longest = ceil_div(inputs.x.shape[1], variant_.chunk);
    parts_ = call_.parts_to_fill(ceil_div(channels, variant_.block), longest);
    call_.number("parts", parts_);
  }

  RecurrentResult forward() {
    RecurrentResult result = call_.allocate(state_dtype_);
    forward({result.out, result.final_state});
    return result;
  }

  void forward(const RecurrentViews& results) {
    call_.results(results);
    if (call_.has_few_tokens()) variant_.chunk = 1;
    call_.run("", trace_convolution, variant_);
  }

  void backward(const ConvolutionGradients& gradients, const RecurrentViews& cotangents) {
    call_.cotangents(cotangents, gradients.initial_state);
    call_.gradient("x", gradients.x);
    call_.gradient_in_parts("weight", gradients.weight, call_.sequences() * parts_);
    call_.gradient_in_parts("bias", gradients.bias, call_.sequences() * parts_);
    call_.run("_backward", trace_convolution, variant_);
  }

 private:
  Call call_;
  DType state_dtype_;
  ConvolutionVariant variant_{};
  int64_t parts_ = 1;
};

}  // namespace
}  // namespace recurrent

RecurrentResult causal_conv1d(const ConvolutionInputs& inputs, const RecurrentOptions& options) {
  return recurrent::Convolution(inputs, options).forward();
}

void causal_conv1d_into(const RecurrentViews& results, const ConvolutionInputs& inputs,
                        const RecurrentOptions& options) {
  recurrent::Convolution(inputs, options).forward(results);
}

void causal_conv1d_backward_into(const ConvolutionGradients& gradients, const RecurrentViews& cotangents,
                                 const ConvolutionInputs& inputs, const RecurrentOptions& options) {
  recurrent::Convolution(inputs, options).backward(gradients, cotangents);
}

}  // namespace zellige
