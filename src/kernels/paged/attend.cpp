// Paged attention, for every target, in four grids:
//
//   plan      counts each sequence's work, so that the others can find the owner of an item by a search
//   prefill   takes a block of one head's queries through its keys, and writes the result
//   decode    takes a head group through one piece of its sequence's keys, into scratch
//   finish    merges each decode's pieces, and clears the rows that no sequence owns
//
// The host knows only the arrays' sizes, so each grid is as large as those allow.
//
// A NaN in a new token's value, or at the far end of a window, also spoils its neighbours that do not see it. The
// careful kernel (attention/repair.h) does their rows again, as a prefill.
#include "paged/attend.h"

#include <algorithm>

#include "attention/repair.h"
#include "attention/splits.h"
#include "paged/walk.h"
#include "zellige/attention.h"
#include "zellige/support.h"

namespace zellige::paged {
namespace {

using namespace lang;
using attend::OnlineSoftmax;

constexpr int kHeadsCleared = 8;

Expr blocks_in(const Expr& count, int size) { return trunc_div(count + (size - 1), size); }

// Runs the items worker, worker + workers, ... below `count`.
void take_turns(const Expr& worker, const Expr& workers, const Expr& count,
                const std::function<void(const Expr&)>& body) {
  const Expr first = as_int32(worker), stride = as_int32(workers);
  const Expr turns = where(first < count, trunc_div(count - first - 1, stride) + 1, 0);
  loop(0, turns, [&](const Expr& turn) { body(first + as_int32(turn) * stride); });
}

class Grids {
 public:
  Grids(const Variant& variant, const Schedule& schedule, bool is_careful)
      : in_{variant, schedule, is_careful},
        variant_(variant),
        schedule_(schedule),
        batch_(in_.batch),
        tokens_(in_.q.size(0)),
        sequences_(batch_.page_indices().size(0)),
        slots_(most_slots()),
        pieces_(slots_, variant.heads(), variant.value_size()) {}

  void trace() const {
    const int heads = variant_.heads();
    require(slots_ * heads <= INT32_MAX, "its decodes could need {} pieces for each head; split the batch", {slots_});
    batch_.plan(schedule_.planned_together,
                [&](const Sequence& sequence) { return count_work(within_table(sequence)); });

    const Expr prefills = minimum(sequences_, trunc_div(tokens_, schedule_.few_queries + 1));
    const Expr blocks = where(prefills > 0, trunc_div(tokens_, schedule_.prefill.rows) + prefills, 0);
    const auto prefill_index = [&](const Expr& index) {
      when(index < batch_.total(kPrefillBlocks) * heads, [&] { prefill(as_int32(index)); });
    };
    grid(blocks * heads, prefill_index, schedule_.prefill.grid);

    const int tiles_of_token = (variant_.group - 1) / schedule_.decode.rows + 1;
    const Expr decoders = minimum(slots_ * tiles_of_token * head_runs(), schedule_.decode_workers);
    const auto decode_index = [&](const Expr& worker) {
      const Expr count = batch_.total(kDecodePieces) * head_runs();
      take_turns(worker, decoders, count, [&](const Expr& item) { decode(item); });
    };
    grid(decoders, decode_index, schedule_.decode.grid);

    const Expr finishers = minimum(tokens_ * heads, schedule_.merge_workers);
    grid(finishers, [&](const Expr& worker) {
      take_turns(worker, finishers, batch_.total(kDecodeTokens) * heads, [&](const Expr& item) { merge(item); });
      clear_unowned_rows(worker, finishers);
    });
  }

  void trace_repair() const {
    const int height = schedule_.prefill.rows, heads = variant_.heads();
    const auto redo = [&](const Expr& item) {
      loop(0, batch_.claimed(), [&](const Expr& number) {
        const Sequence sequence = within_table(batch_.sequence(as_int32(number)));
        const Expr row = maximum(item * height, sequence.first_row);
        const Expr count = minimum((item + 1) * height, sequence.first_row + sequence.q_len) - row;
        loop(0, where(count > 0, heads, 0), [&](const Expr& head) {
          when(attend::has_any(whole(in_.marks.load({rows(row, height, count), head}))),
               [&] { attend_rows(sequence, as_int32(head), row - sequence.first_row, count); });
        });
      });
    };
    attend::for_each_marked(in_.marks, heads, height, schedule_.prefill.grid, redo);
  }

 private:
  // How a decode's keys are cut. It follows from the sequence's own lengths, and nothing else.
  struct Cuts {
    Expr first_block, end_block;
    attend::Splits splits;
  };

  Cuts cuts_of(const Sequence& sequence) const {
    const Expr first = trunc_div(in_.first_key(sequence.first_position()), schedule_.decode.keys);
    const Expr end = blocks_in(sequence.kv_len, schedule_.decode.keys);
    const Expr most = trunc_div(schedule_.most_splits, clamp(sequence.q_len, 1, schedule_.few_queries));
    return {first, end, {end - first, schedule_.shortest_split, most}};
  }

