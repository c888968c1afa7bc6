#include "attention/problem.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "zellige/support.h"

namespace zellige::attend {
namespace {

constexpr size_t kMaxTableGradients = 64;

template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail<Error>("[attention] ", parts...);
}

bool has_shape(const ArrayView& array, const std::vector<int64_t>& shape) {
  return std::equal(shape.begin(), shape.end(), array.shape.begin(), array.shape.begin() + array.rank);
}

void require_device(std::string_view name, const ArrayView& array, Device device) {
  if (array.device != device)
    refuse(name, " is on ", to_string(array.device), ", but q is on ", to_string(device), "; move them to one device");
}

void require_array(std::string_view name, const ArrayView& array, DType dtype, const std::vector<int64_t>& shape,
                   Device device) {
  if (array.dtype == dtype && array.device == device && has_shape(array, shape)) return;
  const std::string message =
      concat(name, " must be ", to_string(ArrayView(nullptr, dtype, shape, device)), ", not ", to_string(array));
  array.dtype == dtype ? refuse(message) : refuse<TypeError>(message);
}

void require_readable_tables(std::string_view name, const lang::Function& function, Device device) {
  for (const Argument& capture : function.captures()) {
    const auto* table = std::get_if<ArrayView>(&capture);
    if (table != nullptr && !table->device.is_cpu()) require_device(name, *table, device);
  }
}

ArrayView one_for_each_sample(std::string_view name, const ArrayView& array, const Problem& problem) {
  const int64_t batch = problem.extents().batch.value_or(1);
  require_device(name, array, problem.q.device);
  if (!is_integer(array.dtype)) refuse<TypeError>(name, " must hold integers, not ", to_string(array));
  if (array.size() == 1 && array.rank <= 1) return {array.data, array.dtype, {batch}, {0}, array.device};
  if (!has_shape(array, {batch}))
    refuse(name, " must be one number or have the shape [B] = [", batch, "], not ", to_string(array));
  return array;
}

void check_segment_ids(std::string_view name, const ArrayView& ids, const ArrayView& tokens) {
  require_device(name, ids, tokens.device);
  if (is_float(ids.dtype)) refuse<TypeError>(name, " must hold integers, not ", to_string(ids));
  const int64_t batch = tokens.shape[0], length = tokens.shape[2];
  if (!has_shape(ids, {length}) && !has_shape(ids, {batch, length}) && !has_shape(ids, {1, length}))
    refuse(name, " must have the shape [", batch, ", ", length, "] or [", length, "], not ", to_string(ids));
}

}  // namespace

Inputs::Inputs(const ArrayView& given_q, const ArrayView& given_k, const ArrayView& given_v, Layout layout)
    : has_batch(given_q.rank == 4), layout(layout) {
  const auto all = [&] {
    return concat("q is ", to_string(given_q), ", k is ", to_string(given_k), " and v is ", to_string(given_v));
  };
  const std::string_view axes = layout == Layout::BHSD ? "[B, H, S, D]" : "[B, S, H, D]";
  if ((given_q.rank != 3 && given_q.rank != 4) || given_k.rank != given_q.rank || given_v.rank != given_q.rank)
    refuse("q, k and v must all be ", axes, ", or all leave out B, but ", all());
  q = canonical(given_q);
  k = canonical(given_k);
  v = canonical(given_v);
  if (!is_float(q.dtype) || is_float8(q.dtype) || q.dtype == DType::F64 || k.dtype != q.dtype || v.dtype != q.dtype)
    refuse<TypeError>("q, k and v must share one dtype of float32, bfloat16 and float16, but ", all());
  require_device("k", k, q.device);
  require_device("v", v, q.device);
  if (k.shape[0] != q.shape[0] || v.shape[0] != q.shape[0]) refuse("the batch sizes differ: ", all());
  if (k.shape[1] != v.shape[1] || k.shape[2] != v.shape[2])
    refuse("k and v must have the same heads and length in ", axes, ", but ", all());
  if (k.shape[1] == 0 ? q.shape[1] != 0 : q.shape[1] % k.shape[1] != 0)
    refuse("the ", q.shape[1], " query heads must be a multiple of the ", k.shape[1], " key heads in ", axes, ": ",
           all());
  if (k.shape[3] != q.shape[3]) refuse("q and k must have the same head size, but ", all());
  if (std::min(q.shape[3], v.shape[3]) < 1 || std::max(q.shape[3], v.shape[3]) > kMaxHeadSize)
    refuse("a head size must be from 1 to ", kMaxHeadSize, ", but ", all());
  if (std::max(q.shape[2], k.shape[2]) > kMaxLength) refuse("a length may be at most ", kMaxLength, ", but ", all());
  if (q.shape[0] * q.shape[1] > kMaxAxisSize / std::max<int64_t>((q.shape[2] + 15) / 16, 1))
    refuse("B * Hq * ceil(Sq / 16) may be at most ", kMaxAxisSize, ", but ", all(), "; split the batch");
}

ArrayView Inputs::canonical(const ArrayView& array) const {
  const ArrayView batched = has_batch ? array : array.insert_axis(0);
  return layout == Layout::BHSD ? batched : batched.swap_axes(1, 2);
}

std::vector<int64_t> Inputs::shape_of(const ArrayView& canonical) const {
  const ArrayView given = layout == Layout::BHSD ? canonical : canonical.swap_axes(1, 2);
  return {given.shape.begin() + (has_batch ? 0 : 1), given.shape.begin() + 4};
}

std::vector<int64_t> Inputs::out_shape() const {
  std::vector<int64_t> shape = shape_of(q);
  shape.back() = v.shape[3];
  return shape;
}

std::vector<int64_t> Inputs::lse_shape() const {
  std::vector<int64_t> shape = out_shape();
  shape.pop_back();
  return shape;
}

