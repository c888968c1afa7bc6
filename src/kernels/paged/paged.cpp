// The public calls on a paged cache, and their checks.
#include "zellige/paged.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "linear/checks.h"
#include "paged/attend.h"
#include "paged/faults.h"
#include "zellige/attention.h"
#include "zellige/target.h"

namespace zellige {
namespace {

using linear::Checks;
using linear::shape_of;

constexpr int64_t kMaxHeads = 1 << 16;

// `tokens` is q or k.
void check_shapes(const Checks& checks, std::string_view name, const ArrayView& tokens, const ArrayView& cache,
                  const PagedBatch& batch) {
  const auto both = [&] { return concat(name, " is ", to_string(tokens), " and kv_pages is ", to_string(cache)); };
  if (tokens.rank != 3 || cache.rank != 4)
    checks.refuse(name, " must be [tokens, heads, D] and kv_pages [pages, page_size, 2 * Hkv, D], but ", both());
  if (!is_float(cache.dtype) || cache.dtype == DType::F64)
    checks.refuse<TypeError>("kv_pages must be float32, bfloat16, float16 or fp8, not ", name_of(cache.dtype));
  if (cache.shape[2] == 0 || cache.shape[2] % 2 != 0)
    checks.refuse("axis 2 of kv_pages holds keys and values in turn, so its size must be even and positive, but ",
                  both());
  if (cache.shape[3] != tokens.shape[2]) checks.refuse("the head sizes differ: ", both());
  if (cache.shape[3] < 1 || cache.shape[3] > kMaxHeadSize)
    checks.refuse("the head size must be from 1 to ", kMaxHeadSize, ", but ", both());
  if (cache.shape[1] < 1 || cache.shape[1] > kMaxPageSize)
    checks.refuse("the page size must be from 1 to ", kMaxPageSize, ", but ", both());
  if (std::max(tokens.shape[1], cache.shape[2] / 2) > kMaxHeads)
    checks.refuse("there may be at most ", kMaxHeads, " heads, but ", both());
  if (tokens.shape[0] > kMaxLength || tokens.shape[0] * tokens.shape[1] > kMaxAxisSize)
    checks.refuse("there may be at most ", kMaxLength, " tokens, and ", kMaxAxisSize, " over all heads, but ", both());

  const ArrayView& table = batch.page_indices;
  if (table.rank != 2) checks.refuse("page_indices must be [N, pages_per_seq], not ", to_string(table));
  if (table.shape[0] > kMaxLength || table.shape[1] * cache.shape[1] > kMaxLength) {
    checks.refuse("there may be at most ", kMaxLength,
                  " sequences, each with room for as many keys, but page_indices is ", to_string(table),
                  " and a page has ", cache.shape[1], " slots");
  }
  const auto check_table = [&](std::string_view table_name, const ArrayView& array, const linear::Shape& shape) {
    if (array.dtype != DType::I32)
      checks.refuse<TypeError>(table_name, " must be int32, not ", name_of(array.dtype), "; cast it");
    if (shape_of(array) == shape) return;
    checks.refuse(table_name, " must have the shape [", shape[0], "], not ", to_string(array), "; page_indices has ",
                  table.shape[0], " sequences");
  };
  check_table("page_indices", table, shape_of(table));
  check_table("kv_lens", batch.kv_lens, {table.shape[0]});
  check_table("cu_q_lens", batch.cu_q_lens, {table.shape[0] + 1});
  check_table("num_seqs", batch.num_seqs, {1});
}

void check_devices(const Checks& checks, std::string_view name, Device device, const ArrayView& cache,
                   const PagedBatch& batch) {
  for (const auto& [other, array] : {std::pair("kv_pages", &cache),
                                     {"kv_lens", &batch.kv_lens},
                                     {"page_indices", &batch.page_indices},
                                     {"cu_q_lens", &batch.cu_q_lens},
                                     {"num_seqs", &batch.num_seqs}}) {
    if (array->device == device) continue;
    checks.refuse(other, " is on ", to_string(array->device), ", but ", name, " is on ", to_string(device),
                  "; move them to one device");
  }
}

void check_positive(const Checks& checks, std::string_view name, double value) {
  if (!(value >= FLT_MIN && value <= FLT_MAX))
    checks.refuse(name, " must be a positive, finite float32, not ", value, "; leave it out to do without");
}

void check_finite(const Checks& checks, std::string_view name, double value) {
  if (!(std::abs(value) <= FLT_MAX)) checks.refuse(name, " must be a finite float32, not ", value);
}

void check_window(const Checks& checks, const PagedOptions& options) {
  if (options.sliding_window && *options.sliding_window <= 0)
    checks.refuse("sliding_window must be positive, not ", *options.sliding_window, "; it counts the query's own key");
}

}  // namespace

paged::Problem::Problem(const ArrayView& q, const ArrayView& kv_pages, const PagedBatch& batch,
                        const PagedOptions& options)
    : q(q), kv_pages(kv_pages), batch(batch), options(options) {
  Checks checks("paged_attention", "q", q);
  check_shapes(checks, "q", q, kv_pages, batch);
  check_devices(checks, "q", q.device, kv_pages, batch);
  if (q.shape[1] % (kv_pages.shape[2] / 2) != 0) {
    checks.refuse("the ", q.shape[1], " query heads must be a multiple of the ", kv_pages.shape[2] / 2,
                  " key heads: q is ", to_string(q), " and kv_pages is ", to_string(kv_pages));
  }
  checks.input("sinks", options.sinks, {q.shape[1]});
  check_window(checks, options);
  if (options.soft_cap) check_positive(checks, "soft_cap", *options.soft_cap);
  scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q.shape[2])));
  check_finite(checks, "scale", scale);
  check_finite(checks, "k_scale", options.scales.k);
  check_finite(checks, "v_scale", options.scales.v);
  check_finite(checks, "scale * k_scale", scale *= options.scales.k);
}