  Expr most_slots() const {
    const int few = schedule_.few_queries, keys = schedule_.decode.keys;
    const Expr seen = variant_.has_window ? minimum(in_.capacity(), in_.window + few + keys) : in_.capacity();
    const Expr splits = clamp(ceil_div(seen, keys * schedule_.shortest_split), 1, schedule_.most_splits);
    return minimum(sequences_ * schedule_.most_splits, minimum(tokens_, sequences_ * few) * splits);
  }

  Sequence within_table(Sequence sequence) const {
    sequence.kv_len = minimum(sequence.kv_len, as_int32(in_.capacity()));
    return sequence;
  }

  Sequence owner(Work kind, const Expr& item) const { return within_table(batch_.owner(kind, item)); }

  int head_runs() const { return variant_.kv_heads / schedule_.decode_heads; }
  Expr decode_tiles(const Expr& tokens) const { return blocks_in(tokens * variant_.group, schedule_.decode.rows); }

  // In the order of Work.
  std::vector<Expr> count_work(const Sequence& sequence) const {
    const Expr is_decode = sequence.q_len <= schedule_.few_queries;
    const Expr tokens = where(is_decode, sequence.q_len, 0), splits = cuts_of(sequence).splits.count;
    return {where(is_decode, 0, blocks_in(sequence.q_len, schedule_.prefill.rows)), decode_tiles(tokens) * splits,
            tokens * splits, tokens};
  }

  void prefill(const Expr& item) const {
    const Tiling& tiling = schedule_.prefill;
    const int heads = variant_.heads(), together = schedule_.heads_together;
    const Sequence sequence = owner(kPrefillBlocks, trunc_div(item, heads));
    const Expr own = item - batch_.before(kPrefillBlocks, sequence) * heads;
    const Expr blocks = blocks_in(sequence.q_len, tiling.rows);
    const Expr first_head = trunc_div(trunc_div(own, blocks), together) * together;
    const Expr place = own - first_head * blocks, width = minimum(heads - first_head, together);
    const Expr head = first_head + trunc_rem(place, width);
    const Expr offset = (blocks - 1 - trunc_div(place, width)) * tiling.rows;
    attend_rows(sequence, head, offset, minimum(sequence.q_len - offset, tiling.rows));
  }

  // `count` of a sequence's queries from `offset` on, in one tile.
  void attend_rows(const Sequence& sequence, const Expr& head, const Expr& offset, const Expr& count) const {
    const Tiling& tiling = schedule_.prefill;
    const Expr row = sequence.first_row + offset;
    const Expr lowest = sequence.first_position() + offset, highest = lowest + count - 1;
    const Expr positions = lowest + as_int32(row_indices(tiling.rows));
    const Walk walk{in_, tiling, sequence, trunc_div(head, variant_.group), positions, lowest, highest};
    // Rows do not mix, so those of the next sequence may come along.
    const auto queries = [&] { return whole(in_.q.load({rows(row, tiling.rows), head, cols(0, variant_.head_size)})); };
    OnlineSoftmax softmax(tiling.rows, in_.scaling().unit(), tiling.narrow, tiling.grid.skips_ones);
    const Expr end = blocks_in(maximum(highest + 1, 0), tiling.keys);
    const Expr sums = walk.run(queries, trunc_div(in_.first_key(lowest), tiling.keys), end, softmax);
    write(sequence, rows(row, tiling.rows, count), head, sums, softmax);
  }

  // Neighbouring items differ in their key head, and so read the same pages.
  void decode(const Expr& item) const {
    const Tiling& tiling = schedule_.decode;
    const int group = variant_.group;
    const Expr piece = trunc_div(item, head_runs()), kv_head = trunc_rem(item, head_runs()) * schedule_.decode_heads;
    const Sequence sequence = owner(kDecodePieces, piece);
    const Expr own = piece - batch_.before(kDecodePieces, sequence), tiles = decode_tiles(sequence.q_len);
    const Expr split = trunc_div(own, tiles);
    const Expr packed = trunc_rem(own, tiles) * tiling.rows + as_int32(row_indices(tiling.rows));
    const Expr token = trunc_div(packed, group), member = trunc_rem(packed, group);
    const Expr is_live = token < sequence.q_len;

    const Cuts cuts = cuts_of(sequence);
    const Expr first = cuts.first_block + split * cuts.splits.length, lowest = sequence.first_position();
    const Walk walk{in_, tiling, sequence, kv_head, lowest + token, lowest, sequence.kv_len - 1};
    const Expr end = minimum(first + cuts.splits.length, cuts.end_block);
    const auto queries = [&](const Expr& head) {
      const Expr row = where(is_live, sequence.first_row + token, -1);
      return in_.q.at({row, head * group + member, col_indices(variant_.head_size)});
    };
    const auto finish = [&](const Expr& head, const Expr& sums, const OnlineSoftmax& softmax) {
      const Expr slot = batch_.before(kDecodeSlots, sequence) + token * cuts.splits.count + split;
      pieces_.store(slot, head * group + member, is_live, sums, softmax);
    };
    if (schedule_.decode_heads > 1) return walk.run_heads(schedule_.decode_heads, queries, first, end, finish);
    OnlineSoftmax softmax(tiling.rows,
                          in_.scaling().unit());  // memory bounds a decode, and fusing would cost it registers
    const Expr sums = walk.run([&] { return queries(kv_head); }, first, end, softmax);
    finish(kv_head, sums, softmax);
  }

