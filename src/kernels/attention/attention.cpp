#include "zellige/attention.h"

#include "kernels/attention/call.h"
#include "runtime/executable.h"

namespace zellige {
namespace {

void run(const attend::Problem& problem, const ArrayView& out, const std::optional<ArrayView>& lse) {
  if (out.size() == 0) return;
  const Device device = problem.q.device;
  const attend::Call call(problem, out, lse,
                          device.is_cuda() ? runtime::cuda_target(device) : runtime::default_cpu_target());
  call.kernel()(call.arguments(), problem.options.stream);
}

AttentionResult allocate_results(const attend::Problem& problem) {
  const Device device = problem.q.device;
  const Stream& stream = problem.options.stream;
  return {Array::empty(problem.q.dtype, problem.out_shape(), device, stream),
          problem.options.return_lse ? Array::empty(DType::F32, problem.lse_shape(), device, stream) : Array()};
}

std::optional<ArrayView> lse_of(const AttentionResult& result) {
  return result.lse.owner() ? std::optional<ArrayView>(result.lse) : std::nullopt;
}

}  // namespace

AttentionResult attention(const ArrayView& q, const ArrayView& k, const ArrayView& v, const AttentionOptions& options) {
  const attend::Problem problem(q, k, v, options);
  AttentionResult result = allocate_results(problem);
  run(problem, result.out, lse_of(result));
  return result;
}

void attention_into(const ArrayView& out, const std::optional<ArrayView>& lse, const ArrayView& q, const ArrayView& k,
                    const ArrayView& v, const AttentionOptions& options) {
  const attend::Problem problem(q, k, v, options);
  problem.check_results(out, lse);
  run(problem, out, lse);
}

std::vector<int64_t> attention_shape(const ArrayView& q, const ArrayView& k, const ArrayView& v, Layout layout) {
  return attend::Inputs(q, k, v, layout).out_shape();
}

AttentionListing explain_attention(const ArrayView& q, const ArrayView& k, const ArrayView& v,
                                   const AttentionOptions& options, const std::string& target) {
  const attend::Problem problem(q, k, v, options);
  const AttentionResult result = allocate_results(problem);
  const attend::Call call(problem, result.out, lse_of(result), target);
  const Kernel kernel = call.kernel();
  return {kernel.ir(call.arguments()), kernel.source(call.arguments(), target),
          kernel.explain(call.arguments(), target)};
}

}  // namespace zellige
