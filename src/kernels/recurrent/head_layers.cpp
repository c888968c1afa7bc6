// The public calls of the gated delta rule and SSD.
#include <algorithm>
#include <cfloat>

#include "recurrent/heads.h"

namespace zellige {
namespace recurrent {
namespace {

// A longer chunk touches the state less often, but its own products grow with the square of its length.
constexpr int kHeadChunk = 16;

class HeadLayer {
 public:
  HeadLayer(const DeltaRuleInputs& inputs, const RecurrentOptions& options)
      : call("gated_delta_rule", "v", inputs.v, {"batch", "T", "H", "V"}, options),
        variant_{false, inputs.normalize_qk} {
    add_keys(inputs.q, inputs.k, inputs.v, "K");
    call.token_input("g", inputs.g, {heads_});
    call.token_input("beta", inputs.beta, {heads_});
    call.state({heads_, variant_.key_size, width_});
    const double scale = inputs.scale.value_or(1 / std::sqrt(variant_.key_size));
    if (!(std::abs(scale) <= FLT_MAX)) call.checks().refuse("scale must be finite, not ", scale);
    call.number("scale", scale);
  }

  HeadLayer(const MambaInputs& inputs, const RecurrentOptions& options)
      : call("ssd", "x", inputs.x, {"batch", "T", "H", "P"}, options), variant_{true, false} {
    add_keys(inputs.C, inputs.B, inputs.x, "N");
    call.input("A", inputs.A, {heads_});
    add_mamba_inputs(call, inputs);
    call.state({heads_, width_, variant_.key_size});
  }

  RecurrentResult forward() {
    RecurrentResult result = call.allocate();
    forward({result.out, result.final_state});
    return result;
  }

  void forward(const RecurrentViews& results) {
    call.results(results);
    if (call.has_few_tokens()) variant_.chunk = 1;
    call.run("", trace_heads, variant_);
  }

  int64_t blocks() const { return ceil_div(width_, variant_.block); }

  // After the other gradients have been named.
  void backward(const OptionalView& dq, const OptionalView& dk) {
    const HeadNames names(variant_);
    const int64_t parts = call.parts_to_fill(groups_, heads_ / groups_ * blocks());
    call.gradient_in_parts(names.q, dq, parts);
    call.gradient_in_parts(names.k, dk, parts);
    call.number("parts", parts);
    call.run("_backward", trace_heads_backward, variant_);
  }

  Call call;

 private:
  void add_keys(const ArrayView& q, const ArrayView& k, const ArrayView& v, const char* size_name) {
    const HeadNames names(variant_);
    call.require_axes(names.k, k, {"batch", "T", "G", size_name});
    groups_ = k.shape[2], heads_ = v.shape[2], width_ = v.shape[3];
    variant_.key_size = call.state_size(size_name, k.shape[3]);
    if (heads_ % groups_ != 0)
      call.checks().refuse("the ", groups_, " heads of ", names.k, " must divide the ", heads_, " of ", names.v);
    call.token_input(names.k, k, {groups_, k.shape[3]});
    call.token_input(names.q, q, {groups_, k.shape[3]});
    schedule();
  }

  // A block of the state should stay in a CPU's first cache. On a GPU it must fit in shared memory, with its cotangent.
  void schedule() {
    const int narrow = call.shared_bytes() > 64 * 1024 ? 16 : 8;
    const int widest = call.is_cpu() ? 64 : variant_.key_size > 128 ? narrow : 32;
    variant_.block =
        static_cast<int>(std::min(width_, round_up(ceil_div(width_, ceil_div(width_, widest)), std::min(widest, 16))));
    variant_.chunk = kHeadChunk;
  }

  HeadVariant variant_;
  int64_t groups_ = 0, heads_ = 0, width_ = 0;
};

}  // namespace
}  // namespace recurrent

using recurrent::HeadLayer;

RecurrentResult gated_delta_rule(const DeltaRuleInputs& inputs, const RecurrentOptions& options) {
  return HeadLayer(inputs, options).forward();
}

void gated_delta_rule_into(const RecurrentViews& results, const DeltaRuleInputs& inputs,
                           const RecurrentOptions& options) {
  HeadLayer(inputs, options).forward(results);
}

void gated_delta_rule_backward_into(const DeltaRuleGradients& gradients, const RecurrentViews& cotangents,
                                    const DeltaRuleInputs& inputs, const RecurrentOptions& options) {
  HeadLayer layer(inputs, options);
  layer.call.cotangents(cotangents, gradients.initial_state);
  layer.call.gradient("v", gradients.v);
  layer.call.gradient_in_parts("g", gradients.g, layer.blocks());
  layer.call.gradient_in_parts("beta", gradients.beta, layer.blocks());
  layer.backward(gradients.q, gradients.k);
}

RecurrentResult ssd(const MambaInputs& inputs, const RecurrentOptions& options) {
  return HeadLayer(inputs, options).forward();
}

void ssd_into(const RecurrentViews& results, const MambaInputs& inputs, const RecurrentOptions& options) {
  HeadLayer(inputs, options).forward(results);
}

void ssd_backward_into(const MambaGradients& gradients, const RecurrentViews& cotangents, const MambaInputs& inputs,
                       const RecurrentOptions& options) {
  HeadLayer layer(inputs, options);
  recurrent::add_mamba_gradients(layer.call, gradients, cotangents, layer.call.sequences() * layer.blocks());
  layer.call.gradient_in_parts("dt", gradients.dt, layer.blocks());
  layer.backward(gradients.C, gradients.B);
}

}  // namespace zellige