  void merge(const Expr& item) const {
    const Expr number = trunc_div(item, variant_.heads()), head = trunc_rem(item, variant_.heads());
    const Sequence sequence = owner(kDecodeTokens, number);
    const Expr token = number - batch_.before(kDecodeTokens, sequence), splits = cuts_of(sequence).splits.count;
    OnlineSoftmax softmax(1, in_.scaling().unit());
    const Expr first_slot = batch_.before(kDecodeSlots, sequence) + token * splits;
    const Expr sums = pieces_.merge(first_slot, splits, head, schedule_.merged_together, softmax);
    write(sequence, rows(sequence.first_row + token, 1), head, sums, softmax);
  }

  void write(const Sequence& sequence, const Index& tokens, const Expr& head, const Expr& sums,
             const OnlineSoftmax& softmax) const {
    const OnlineSoftmax::Result result =
        in_.sinks ? softmax.finish(cast(in_.sinks->at({head}), DType::F32)) : softmax.finish();
    if (!in_.is_careful) in_.marks.store({tokens, head}, attend::is_spoilt(sums) & (sequence.q_len > 1));
    in_.lse.store({tokens, head}, result.lse);
    in_.out.store({tokens, head, cols(0, variant_.value_size())},
                  where(result.is_empty, 0.0, sums * (result.factor * in_.v_scale)));
  }

  void clear_unowned_rows(const Expr& worker, const Expr& workers) const {
    const int tiles = (variant_.heads() - 1) / kHeadsCleared + 1;
    const Expr first = batch_.first_row(), owned = batch_.end_row() - first;
    take_turns(worker, workers, (as_int32(tokens_) - owned) * tiles, [&](const Expr& item) {
      const Expr number = trunc_div(item, tiles), row = where(number < first, number, number + owned);
      const Index heads = rows(trunc_rem(item, tiles) * kHeadsCleared, kHeadsCleared);
      in_.out.store({row, heads, cols(0, variant_.value_size())}, 0.0);
      in_.lse.store({row, heads}, -INFINITY);
      in_.marks.store({row, heads}, false);
    });
  }

  const Parameters in_;
  const Variant& variant_;
  const Schedule& schedule_;
  const Batch& batch_;
  const Expr tokens_, sequences_, slots_;
  const attend::Pieces pieces_;
};

void trace_attention(const Variant& variant, const Schedule& schedule) { Grids(variant, schedule, false).trace(); }
void trace_repair(const Variant& variant, const Schedule& schedule) { Grids(variant, schedule, true).trace_repair(); }

}  // namespace

Schedule schedule_for(const linear::Site& site, const Model& model) {
  return (site.is_cpu() ? cpu_schedule : gpu_schedule)(site.target, model);
}

void run(const linear::Site& site, const Problem& problem, const Schedule& schedule, const ArrayView& out,
         const std::optional<ArrayView>& lse) {
  const PagedOptions& options = problem.options;
  const Variant variant{problem.model(), options.sliding_window.has_value(), options.soft_cap.has_value(),
                        !attend::Scaling::can_be_unit(problem.scale),
                        options.sinks ? std::optional(options.sinks->dtype) : std::nullopt};
  const Array marks = site.scratch(DType::Bool, {problem.q.shape[0], variant.heads()});
  NamedArguments arguments(16);
  arguments.add("marks", marks).add("q", problem.q).add("cache", problem.cache.pages);
  arguments.add("values", problem.cache.value_pages).add("out", out);
  arguments.add("lse", lse.value_or(ArrayView(nullptr, DType::F32, {0, variant.heads()}, out.device)));
  arguments.add("scale", problem.scale).add("v_scale", options.scales.v).add("soft_cap", options.soft_cap.value_or(1));
  arguments.add("window", std::min(options.sliding_window.value_or(kMaxLength), kMaxLength));
  Batch::add_arguments(problem.batch, arguments);
  arguments.add("sinks", options.sinks);
  site.run(cached_kernel("paged_attention", trace_attention, variant, schedule), arguments);
  if (attend::may_need_repair(marks))
    site.run(cached_kernel("paged_attention_repair", trace_repair, variant, schedule), arguments);
}

}  // namespace zellige::paged
