// A packed call is attention's own, with one sample of all the tokens and a table of blocks (masks/sequences.h).
#include "zellige/varlen.h"

#include "attention/passes.h"
#include "masks/host_masks.h"
#include "masks/sequences.h"
#include "zellige/support.h"
#include "zellige/target.h"

namespace zellige {
namespace {

using masking::MaskData;
using masking::Sequences;

template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail<Error>("[varlen_attention] ", parts...);
}

void require_integers(std::string_view name, const ArrayView& array, const ArrayView& q) {
  if (!is_integer(array.dtype)) refuse<TypeError>(name, " must hold integers, not ", to_string(array));
  if (array.device != q.device)
    refuse(name, " is on ", to_string(array.device), ", but q is on ", to_string(q.device),
           "; move them to one device");
}

void check_values(const Sequences::Bounds& side, std::string_view name, std::string_view tokens) {
  for (int64_t b = 0; b < side.cumulative.shape[0]; ++b) {
    const int64_t bound = side.origin(b);
    if (bound < 0 || bound > side.total)
      refuse(name, "[", b, "] is ", bound, ", but must be from 0 to the ", side.total, " tokens of ", tokens);
    if (b > 0 && bound < side.origin(b - 1)) {
      refuse(name, " must not decrease, but ", name, "[", b, "] is ", bound, " after ", side.origin(b - 1),
             "; to pad it, repeat its last entry");
    }
  }
  for (int64_t b = 0; side.used && b < side.used->shape[0]; ++b) {
    const int64_t room = side.origin(b + 1) - side.origin(b);
    if (side.length(b) < 0 || side.length(b) > room)
      refuse("kv_lens[", b, "] is ", side.length(b), ", but must be from 0 to that sequence's ", room, " keys");
  }
}

Sequences checked_sequences(const ArrayView& q, const ArrayView& k, const ArrayView& v, const PackedSequences& given,
                            const AttentionOptions& options) {
  if (q.rank != 3 || k.rank != 3 || v.rank != 3) {
    refuse("q, k and v must all be [T, H, D], but q is ", to_string(q), ", k is ", to_string(k), " and v is ",
           to_string(v));
  }
  attention_shape(q, k, v, Layout::BSHD);
  Sequences::Bounds queries{given.cu_q_lens, {}, q.shape[0]};
  Sequences::Bounds keys{given.cu_kv_lens.value_or(given.cu_q_lens), options.kv_lens, k.shape[0]};
  require_integers("cu_q_lens", queries.cumulative, q);
  require_integers("cu_kv_lens", keys.cumulative, q);
  if (queries.cumulative.rank != 1 || queries.cumulative.size() == 0)
    refuse("cu_q_lens must have the shape [B + 1], not ", to_string(queries.cumulative));
  const int64_t count = queries.cumulative.size() - 1;
  if (count > kMaxLength) refuse("a call may have at most ", kMaxLength, " sequences, not ", count);
  if (keys.cumulative.rank != 1 || keys.cumulative.size() != count + 1)
    refuse("cu_kv_lens must have the shape of cu_q_lens, [", count + 1, "], not ", to_string(keys.cumulative));
  if (!given.cu_kv_lens && k.shape[0] != q.shape[0])
    refuse("q has ", q.shape[0], " tokens and k has ", k.shape[0], ", so cu_kv_lens is needed");
  if (keys.used) {
    require_integers("kv_lens", *keys.used, q);
    if (keys.used->rank > 1 || (keys.used->size() != 1 && keys.used->size() != count))
      refuse("kv_lens must be one number or have the shape [B] = [", count, "], not ", to_string(*keys.used));
    if (keys.used->size() == 1) keys.used = ArrayView(keys.used->data, keys.used->dtype, {count}, {0}, q.device);
  }
  if (q.device.is_cpu()) {
    check_values(queries, "cu_q_lens", "q");
    check_values(keys, "cu_kv_lens", "k");
  }
  return {queries, keys, options.stream};
}

void require_host_bounds(const Sequences& sequences) {
  if (!sequences.is_on_host())
    refuse("a mask that is evaluated on the host needs NumPy arrays or CPU tensors; write it so that it can be traced");
}

// An array's rows and columns need only reach as far as the sequences do, which is checked as for any table.
Mask for_any_lengths(const Mask& mask, const Sequences& sequences) {
  const MaskData* given = MaskData::of(mask);
  if (given == nullptr) return mask;
  if (given->plan || given->holds_host_answers) refuse("a plan is for fixed lengths; pass its mask itself");
  if (mask.needs_host()) require_host_bounds(sequences);
  if (given->dense_shapes.empty()) return mask;
  MaskData data = *given;
  for (std::array<int64_t, 4>& shape : data.dense_shapes) shape[2] = shape[3] = 1;
  return MaskData::wrap(std::move(data));
}

lang::Expr id_of(const ArrayView& ids, const Sequences::Bounds& side, const lang::Expr& b, const lang::Expr& position) {
  if (is_float(ids.dtype)) refuse<TypeError>("segment_ids must hold integers, not ", to_string(ids));
  if (ids.rank != 1 || ids.shape[0] != side.total)
    refuse("segment_ids must have the shape [T] = [", side.total, "], not ", to_string(ids));
  return lang::Table(ids)(cast(lang::Table(side.cumulative)(b), DType::I64) + position);
}

// Less what the sequences see to.
AttentionOptions options_within(AttentionOptions options, const Sequences& sequences) {
  options.layout = Layout::BSHD;
  options.kv_lens.reset();
  options.mask = for_any_lengths(options.mask, sequences);
  if (!options.q_segment_ids || !options.kv_segment_ids) return options;
  const auto is_same_segment = [&](const std::vector<lang::Expr>& at) {
    const lang::Expr id = id_of(*options.q_segment_ids, sequences.queries, at[masking::kBatch], at[masking::kRow]);
    return id == id_of(*options.kv_segment_ids, sequences.keys, at[masking::kBatch], at[masking::kKey]);
  };
  options.mask = options.mask & MaskData::wrap({MaskData::trace(is_same_segment)});
  options.q_segment_ids = options.kv_segment_ids = std::nullopt;
  return options;
}

ArrayView as_one_row(const ArrayView& dense_or_vector) {
  const ArrayView& x = dense_or_vector;
  return (x.rank == 1 ? x : ArrayView(x.data, x.dtype, {x.size()}, x.device)).insert_axis(0).insert_axis(0);
}

class PackedCall {
 public:
  PackedCall(const ArrayView& q, const ArrayView& k, const ArrayView& v, const PackedSequences& given,
             const AttentionOptions& options)
      : sequences(checked_sequences(q, k, v, given, options)),
        options(options_within(options, sequences)),
        problem(q, k, v, this->options, &sequences) {
    if (problem.reads_offsets && may_have_faults()) sequences.offsets = problem.offset.array;
  }
  PackedCall(const PackedCall&) = delete;