paged::Model paged::Problem::model() const {
  const auto size = [](const ArrayView& array, int axis) { return static_cast<int>(array.shape[axis]); };
  const int kv_heads = size(kv_pages, 2) / 2;
  return {q.dtype, kv_pages.dtype, kv_heads, size(q, 1) / kv_heads, size(q, 2), size(kv_pages, 1)};
}

Part paged_attention(const ArrayView& q, const ArrayView& kv_pages, const PagedBatch& batch,
                     const PagedOptions& options) {
  const paged::Problem checked(q, kv_pages, batch, options);
  Part result{Array::empty(q.dtype, shape_of(q), q.device, options.stream)};
  std::optional<ArrayView> lse;
  if (options.return_lse) lse = result.lse = Array::empty(DType::F32, shape_of(q, 1), q.device, options.stream);
  paged_attention_into(result.out, lse, q, kv_pages, batch, options);
  return result;
}

void paged_attention_into(const ArrayView& out, const std::optional<ArrayView>& lse, const ArrayView& q,
                          const ArrayView& kv_pages, const PagedBatch& batch, const PagedOptions& options) {
  const paged::Problem problem(q, kv_pages, batch, options);
  Checks checks("paged_attention", "q", q);
  checks.output("out", out, shape_of(q), q.dtype);
  checks.output("lse", lse, shape_of(q, 1), DType::F32);
  if (q.size() == 0) return;
  if (q.device.is_cpu()) paged::refuse_faults(checks, q.shape[0], kv_pages, batch, options.sliding_window, {});
  const linear::Site site(q.device, options.stream);
  run(site, problem, schedule_for(site, problem.model()), out, lse);
  // The machine that is precompiled for may have a GPU.
  if (!q.device.is_cpu() || is_precompiling()) mark_faults(site, problem, out, lse);
}

void append_kv(const ArrayView& k, const ArrayView& v, const ArrayView& kv_pages, const PagedBatch& batch,
               const CacheScales& scales, const Stream& stream) {
  Checks checks("append_kv", "k", k);
  check_shapes(checks, "k", k, kv_pages, batch);
  check_devices(checks, "k", k.device, kv_pages, batch);
  checks.input("k", k, {k.shape[0], kv_pages.shape[2] / 2, k.shape[2]});
  checks.input("v", v, shape_of(k));
  check_positive(checks, "k_scale", scales.k);
  check_positive(checks, "v_scale", scales.v);
  if (k.size() == 0) return;
  if (k.device.is_cpu()) {
    paged::refuse_faults(checks, k.shape[0], kv_pages, batch, 1, {});
    paged::refuse_collisions(checks, k, v, kv_pages, batch);
  }
  paged::run_append(linear::Site(k.device, stream), k, v, kv_pages, batch, scales);
}

void validate_pages(const ArrayView& q, const ArrayView& kv_pages, const PagedBatch& batch,
                    const PagedOptions& options) {
  const Checks checks("validate_pages", "q", q);
  check_shapes(checks, "q", q, kv_pages, batch);
  check_window(checks, options);
  for (const ArrayView* table : {&batch.kv_lens, &batch.page_indices, &batch.cu_q_lens, &batch.num_seqs}) {
    if (table->device.kind == Device::Kind::Abstract)
      checks.refuse<TypeError>("the tables are traced, so they have no values yet; call it outside jit");
  }
  paged::refuse_faults(checks, q.shape[0], kv_pages, batch, options.sliding_window, options.stream);
}

}  // namespace zellige
