#include "zellige/attention.h"

#include "attention/call.h"
#include "attention/gpu_choices.h"
#include "attention/passes.h"
#include "attention/range_check.h"
#include "attention/sorted_problem.h"
#include "masks/host_masks.h"
#include "zellige/target.h"

namespace zellige {
namespace {

using attend::Problem;
using attend::SortedProblem;

Target target_of(const Problem& problem) { return Target::of(problem.q.device, problem.options.stream); }

template <class Call>
void run(const Call& call, const Problem& problem) {
  call.run(problem.options.stream);
}

template <class Call>
AttentionListing list(const Call& call, const Target& target) {
  return call.kernel().list(call.arguments(), target);
}

Array allocate(const Problem& problem, DType dtype, const std::vector<int64_t>& shape) {
  return Array::empty(dtype, shape, problem.q.device, problem.options.stream);
}

std::optional<ArrayView> if_allocated(const Array& array) {
  return array.owner() ? std::optional<ArrayView>(array) : std::nullopt;
}

void launch_forward(const Problem& problem, const AttentionOutputs& outputs) {
  const Target target = target_of(problem);
  const std::unique_ptr<SortedProblem> sorted =
      SortedProblem::if_it_pays(problem, SortedProblem::Pass::Forward, target);
  if (!sorted) return run(attend::ForwardCall(problem, outputs, target), problem);
  run(attend::ForwardCall(sorted->problem(), sorted->room_for(outputs), target), problem);
  sorted->unsort_results();
}

void launch_backward(const Problem& problem, const AttentionGradientViews& gradients,
                     const AttentionCotangents& cotangents, AttentionOutputs outputs) {
  if (!problem.options.score) outputs.lse_remainder.reset();
  const Target target = target_of(problem);
  const std::unique_ptr<SortedProblem> sorted =
      SortedProblem::if_it_pays(problem, SortedProblem::Pass::Backward, target);
  if (!sorted) return run(attend::BackwardCall(problem, gradients, outputs, cotangents, target), problem);
  const AttentionOutputs sorted_outputs = sorted->copy_of(outputs);
  const AttentionCotangents sorted_cotangents = sorted->copy_of(cotangents);
  run(attend::BackwardCall(sorted->problem(), sorted->room_for(gradients), sorted_outputs, sorted_cotangents, target),
      problem);
  sorted->unsort_results();
}

template <class Results, class Launch>
void run_checked(Problem& problem, const Results& results, const Launch& launch) {
  const attend::RangeCheck check(problem);
  if (problem.guarded_score && is_precompiling()) {  // the other machine may need no guard
    Problem unguarded = problem;
    unguarded.guarded_score.reset();
    launch(unguarded);
  }
  launch(problem);
  check.finish(results);
}

}  // namespace

namespace attend {

AttentionResult allocate_results(const Problem& problem, bool with_lse) {
  AttentionResult result{allocate(problem, problem.q.dtype, problem.out_shape())};
  if (with_lse) result.lse = allocate(problem, DType::F32, problem.lse_shape());
  if (with_lse && problem.options.score) result.lse_remainder = allocate(problem, DType::F32, problem.lse_shape());
  return result;
}

AttentionGradients allocate_gradients(const Problem& problem, const std::vector<ArrayView>& tables) {
  const auto like = [&](const ArrayView& input) { return allocate(problem, input.dtype, problem.shape_of(input)); };
  AttentionGradients gradients{like(problem.q), like(problem.k), like(problem.v)};
  if (const auto& sinks = problem.options.sinks) gradients.sinks = allocate(problem, sinks->dtype, {sinks->shape[0]});
  for (const ArrayView& table : tables)
    gradients.tables.push_back(allocate(problem, DType::F32, {table.shape.begin(), table.shape.begin() + table.rank}));
  return gradients;
}

AttentionGradientViews views_of(const AttentionGradients& gradients, const std::vector<ArrayView>& tables) {
  AttentionGradientViews views{gradients.q, gradients.k, gradients.v, if_allocated(gradients.sinks)};
  for (size_t i = 0; i < tables.size(); ++i) views.tables.push_back({tables[i], gradients.tables[i]});
  return views;
}

void run_forward(Problem& problem, const AttentionOutputs& outputs) {
  if (outputs.out.size() > 0)
    run_checked(problem, outputs, [&](const Problem& ready) { launch_forward(ready, outputs); });
}

void run_backward(Problem& problem, const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                  const AttentionOutputs& outputs) {
  problem.check_backward(gradients, cotangents, outputs);
  run_checked(problem, gradients,
              [&](const Problem& ready) { launch_backward(ready, gradients, cotangents, outputs); });
}

AttentionListing explain_forward(Problem& problem, const Target& target) {
  const RangeCheck check(problem);
  const AttentionResult result = allocate_results(problem, problem.options.return_lse);
  return list(ForwardCall(problem, result, target), target);
}

AttentionListing explain_backward(Problem& problem, const Target& target, const std::vector<ArrayView>& tables) {
  const RangeCheck check(problem);
  const AttentionResult result = allocate_results(problem, true);
  const AttentionGradients gradients = allocate_gradients(problem, tables);
  return list(BackwardCall(problem, views_of(gradients, tables), result, {result.out}, target), target);
}

}  // namespace attend

AttentionResult::operator AttentionOutputs() const { return {out, if_allocated(lse), if_allocated(lse_remainder)}; }

AttentionResult attention(const ArrayView& q, const ArrayView& k, const ArrayView& v, const AttentionOptions& options) {
  Problem problem(q, k, v, options);
  AttentionResult result = allocate_results(problem, options.return_lse);
  run_forward(problem, result);
  return result;
}

void attention_into(const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k, const ArrayView& v,
                    const AttentionOptions& options) {
  Problem problem(q, k, v, options);
  problem.check_outputs(outputs);
  run_forward(problem, outputs);
}

AttentionGradients attention_backward(const AttentionCotangents& cotangents, const AttentionOutputs& outputs,
                                      const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                      const AttentionOptions& options, const std::vector<ArrayView>& tables) {
  Problem problem(q, k, v, options);
  AttentionGradients gradients = allocate_gradients(problem, tables);
  run_backward(problem, attend::views_of(gradients, tables), cotangents, outputs);
  return gradients;
}

void attention_backward_into(const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                             const AttentionOutputs& outputs, const ArrayView& q, const ArrayView& k,
                             const ArrayView& v, const AttentionOptions& options) {
  Problem problem(q, k, v, options);
  run_backward(problem, gradients, cotangents, outputs);
}

std::vector<int64_t> attention_shape(const ArrayView& q, const ArrayView& k, const ArrayView& v, Layout layout) {
  return attend::Inputs(q, k, v, layout).out_shape();
}

Mask evaluate_host_masks(const ArrayView& q, const ArrayView& k, const ArrayView& v, const AttentionOptions& options) {
  using masking::MaskData;
  const Problem problem(q, k, v, options);
  return MaskData::wrap(
      masking::evaluate_host_masks(MaskData::copy_of(options.mask), problem.extents(), problem.offset, options.stream));
}

std::vector<GpuScheduleChoice> gpu_schedule_choices() {
  std::vector<GpuScheduleChoice> all;
  for (const attend::GpuChoice& choice : attend::gpu_choices())
    all.push_back({std::string(choice.name), choice.pass == attend::Pass::Backward, choice.narrowest, choice.widest});
  return all;
}

AttentionListing explain_attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                   const AttentionOptions& options, const Target& target) {
  Problem problem(q, k, v, options);
  return explain_forward(problem, target);
}

AttentionListing explain_attention_backward(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                            const AttentionOptions& options, const Target& target,
                                            const std::vector<ArrayView>& tables) {
  Problem problem(q, k, v, options);
  return explain_backward(problem, target, tables);
}

}  // namespace zellige