  void run_forward(const AttentionOutputs& outputs) {
    attend::run_forward(problem, outputs);
    if (!may_have_faults() || outputs.out.size() == 0) return;
    std::vector<ArrayView> by_query{outputs.out};
    if (outputs.lse) by_query.push_back(outputs.lse->insert_axis(1));
    sequences.spoil(by_query, {}, {});
  }

  void run_backward(const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                    const AttentionOutputs& outputs) {
    attend::run_backward(problem, gradients, cotangents, outputs);
    if (!may_have_faults()) return;
    std::vector<ArrayView> sums;
    if (gradients.sinks) sums.push_back(as_one_row(*gradients.sinks));
    for (const TableGradient& table : gradients.tables) sums.push_back(as_one_row(table.gradient));
    sequences.spoil({gradients.q}, {gradients.k, gradients.v}, sums);
  }

  Sequences sequences;
  const AttentionOptions options;
  attend::Problem problem;

 private:
  bool may_have_faults() const { return !sequences.is_on_host() || is_precompiling(); }
};

}  // namespace

AttentionResult varlen_attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                 const PackedSequences& sequences, const AttentionOptions& options) {
  PackedCall call(q, k, v, sequences, options);
  AttentionResult result = attend::allocate_results(call.problem, options.return_lse);
  call.run_forward(result);
  return result;
}

void varlen_attention_into(const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                           const PackedSequences& sequences, const AttentionOptions& options) {
  PackedCall call(q, k, v, sequences, options);
  call.problem.check_outputs(outputs);
  call.run_forward(outputs);
}

AttentionGradients varlen_attention_backward(const AttentionCotangents& cotangents, const AttentionOutputs& outputs,
                                             const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                             const PackedSequences& sequences, const AttentionOptions& options,
                                             const std::vector<ArrayView>& tables) {
  PackedCall call(q, k, v, sequences, options);
  AttentionGradients gradients = attend::allocate_gradients(call.problem, tables);
  call.run_backward(attend::views_of(gradients, tables), cotangents, outputs);
  return gradients;
}

void varlen_attention_backward_into(const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                                    const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k,
                                    const ArrayView& v, const PackedSequences& sequences,
                                    const AttentionOptions& options) {
  PackedCall(q, k, v, sequences, options).run_backward(gradients, cotangents, outputs);
}

Mask evaluate_host_masks(const ArrayView& q, const ArrayView& k, const ArrayView& v, const PackedSequences& sequences,
                         const AttentionOptions& options) {
  const PackedCall call(q, k, v, sequences, options);
  return MaskData::wrap(masking::evaluate_host_masks(MaskData::copy_of(options.mask), call.problem.extents(),
                                                     call.problem.offset, options.stream));
}

AttentionListing explain_varlen_attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                          const PackedSequences& sequences, const AttentionOptions& options,
                                          const Target& target) {
  PackedCall call(q, k, v, sequences, options);
  return attend::explain_forward(call.problem, target);
}

AttentionListing explain_varlen_attention_backward(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                                   const PackedSequences& sequences, const AttentionOptions& options,
                                                   const Target& target) {
  PackedCall call(q, k, v, sequences, options);
  return attend::explain_backward(call.problem, target, {});
}

}  // namespace zellige