Problem::Problem(const ArrayView& given_q, const ArrayView& given_k, const ArrayView& given_v,
                 const AttentionOptions& options, const masking::Sequences* sequences)
    : Inputs(given_q, given_k, given_v, options.layout), options(options), sequences(sequences), mask(options.mask) {
  scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q.shape[3])));
  if (!(std::abs(scale) <= FLT_MAX)) refuse("scale must be a finite float32, not ", scale);
  if (options.soft_cap && !(*options.soft_cap >= FLT_MIN && *options.soft_cap <= FLT_MAX))
    refuse("soft_cap must be a positive, finite float32, not ", *options.soft_cap, "; leave it out for no cap");
  if (const std::optional<ArrayView>& sinks = options.sinks) {
    require_device("sinks", *sinks, q.device);
    if (!is_float(sinks->dtype)) refuse<TypeError>("sinks must hold floats, not ", to_string(*sinks));
    if (!has_shape(*sinks, {q.shape[1]}))
      refuse("sinks must have the shape [Hq] = [", q.shape[1], "], not ", to_string(*sinks));
  }
  if (!(options.dropout >= 0 && options.dropout <= 1)) refuse("dropout must be from 0 to 1, not ", options.dropout);
  if (const auto* seed = std::get_if<ArrayView>(&options.seed); seed != nullptr && options.dropout > 0) {
    require_device("seed", *seed, q.device);
    if (!is_integer(seed->dtype)) refuse<TypeError>("seed must hold integers, not ", to_string(*seed));
    const bool is_place = seed->dtype == DType::I32 && (seed->size() == 4 || seed->size() == 6);  // see Dropout::keeps
    if (seed->rank > 1 || seed->size() < 1 || (seed->size() > 2 && !is_place))
      refuse("seed must have the shape [], [1] or [2], not ", to_string(*seed));
  }
  if (options.kv_lens) kv_lens = one_for_each_sample("kv_lens", *options.kv_lens, *this);
  if (const auto* array = std::get_if<ArrayView>(&options.q_offset)) {
    offset.array = one_for_each_sample("q_offset", *array, *this);
  } else if (offset.number = std::get<int64_t>(options.q_offset);
             offset.number < -kMaxOffset || offset.number > kMaxOffset) {
    refuse("q_offset must be from -", kMaxOffset, " to ", kMaxOffset, ", not ", offset.number);
  }

  if (options.score) require_readable_tables("a table of the score function", options.score->function(), q.device);
  reads_offsets = offset.array && (options.score || options.dropout > 0);
  if (const masking::MaskData* data = masking::MaskData::of(mask)) {
    require_readable_tables("an array of the mask", data->function, q.device);
    for (const lang::Function& key : data->sort_keys) require_readable_tables("an array of sort_by", key, q.device);
    if (data->plan) masking::check_plan(*data->plan, extents(), "attention");
    masking::check_mask(*data, extents(), offset.known(), "attention");
    reads_offsets |= offset.array && (data->function.reads(masking::kQuery) || !data->host_masks.empty());
    if (data->does_nothing()) mask = {};
  }
  if (options.q_segment_ids.has_value() != options.kv_segment_ids.has_value())
    refuse("segment ids are needed for both the queries and the keys");
  if (options.q_segment_ids) {
    check_segment_ids("the queries' segment_ids", *options.q_segment_ids, q);
    check_segment_ids("the keys' segment_ids", *options.kv_segment_ids, k);
    mask = mask & masking::same_segment(*options.q_segment_ids, *options.kv_segment_ids);
  }
}

void Problem::check_outputs(const AttentionOutputs& outputs) const {
  require_array("out", outputs.out, q.dtype, out_shape(), q.device);
  if (outputs.lse) require_array("lse", *outputs.lse, DType::F32, lse_shape(), q.device);
  if (outputs.lse_remainder) require_array("lse_remainder", *outputs.lse_remainder, DType::F32, lse_shape(), q.device);
}

void Problem::check_backward(const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                             const AttentionOutputs& outputs) const {
  check_outputs(outputs);
  if (!outputs.lse) refuse("the backward pass needs the lse; set return_lse in the forward pass");
  require_array("the gradient of out", cotangents.out, q.dtype, out_shape(), q.device);
  if (cotangents.lse) require_array("the gradient of lse", *cotangents.lse, DType::F32, lse_shape(), q.device);
  require_array("the gradient of q", gradients.q, q.dtype, shape_of(q), q.device);
  require_array("the gradient of k", gradients.k, q.dtype, shape_of(k), q.device);
  require_array("the gradient of v", gradients.v, q.dtype, shape_of(v), q.device);
  if (gradients.sinks && !options.sinks) refuse("the gradient of sinks is asked for, but there are none");
  if (gradients.sinks)
    require_array("the gradient of sinks", *gradients.sinks, options.sinks->dtype, {q.shape[1]}, q.device);
  if (gradients.tables.size() > kMaxTableGradients)
    refuse("at most ", kMaxTableGradients, " tables can have gradients");
  for (const auto& [table, gradient] : gradients.tables) {
    if (!is_float(table.dtype)) refuse<TypeError>("only a table of floats has a gradient, not ", to_string(table));
    if (table.size() > kMaxAxisSize)
      refuse("a table with a gradient may have at most ", kMaxAxisSize, " entries, unlike ", to_string(table));
    const std::vector<int64_t> shape(table.shape.begin(), table.shape.begin() + table.rank);
    require_array("a table's gradient", gradient, DType::F32, shape, q.device);
    if (gradient.size() > 0 && gradient != ArrayView(gradient.data, DType::F32, shape, q.device))
      refuse("a table's gradient must be dense and row-major");
  }
}

}  // namespace zellige::attend
