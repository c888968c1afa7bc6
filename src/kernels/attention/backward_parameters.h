#pragma once

#include <cmath>

#include "attention/backward.h"
#include "attention/shared_parameters.h"
#include "attention/short_blocks.h"
#include "attention/table_gradients.h"

namespace zellige::attend {

struct BackwardParameters : SharedParameters {
  const BackwardVariant& backward;
  const BackwardSchedule& schedule = backward.schedule;
  ShortBlocks short_blocks{schedule.cuts_short_blocks && !variant.is_careful()};
  lang::Ref out = lang::input("out", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  lang::Ref lse = lang::input("lse", DType::F32, {kAnySize, kAnySize, kAnySize});
  lang::Ref lse_remainder = lang::input("lse_remainder", DType::F32, {kAnySize, kAnySize, kAnySize});
  lang::Ref d_out = lang::input("d_out", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  lang::Ref d_lse = lang::input("d_lse", DType::F32, {kAnySize, kAnySize, kAnySize});
  lang::Ref dq = lang::output("dq", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.head_size});
  lang::Ref dk = lang::output("dk", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.head_size});
  lang::Ref dv = lang::output("dv", variant.dtype, {kAnySize, kAnySize, kAnySize, variant.value_size});
  std::optional<lang::Ref> d_sinks =
      sinks ? std::optional(lang::output("d_sinks", sinks->dtype(), {kAnySize})) : std::nullopt;
  TableGradients tables{backward.tables};
  lang::Ref statistics = lang::output("statistics", DType::F32, {kAnySize, kAnySize, kRowStatistics, kAnySize});
  std::optional<lang::Ref> dq_sum = room_for_dq_sum();
  std::optional<lang::Expr> sequential_keys = schedule.sequential_keys.has_value()
                                                  ? std::optional(lang::parameter("sequential_keys", DType::Bool))
                                                  : std::nullopt;
  lang::Expr shares = schedule.shares > 1 ? clamp(lang::parameter("shares", DType::I32), 1, kMostShares)
                                          : lang::Expr(1);
  std::optional<VisitTables> by_keys = tables_for(schedule.blocks);
  std::optional<VisitTables> by_queries = schedule.has_two_passes ? tables_for(schedule.query_blocks) : std::nullopt;
  std::optional<SequenceBlocks> key_sequences = SequenceBlocks::declare_if(variant.is_packed, "key_sequences"),
                                query_sequences = SequenceBlocks::declare_if(
                                    variant.is_packed && schedule.has_two_passes, "query_sequences");
  // Each share's own sums, [B, Hkv * shares, Sk, D].
  std::optional<lang::Ref> dk_shares = room_for_shares(variant.head_size),
                           dv_shares = room_for_shares(variant.value_size);

  std::optional<lang::Ref> room_for_dq_sum() const {
    if (schedule.has_two_passes) return std::nullopt;
    return schedule.sums_in_dq ? dq : lang::output("dq_sum", DType::F32, {kAnySize, kAnySize, kAnySize, kAnySize});
  }

  std::optional<lang::Ref> room_for_shares(int width) const {
    if (schedule.shares == 1 || variant.is_careful()) return std::nullopt;
    return lang::scratch(DType::F32, {k.size(0), k.size(1) * shares, k.size(2), round_up(width, 4)});
  }

  lang::Expr key_blocks() const {
    return key_sequences ? key_sequences->size() : ceil_div(k.size(2), schedule.blocks.keys);
  }
  lang::Expr query_blocks() const {
    return query_sequences ? query_sequences->size() : ceil_div(q.size(2), schedule.query_blocks.queries);
  }
  // The parameters as that block of keys, or of queries, sees them; see `enter_sequence`.
  BackwardParameters for_block(Work& work, bool is_of_keys) const;

  // Has the key head's whole group done again if `condition`, a column, holds anywhere.
  void mark(const lang::Expr& b, const lang::Expr& kv_head, const lang::Expr& condition) const {
    if (!variant.is_careful()) marks->set({b, kv_head}, true, condition);
  }
  // Gives dQ its scale and stores it.
  void store_dq(const lang::Expr& b, const lang::Expr& h, const lang::Index& queries, const lang::Expr& sums) const;
  // What a sample's gradients are multiplied by on their way out.
  lang::Expr gain(const lang::Expr& b, const lang::Expr& usual) const {
    return kv_lens || variant.offsets ? where(is_out_of_range(b), NAN, usual) : usual;
  }

  // Scaling first, as the lse did, gives a row's largest score a weight of exactly 1 however large it is. One fused
  // operation is off by 1e-7 of the lse, which matters little in weights that are about to be rounded to 16 bits, until
  // the lse is so large that the careful kernel takes over.
  bool fuses_exponent() const { return schedule.narrow_weights && !score && !variant.is_careful(); }
  DType weight_dtype() const { return schedule.narrow_weights ? variant.dtype : DType::F32; }
};

// The grids that multiply, in backward_products.cpp. Both leave the scale out of the scores' gradient, and apply it to
// what they store.
void add_key_grid(const BackwardParameters& in);    // dK, dV, the tables and, without the other grid, the sum for dQ
void add_query_grid(const BackwardParameters& in);  // dQ
// One index of each.
void run_key_block(const BackwardParameters& all, Work work);
void run_query_block(const BackwardParameters& all, Work work);

}  // namespace zellige::attend
