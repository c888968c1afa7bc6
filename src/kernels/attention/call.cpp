#include "attention/call.h"

#include <algorithm>

#include "attention/repair.h"
#include "zellige/memory.h"
#include "zellige/target.h"

namespace zellige::attend {
namespace {

// Outside an array loads give zero and stores are dropped, so an absent one needs no kernel of its own.
ArrayView rows_or_empty(const Problem& problem, const std::optional<ArrayView>& array) {
  return array ? problem.canonical(*array) : ArrayView(nullptr, DType::F32, {0, 0, 0}, problem.q.device);
}

// It follows from the sizes alone, so the bits do not depend on the number of threads.
int64_t most_pieces(const Problem& problem, const Schedule& schedule) {
  const int64_t indices = std::max<int64_t>(schedule.indices(problem.q), 1);
  return std::min({schedule.indices_wanted / indices, problem.k.shape[2] / kShortestPiece, int64_t{kMostPieces}});
}

Demands demands_of(const Problem& problem) {
  const masking::MaskData* mask = masking::MaskData::of(problem.mask);
  const AttentionOptions& options = problem.options;
  return {.has_mask = mask != nullptr,
          .mask_reads_head = mask != nullptr && (mask->function.reads(masking::kHead) || !mask->host_masks.empty()),
          .is_heavy = options.score || options.soft_cap || options.dropout > 0,
          .deterministic = options.deterministic};
}

// What a schedule is chosen for. New lengths should cost a packed call no compile, so its sequences count as long,
// unless a few queries each meet many keys. The longest decides only whether there are several to share out.
Inputs typical_of(const Problem& problem) {
  constexpr int64_t kLong = 1 << 16, kKeysPerQueryOfDecode = 4;
  Inputs typical = problem;
  if (problem.sequences == nullptr) return typical;
  const int64_t samples = problem.k.shape[2] / std::max<int64_t>(problem.extents().kv_len, 1);
  for (ArrayView* array : {&typical.q, &typical.k, &typical.v}) {
    array->shape[0] = problem.options.deterministic ? 1 : std::max<int64_t>(samples, 1);
    array->shape[2] = kLong;
  }
  const int64_t queries = ceil_div(problem.q.shape[2], std::max<int64_t>(problem.sequences->count(), 1));
  if (queries <= kFewQueries && problem.k.shape[2] >= kKeysPerQueryOfDecode * problem.q.shape[2])
    typical.q.shape[2] = queries;
  return typical;
}

Schedule choose_forward(const Problem& problem, const Target& target) {
  const Inputs typical = typical_of(problem);
  Schedule schedule = target.is_gpu() ? gpu_schedule(target, typical.q, typical.k, typical.v, demands_of(problem))
                                      : cpu_schedule(target, typical.q, typical.k, typical.v);
  if (problem.sequences != nullptr) schedule.indices_wanted = 0;
  return schedule;
}

BackwardVariant choose_backward(const Problem& problem, const AttentionGradientViews& gradients, const Target& target) {
  const Inputs typical = typical_of(problem);
  const ArrayView &q = typical.q, &k = typical.k, &v = typical.v;
  const Demands demands = demands_of(problem);
  BackwardVariant variant{target.is_gpu()
                              ? gpu_backward_schedule(target, q, k, v, demands)
                              : cpu_backward_schedule(target, q, k, v, demands.deterministic, demands.has_mask)};
  if (problem.sequences != nullptr) variant.schedule.shares = 1;
  for (const TableGradient& wanted : gradients.tables) {
    const std::optional<Score>& score = problem.options.score;
    variant.tables.push_back(score ? score->function().place_of(wanted.table).value_or(-1) : -1);
  }
  variant.schedule.has_two_passes |=
      demands.deterministic && (variant.schedule.sequential_keys != true || !variant.tables.empty());
  if (problem.left_in_place.queries) variant.schedule.sums_in_dq = false;
  if (variant.schedule.has_two_passes) variant.schedule.sequential_keys.reset();
  return variant;
}

std::vector<masking::BlockShape> shapes_of(const BackwardVariant& variant) {
  if (variant.schedule.has_two_passes) return {variant.schedule.blocks, variant.schedule.query_blocks};
  return {variant.schedule.blocks};
}

Array add_marks(Setup& setup, const std::vector<int64_t>& shape, const Problem& problem) {
  Array marks = scratch_array(DType::Bool, shape, problem.q.device, problem.options.stream);
  setup.variant.repair = Repair::Marks;
  setup.arguments.add("marks", marks);
  return marks;
}

Variant careful(Variant variant) {
  variant.repair = Repair::Redoes;
  return variant;
}

void run_and_repair(const auto& call, const std::optional<Array>& marks, const Stream& stream) {
  call.kernel()(call.arguments(), stream);
  if (marks && may_need_repair(*marks)) call.repair_kernel()(call.arguments(), stream);
}

}  // namespace

ForwardCall::ForwardCall(const Problem& problem, const AttentionOutputs& outputs, const Target& target,
                         int64_t bit_pool_bytes)
    : schedule_(choose_forward(problem, target)), setup_(problem, {schedule_.blocks}, bit_pool_bytes) {
  NamedArguments& arguments = setup_.arguments;
  arguments.add("out", problem.canonical(outputs.out)).add("lse", rows_or_empty(problem, outputs.lse));
  if (problem.options.score) arguments.add("lse_remainder", rows_or_empty(problem, outputs.lse_remainder));
  setup_.add_visits();
  if (setup_.visits_differ_by_head()) schedule_.heads_packed = 1;
  int64_t pieces = most_pieces(problem, schedule_);
  if (!target.is_gpu()) {
    // Each costs its turn and its merging, even if a narrow mask leaves it empty, and starts with nothing prefetched.
    const int64_t keys = setup_.variant.has_visits ? setup_.visit_count() * schedule_.blocks.keys : problem.k.shape[2];
    pieces = std::min(pieces, ceil_div(keys, 2 * kShortestPiece));
  }
  setup_.variant.splits_keys = pieces > 1;
  if (pieces > 1) arguments.add("pieces", pieces);
  const int64_t indices = setup_.variant.is_packed
                              ? problem.q.shape[1] / schedule_.heads_packed * setup_.sequence_blocks[0].shape[0]
                              : schedule_.indices(problem.q);
  if (setup_.variant.has_visits || setup_.variant.score)
    marks_ = add_marks(setup_, {indices * std::max<int64_t>(pieces, 1), schedule_.rows()}, problem);
  arguments.line_up(kernel_.emplace(forward_kernel(setup_.variant, schedule_)));
}

Kernel ForwardCall::repair_kernel() const { return forward_kernel(careful(setup_.variant), schedule_); }

void ForwardCall::run(const Stream& stream) const { run_and_repair(*this, marks_, stream); }

BackwardCall::BackwardCall(const Problem& problem, const AttentionGradientViews& gradients,
                           const AttentionOutputs& outputs, const AttentionCotangents& cotangents, const Target& target,
                           int64_t bit_pool_bytes)
    : variant_(choose_backward(problem, gradients, target)), setup_(problem, shapes_of(variant_), bit_pool_bytes) {
  NamedArguments& arguments = setup_.arguments;
  const ArrayView& q = problem.q;
  arguments.add("out", problem.canonical(outputs.out)).add("lse", rows_or_empty(problem, outputs.lse));
  arguments.add("lse_remainder", rows_or_empty(problem, outputs.lse_remainder));
  arguments.add("d_out", problem.canonical(cotangents.out)).add("d_lse", rows_or_empty(problem, cotangents.lse));
  arguments.add("dq", problem.canonical(gradients.q)).add("dk", problem.canonical(gradients.k));
  arguments.add("dv", problem.canonical(gradients.v));
  if (problem.options.sinks)
    arguments.add("d_sinks", gradients.sinks.value_or(ArrayView(nullptr, problem.options.sinks->dtype, {0}, q.device)));
  for (const TableGradient& wanted : gradients.tables)
    arguments.add("", ArrayView(wanted.gradient.data, DType::F32, {wanted.gradient.size()}, q.device));

  // Rows are padded to 16 bytes, so that TMA can take them.
  const auto padded = [](int64_t size) { return ceil_div(size, 4) * 4; };
  arguments.add("statistics", keep_scratch({q.shape[0], q.shape[1], kRowStatistics, padded(q.shape[2])}, problem));
  if (!variant_.schedule.has_two_passes && !variant_.schedule.sums_in_dq)
    arguments.add("dq_sum", keep_scratch({q.shape[0], q.shape[1], q.shape[2], padded(q.shape[3])}, problem));
  if (const std::optional<bool> sequential = variant_.schedule.sequential_keys)
    arguments.add("sequential_keys", int64_t{*sequential});
  if (variant_.schedule.shares > 1) arguments.add("shares", int64_t{variant_.schedule.shares});
  setup_.add_visits();
  // Even with no mask, since queries may go unused and scores may be huge. Without queries, nothing clears the marks.
  const Array marks = add_marks(setup_, {q.shape[0], problem.k.shape[1]}, problem);
  if (q.size() > 0) marks_ = marks;
  arguments.line_up(kernel_.emplace(backward_kernel(setup_.variant, variant_)));
}

Kernel BackwardCall::repair_kernel() const { return backward_kernel(careful(setup_.variant), variant_); }

void BackwardCall::run(const Stream& stream) const { run_and_repair(*this, marks_, stream); }

const Array& BackwardCall::keep_scratch(const std::vector<int64_t>& shape, const Problem& problem) {
  return scratch_.emplace_back(scratch_array(DType::F32, shape, problem.q.device, problem.options.stream));
}

}  // namespace zellige::attend
