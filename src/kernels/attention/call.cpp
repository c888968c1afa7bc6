#include "kernels/attention/call.h"

#include "kernels/attention/host_masks.h"

namespace zellige::attend {

Call::Call(const Problem& problem, const ArrayView& out, const std::optional<ArrayView>& lse, const std::string& target,
           int64_t bit_pool_bytes) {
  const AttentionOptions& options = problem.options;
  const ArrayView &q = problem.q, &k = problem.k, &v = problem.v;
  variant_.dtype = q.dtype;
  variant_.head_size = static_cast<int>(q.shape[3]);
  variant_.value_size = static_cast<int>(v.shape[3]);
  variant_.schedule = (target.starts_with("sm_") ? gpu_schedule : cpu_schedule)(target, q, k, v);
  // A folded scale multiplies -inf, and is multiplied by log2(e).
  variant_.scales_first = !(problem.scale > 1e-30 && problem.scale < 1e30);
  variant_.has_soft_cap = options.soft_cap.has_value();
  if (options.score) variant_.score = masking::moved_to(q.device, options.score->function(), options.stream);

  // Stores outside an array are dropped, so an empty lse needs no kernel of its own.
  const ArrayView lse_or_empty = lse ? problem.canonical(*lse) : ArrayView(nullptr, DType::F32, {0, 0, 0}, q.device);
  constexpr size_t kOffsetArgument = 7;
  arguments_.reserve(16);
  arguments_.insert(arguments_.end(), {q, k, v, problem.canonical(out), lse_or_empty, problem.scale,
                                       options.soft_cap.value_or(1), int64_t{0}});
  if (options.sinks) {
    variant_.sinks = options.sinks->dtype;
    arguments_.emplace_back(*options.sinks);
  }
  if (problem.kv_lens) {
    variant_.kv_lens = problem.kv_lens->dtype;
    arguments_.emplace_back(*problem.kv_lens);
  }
  if (const masking::MaskData* mask = masking::MaskData::of(problem.mask)) {
    if (mask->host_masks.empty()) {
      add_visits(problem, *mask, bit_pool_bytes);
    } else {
      add_visits(problem, masking::evaluate_host_masks(*mask, problem.extents(), problem.offset, options.stream),
                 bit_pool_bytes);
    }
  }
  for (const std::optional<lang::Function>* function : {&variant_.score, &variant_.inline_mask}) {
    if (!*function) continue;
    variant_.offsets = problem.offset.dtype();
    arguments_[kOffsetArgument] = problem.offset.argument();
    arguments_.insert(arguments_.end(), (*function)->captures().begin(), (*function)->captures().end());
  }
}

void Call::add_visits(const Problem& problem, const masking::MaskData& mask, int64_t bit_pool_bytes) {
  const Device device = problem.q.device;
  const Stream& stream = problem.options.stream;
  visits_ = masking::visits_for(
      mask, {problem.extents(), problem.offset, variant_.schedule.blocks, device, bit_pool_bytes}, stream);
  variant_.has_visits = true;

  masking::Buffers buffers = visits_->has_bits ? masking::Buffers() : mask.buffers;
  if (visits_->buffer) buffers.push_back(visits_->buffer);
  reading_.emplace(std::move(buffers), stream);
  if (!visits_->has_bits) variant_.inline_mask = masking::moved_to(device, mask.function, stream);

  ArrayView rows = visits_->rows;
  for (const int axis : {0, 1}) {
    if (rows.shape[axis] == 1) rows.strides[axis] = 0;
    rows.shape[axis] = problem.q.shape[axis];
  }
  const ArrayView& tiled = visits_->bits;
  const ArrayView bits(tiled.data, tiled.dtype, {tiled.shape[0], tiled.shape[1] * tiled.shape[2]}, tiled.device);
  arguments_.insert(arguments_.end(), {rows, visits_->keys, visits_->tiles, bits});
}

}  // namespace zellige::attend
