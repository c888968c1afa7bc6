// Attention over sequences that lie end to end.
#pragma once

#include <optional>
#include <vector>

#include "zellige/attention.h"

namespace zellige {

// Sequence b owns the rows of q from cu_q_lens[b] up to cu_q_lens[b + 1], and likewise those of k and v. Both are
// integers of shape [B + 1] on q's device. Bounds that run backwards or past their arrays are refused. Where only a GPU
// can tell, the rows from the first faulty sequence on are NaN.
struct PackedSequences {
  ArrayView cu_q_lens;
  std::optional<ArrayView> cu_kv_lens;  // the queries' by default
};

// As `attention` for each sequence, with q [Tq, Hq, D], k [Tk, Hkv, D] and v [Tk, Hkv, Dv], whatever the options'
// layout. The mask, the score function and dropout get the sequence as b, and positions within it. `q_offset` and
// `kv_lens` have an entry for each sequence, and segment ids one for each token. A token of no sequence sees nothing.
AttentionResult varlen_attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                 const PackedSequences& sequences, const AttentionOptions& options = {});

void varlen_attention_into(const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                           const PackedSequences& sequences, const AttentionOptions& options = {});

AttentionGradients varlen_attention_backward(const AttentionCotangents& cotangents, const AttentionOutputs& outputs,
                                             const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                             const PackedSequences& sequences, const AttentionOptions& options = {},
                                             const std::vector<ArrayView>& tables = {});

void varlen_attention_backward_into(const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                                    const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k,
                                    const ArrayView& v, const PackedSequences& sequences,
                                    const AttentionOptions& options = {});

// As for attention. The sequences must be on the host.
Mask evaluate_host_masks(const ArrayView& q, const ArrayView& k, const ArrayView& v, const PackedSequences& sequences,
                         const AttentionOptions& options);

// What the forward pass compiles to on a target, which this machine need not have.
AttentionListing explain_varlen_attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                          const PackedSequences& sequences, const AttentionOptions& options,
                                          const Target& target);
AttentionListing explain_varlen_attention_backward(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                                   const PackedSequences& sequences, const AttentionOptions& options,
                                                   const Target& target);

}  // namespace zellige
