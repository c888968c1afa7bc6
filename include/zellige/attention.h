#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "zellige/array.h"
#include "zellige/function.h"
#include "zellige/masks.h"

namespace zellige {

inline constexpr int64_t kMaxHeadSize = 512;

// Changes the scaled, capped float32 score of each pair.
class Score {
 public:
  using Body = std::function<lang::Expr(lang::Expr score, lang::Expr b, lang::Expr h, lang::Expr i, lang::Expr j)>;

  template <std::convertible_to<Body> Callable>
  Score(const Callable& body) : function_(traced(body)) {}

  const lang::Function& function() const { return function_; }
  void replace_tables(const std::function<Array(const Array&)>& replace) { function_ = function_.with_tables(replace); }

 private:
  static lang::Function traced(const Body& body);
  lang::Function function_;
};

enum class Layout : uint8_t { BHSD, BSHD };

// Arrays here must be on q's device. The tables of a mask or a score may also be on the host. A length, an offset or a
// table's index that is out of range, and could affect a result, is refused. Where only the GPU can tell, the rows that
// it affects are NaN.
struct AttentionOptions {
  Mask mask;  // or a Plan
  std::optional<Score> score;
  std::optional<double> scale;     // 1 / sqrt(D) by default
  std::optional<double> soft_cap;  // score = cap * tanh(score / cap)
  std::optional<ArrayView> sinks;  // [Hq] floats; each adds its exp to the softmax's denominator
  // [B, Sq] and [B, Sk], or without B; both or neither. A pair is visible only if its ids are equal.
  std::optional<ArrayView> q_segment_ids, kv_segment_ids;
  // Added to `i` for the mask and the score: a number, or integers of shape [] or [B], within kMaxOffset.
  std::variant<int64_t, ArrayView> q_offset = int64_t{0};
  // Integers of shape [] or [B], from 0 to Sk. Keys from there on cost nothing and may hold NaN.
  std::optional<ArrayView> kv_lens;
  // The share of the weights that is set to zero, from 0 to 1; the others grow to make up for it, and the lse is as
  // without. Which ones depends only on the seed and on (b, h, i + q_offset, j).
  double dropout = 0;
  // A number, or an array that holds one, or one that holds its high and its low 32 bits, as a JAX key does.
  std::variant<int64_t, ArrayView> seed = int64_t{0};
  Layout layout = Layout::BHSD;
  bool return_lse = false;
  // The backward pass then gives the same bits on every run, as the forward pass always does. It may be slower.
  bool deterministic = false;
  Stream stream;
};

// The results, in the caller's memory.
struct AttentionOutputs {
  ArrayView out;                 // [B, Hq, Sq, Dv], in q's dtype and layout
  std::optional<ArrayView> lse;  // float32, natural log, of out's shape less its last axis
  // Like the lse, and written only with a score function. Under a bias such as -1e30, float32 rounds away the part of
  // the lse that normalises the weights; the backward pass finds it here.
  std::optional<ArrayView> lse_remainder;
};

struct AttentionResult {
  Array out;
  Array lse, lse_remainder;  // if `return_lse` asks for them

  operator AttentionOutputs() const;
};

// softmax(q k^T) v over the visible keys, for q [B, Hq, Sq, D], k [B, Hkv, Sk, D] and v [B, Hkv, Sk, Dv]; B may be left
// out. A query that sees no key gives 0, and an lse of -inf (or its sink).
AttentionResult attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                          const AttentionOptions& options = {});

// The same into the caller's arrays, which may have any strides but may not overlap each other or the inputs.
void attention_into(const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                    const AttentionOptions& options = {});

// The gradients of a loss with respect to attention's results, with their shapes and dtypes.
struct AttentionCotangents {
  ArrayView out;
  std::optional<ArrayView> lse;
};

struct AttentionGradients {
  Array q, k, v;
  Array sinks;                // if there are any
  std::vector<Array> tables;  // float32, for each of the `tables` asked for
};

// The backward pass. `outputs` are the forward pass's, lse included, for the same inputs and options. `tables` are
// float arrays that the score function reads. Hidden pairs and rows that see nothing contribute nothing.
AttentionGradients attention_backward(const AttentionCotangents& cotangents, const AttentionOutputs& outputs,
                                      const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                      const AttentionOptions& options = {}, const std::vector<ArrayView>& tables = {});

struct TableGradient {
  ArrayView table;
  ArrayView gradient;  // of the table's shape, float32, dense and row-major, on q's device
};

// Each has the shape and dtype of what it is the gradient of.
struct AttentionGradientViews {
  ArrayView q, k, v;
  std::optional<ArrayView> sinks;
  std::vector<TableGradient> tables;
};

// The same into the caller's arrays, which are overwritten.
void attention_backward_into(const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                             const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k,
                             const ArrayView& v, const AttentionOptions& options = {});

// Checks q, k and v against each other, and gives the shape of `out`.
std::vector<int64_t> attention_shape(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                     Layout layout = Layout::BHSD);

// The options' mask, with tables of its HostMasks' answers for this call in their place. Give it to both passes, and
// the backward one sees what the forward one saw, without asking again.
Mask evaluate_host_masks(const ArrayView& q, const ArrayView& k, const ArrayView& v, const AttentionOptions& options);

// A name that ZELLIGE_GPU_SCHEDULE takes, and the head sizes that it applies to. It may be listed for several ranges.
struct GpuScheduleChoice {
  std::string name;
  bool is_backward;
  int narrowest, widest;
};
std::vector<GpuScheduleChoice> gpu_schedule_choices();

using AttentionListing = KernelListing;

// What such a call compiles to on a target, which this machine need not have, if no tokens are sorted.
AttentionListing explain_attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                   const AttentionOptions& options, const Target& target);
// Likewise for its backward pass.
AttentionListing explain_attention_backward(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                            const AttentionOptions& options, const Target& target,
                                            const std::vector<ArrayView>& tables = {});

}  // namespace zellige
