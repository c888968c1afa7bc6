// The parts of attention's kernels that the forward and the backward pass have in common. Constructing one of these
// structs declares its members as the kernel's next parameters; Setup (setup.h) passes arguments of those names.
#pragma once

#include <optional>
#include <vector>

#include "attention/dropout.h"
#include "attention/scaling.h"
#include "attention/variant.h"
#include "attention/work_order.h"
#include "masks/positions.h"
#include "masks/visit_tables.h"
#include "zellige/signature.h"

namespace zellige::attend {

using lang::kAnySize;
using masking::SequenceBlocks;
using masking::VisitTables;

// Some consecutive tokens of one sample and head, in arrays [B, H, S] and [B, H, S, D].
struct TokenBlock {
  lang::Expr load(const lang::Ref& array, int width = 1) const;
  void store(const lang::Ref& array, const lang::Expr& tile) const;

  lang::Expr b, h;
  lang::Index tokens;                  // from `rows`
  std::optional<lang::Ref> positions;  // of the tokens in the arrays, if those are in another order
};

struct SharedParameters {
  const Variant& variant;
  std::optional<lang::Ref> marks = declare_marks();
  lang::Ref q = lang::input("q", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.head_size});
  lang::Ref k = lang::input("k", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.head_size});
  lang::Ref v = lang::input("v", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  lang::Expr scale = lang::parameter("scale", DType::F32);
  lang::Expr soft_cap = lang::parameter("soft_cap", DType::F32);
  masking::OffsetParameter offset{variant.offsets};
  std::optional<lang::Ref> sinks = vector_of("sinks", variant.sinks);
  std::optional<lang::Ref> kv_lens = vector_of("kv_lens", variant.kv_lens);
  std::optional<Dropout> dropout = variant.has_dropout ? std::optional(Dropout(variant.seed)) : std::nullopt;
  std::optional<lang::Ref> query_positions = positions_if_sorted("query_positions");
  std::optional<lang::Ref> key_positions = positions_if_sorted("key_positions");
  std::optional<lang::Captures> score = captures_of(variant.score);
  std::optional<lang::Captures> mask = captures_of(variant.inline_mask);
  std::optional<lang::Expr> sequence;  // once the arrays have been cut down to one of a packed call's

  std::optional<VisitTables> tables_for(masking::BlockShape shape) const;
  // Cuts q, k, v and `visits` down to the sequence of that block, which makes it the only sample of an ordinary call,
  // and the block one of its own.
  SequenceBlocks::Entry enter_sequence(const SequenceBlocks& blocks, std::optional<VisitTables>& visits, Work& work);
  // The user's `b`.
  lang::Expr sample(const lang::Expr& b) const { return sequence.value_or(b); }
  lang::Expr group_size() const { return trunc_div(q.size(1), k.size(1)); }
  lang::Expr kv_len(const lang::Expr& b) const;
  // A sample whose kv_lens or q_offset is out of range gets NaN, where the host could not refuse it.
  lang::Expr is_out_of_range(const lang::Expr& b) const;
  // The user's `i` and `j`, for rows of q and of k. The mask of a sorted call looks them up itself.
  lang::Expr query_position(const lang::Expr& b, const lang::Expr& h, const lang::Expr& row) const;
  lang::Expr key_position(const lang::Expr& b, const lang::Expr& kv_head, const lang::Expr& row) const;
  // Whether the score function, which gave `result` for `arguments`, hides the pair.
  lang::Expr score_hides(std::vector<lang::Expr> arguments, const lang::Expr& result) const;
  // For the arrays that LeftInPlace names.
  TokenBlock queries_in_place(const lang::Expr& b, const lang::Expr& h, const lang::Index& tokens) const {
    return {b, h, tokens, variant.left_in_place.queries ? query_positions : std::nullopt};
  }
  TokenBlock keys_in_place(const lang::Expr& b, const lang::Expr& h, const lang::Index& tokens) const {
    return {b, h, tokens, variant.left_in_place.keys ? key_positions : std::nullopt};
  }

  Scaling scaling() const { return {scale, soft_cap, variant.has_soft_cap, variant.scales_first || score.has_value()}; }

  std::optional<lang::Ref> declare_marks() const;
  std::optional<lang::Ref> positions_if_sorted(const std::string& name) const;
  static std::optional<lang::Ref> vector_of(const std::string& name, std::optional<DType> dtype);
  static std::optional<lang::Captures> captures_of(const std::optional<lang::FunctionCode>& code);
};

}  // namespace zellige::attend
