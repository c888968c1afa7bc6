#pragma once

#include <array>
#include <optional>

#include "attention/variant.h"
#include "masks/mask_data.h"
#include "masks/positions.h"
#include "masks/sequences.h"
#include "zellige/attention.h"

namespace zellige::attend {

// q, k and v, checked against each other and seen as [B, H, S, D].
struct Inputs {
  Inputs(const ArrayView& given_q, const ArrayView& given_k, const ArrayView& given_v, Layout layout);

  // The same view of a result, which lacks D if it is the lse.
  ArrayView canonical(const ArrayView& array) const;
  // In the caller's layout.
  std::vector<int64_t> shape_of(const ArrayView& canonical) const;
  std::vector<int64_t> out_shape() const;
  std::vector<int64_t> lse_shape() const;

  bool has_batch;
  Layout layout;
  ArrayView q, k, v;
};

// A whole call, checked. Nothing has run yet.
struct Problem : Inputs {
  Problem(const ArrayView& q, const ArrayView& k, const ArrayView& v, const AttentionOptions& options,
          const masking::Sequences* sequences = nullptr);

  masking::Extents extents() const {
    return sequences != nullptr ? sequences->extents(q.shape[1])
                                : masking::Extents{q.shape[0], q.shape[1], q.shape[2], k.shape[2]};
  }
  void check_outputs(const AttentionOutputs& outputs) const;
  void check_backward(const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                      const AttentionOutputs& outputs) const;

  const AttentionOptions& options;
  // If the arrays' one sample is packed. To the functions, to dropout and to q_offset, each sequence is then a sample.
  const masking::Sequences* sequences;
  double scale = 1;
  Mask mask;  // segment ids included
  masking::Offset offset;
  bool reads_offsets = false;        // they are an array, and can affect the result
  std::optional<ArrayView> kv_lens;  // [B]
  // In place of the options', if a RangeCheck cannot prove that it stays inside its tables. It has the same captures.
  std::optional<lang::Function> guarded_score;
  // If the tokens have been sorted, the position of each: int32 [B, Hq, Sq] and [B, Hkv, Sk].
  std::optional<std::array<ArrayView, 2>> positions;
  LeftInPlace left_in_place;
};

}  // namespace zellige::attend
