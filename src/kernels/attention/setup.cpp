#include "attention/setup.h"

#include <array>

#include "attention/dropout.h"
#include "attention/scaling.h"
#include "masks/host_masks.h"
#include "masks/plan_cache.h"

namespace zellige::attend {

Setup::Setup(const Problem& problem, const std::vector<masking::BlockShape>& shapes, int64_t bit_pool_bytes)
    : batch_(problem.q.shape[0]), heads_(problem.q.shape[1]) {
  const AttentionOptions& options = problem.options;
  const ArrayView &q = problem.q, &k = problem.k, &v = problem.v;
  variant.dtype = q.dtype;
  variant.head_size = static_cast<int>(q.shape[3]);
  variant.value_size = static_cast<int>(v.shape[3]);
  variant.scales_first = !Scaling::can_be_unit(problem.scale);
  variant.has_soft_cap = options.soft_cap.has_value();
  variant.is_packed = problem.sequences != nullptr;
  for (size_t n = 0; variant.is_packed && n < shapes.size(); ++n) {
    const Array& blocks = sequence_blocks.emplace_back(problem.sequences->blocks(shapes[n]));
    shapes[n].by_keys ? arguments.add("key_sequences", blocks) : arguments.add("query_sequences", blocks);
  }
  if (options.score)
    variant.score = score_ =
        masking::moved_to(q.device, problem.guarded_score.value_or(options.score->function()), options.stream);
  if (const masking::MaskData* mask = masking::MaskData::of(problem.mask);
      mask != nullptr && mask->host_masks.empty()) {
    plan(problem, *mask, shapes, bit_pool_bytes);
  } else if (mask != nullptr) {
    plan(problem, masking::evaluate_host_masks(*mask, problem.extents(), problem.offset, options.stream), shapes,
         bit_pool_bytes);
  }

  variant.has_dropout = options.dropout > 0;
  const bool reads_positions = variant.score || variant.inline_mask || variant.has_dropout || problem.reads_offsets;
  const masking::Offset offset = reads_positions ? problem.offset : masking::Offset();
  variant.offsets = offset.dtype();
  variant.sinks = masking::dtype_of(options.sinks);
  variant.kv_lens = masking::dtype_of(problem.kv_lens);
  arguments.add("q", q)
      .add("k", k)
      .add("v", v)
      .add("scale", problem.scale)
      .add("soft_cap", options.soft_cap.value_or(1));
  arguments.add("q_offset", offset.argument()).add("sinks", options.sinks).add("kv_lens", problem.kv_lens);
  if (variant.has_dropout) {
    if (const auto* seed = std::get_if<ArrayView>(&options.seed)) variant.seed = seed->dtype;
    Dropout::add_arguments(options, arguments);
  }
  const auto [queries_stay, keys_stay] = variant.left_in_place = problem.left_in_place;
  variant.looks_up_positions = problem.positions && (variant.score || variant.has_dropout || queries_stay || keys_stay);
  if (variant.looks_up_positions)
    arguments.add("query_positions", (*problem.positions)[0]).add("key_positions", (*problem.positions)[1]);
  for (const std::optional<lang::Function>* function : {&score_, &inline_mask_})
    if (*function) arguments.add_unnamed((*function)->captures());
}

void Setup::plan(const Problem& problem, const masking::MaskData& mask, const std::vector<masking::BlockShape>& shapes,
                 int64_t bit_pool_bytes) {
  const Device device = problem.q.device;
  const Stream& stream = problem.options.stream;
  masking::Buffers buffers;
  bool has_bits = true;
  const int64_t query_bytes = problem.q.size() * bytes_of(problem.q.dtype);
  for (const masking::BlockShape shape : shapes) {
    masking::Request request{problem.extents(), problem.offset, shape, device, bit_pool_bytes, query_bytes};
    if (variant.is_packed) request.sequence_blocks = sequence_blocks[visits_.size()];
    const auto& visits = visits_.emplace_back(masking::visits_for(mask, request, stream));
    has_bits &= visits->has_bits;
    if (visits->buffer) buffers.push_back(*visits->buffer);
  }
  if (!has_bits) buffers.insert(buffers.end(), mask.buffers.begin(), mask.buffers.end());
  reading_.emplace(std::move(buffers), stream);
  variant.has_visits = true;
  if (!has_bits) variant.inline_mask = inline_mask_ = masking::moved_to(device, mask.function, stream);
}

void Setup::add_visits() {
  for (const auto& visits : visits_) {
    ArrayView rows = visits->rows;
    for (const int axis : {0, 1}) {
      if (rows.shape[axis] == 1) rows.strides[axis] = 0;
      rows.shape[axis] = axis == 0 ? batch_ : heads_;
    }
    arguments.add_unnamed(std::array<Argument, 4>{rows, visits->starts, visits->tiles, visits->flat_bits()});
  }
}

}  // namespace zellige::attend
