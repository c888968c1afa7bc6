#pragma once

#include <cmath>

#include "attention/forward.h"
#include "attention/shared_parameters.h"
#include "attention/short_blocks.h"
#include "attention/softmax.h"
#include "attention/splits.h"

namespace zellige::attend {

struct ForwardParameters : SharedParameters {
  const Schedule& schedule;
  ShortBlocks short_blocks{schedule.cuts_short_blocks && !variant.is_careful()};
  lang::Ref out = lang::output("out", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  lang::Ref lse = lang::output("lse", DType::F32, {kAnySize, kAnySize, kAnySize});
  std::optional<lang::Ref> lse_remainder =
      score ? std::optional(lang::output("lse_remainder", DType::F32, {kAnySize, kAnySize, kAnySize})) : std::nullopt;
  std::optional<VisitTables> visits = tables_for(schedule.blocks);
  std::optional<SequenceBlocks> sequences = SequenceBlocks::declare_if(variant.is_packed, "query_sequences");
  lang::Expr pieces_marked =
      variant.splits_keys ? clamp(lang::parameter("pieces", DType::I32), 1, kMostPieces) : lang::Expr(1);
  lang::Expr most_pieces = variant.is_careful() ? lang::Expr(1) : pieces_marked;
  std::optional<Pieces> pieces =
      variant.splits_keys && !variant.is_careful()
          ? std::optional<Pieces>(std::in_place, q.size(0) * q.size(2) * most_pieces, q.size(1), variant.value_size)
          : std::nullopt;

  lang::Expr query_blocks() const {
    return sequences ? sequences->size() : ceil_div(q.size(2), schedule.blocks.queries);
  }
  // The parameters as that block sees them; see `enter_sequence`.
  ForwardParameters for_block(Work& work) const {
    ForwardParameters own = *this;
    if (!sequences) return own;
    const SequenceBlocks::Tokens queries = own.enter_sequence(*sequences, own.visits, work).queries;
    own.out = queries.of(out);
    own.lse = queries.of(lse);
    if (lse_remainder) own.lse_remainder = queries.of(*lse_remainder);
    return own;
  }
  lang::Expr first_slot(const lang::Expr& b, const lang::Expr& query) const {
    return (b * q.size(2) + query) * most_pieces;
  }

  // `h` is a scalar or a column.
  OnlineSoftmax::Result result_of(const OnlineSoftmax& softmax, const lang::Expr& b, const lang::Expr& h) const {
    const OnlineSoftmax::Result result = sinks ? softmax.finish(cast(sinks->at({h}), DType::F32)) : softmax.finish();
    if (!kv_lens && !variant.offsets) return result;
    const lang::Expr faulty = is_out_of_range(b);
    return {where(faulty, NAN, result.factor), result.is_empty & !faulty, where(faulty, NAN, result.lse),
            result.lse_remainder};
  }

  // `put(array, tile)` writes the tile's rows to their queries and heads.
  void write(const lang::Expr& sums, const OnlineSoftmax::Result& result,
             const std::function<void(const lang::Ref&, const lang::Expr&)>& put) const {
    put(lse, result.lse);
    if (lse_remainder) put(*lse_remainder, result.lse_remainder);
    put(out, where(result.is_empty, 0.0, sums * (dropout ? result.factor * dropout->gain() : result.factor)));
  }

  void write_rows(const lang::Expr& b, const lang::Expr& h, const lang::Index& queries, const lang::Expr& sums,
                  const OnlineSoftmax::Result& result) const {
    const TokenBlock block = queries_in_place(b, h, queries);
    write(sums, result, [&](const lang::Ref& array, const lang::Expr& tile) { block.store(array, tile); });
  }
};

}  // namespace zellige::attend
