// The public calls on a paged cache, and their checks.
#include "zellige/paged.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "linear/checks.h"
#include "paged/attend.h"
#include "paged/faults.h"
#include "zellige/attention.h"
#include "zellige/memory.h"
#include "zellige/target.h"

namespace zellige {
namespace {

using linear::Checks;
using linear::shape_of;

constexpr int64_t kMaxHeads = 1 << 16;

std::string describe(const PagedCache& cache) {
  if (!cache.value_pages) return concat("kv_pages is ", to_string(cache.pages));
  return concat("k_pages is ", to_string(cache.pages), " and v_pages is ", to_string(*cache.value_pages));
}

void check_layout(const Checks& checks, const PagedCache& cache) {
  const ArrayView& pages = cache.pages;
  if (!cache.value_pages) {
    if (pages.rank != 4) checks.refuse("the cache must be [pages, page_size, 2 * Hkv, D], but ", describe(cache));
    if (pages.shape[2] == 0 || pages.shape[2] % 2 != 0)
      checks.refuse("axis 2 of kv_pages holds keys and values in turn, so its size must be even and positive, but ",
                    describe(cache));
    return;
  }
  const ArrayView& values = *cache.value_pages;
  if (pages.rank != 4 || values.rank != 4 || shape_of(pages, 1) != shape_of(values, 1) || pages.shape[2] == 0)
    checks.refuse(
        "the caches must be [pages, page_size, Hkv, D] and [pages, page_size, Hkv, Dv], with at least one head, but ",
        describe(cache));
  if (pages.dtype != values.dtype) checks.refuse<TypeError>("the caches must have one dtype, but ", describe(cache));
}

// `tokens` is q or k.
void check_shapes(const Checks& checks, std::string_view name, const ArrayView& tokens, const PagedCache& cache,
                  const PagedBatch& batch) {
  const ArrayView& pages = cache.pages;
  const auto both = [&] { return concat(name, " is ", to_string(tokens), " and ", describe(cache)); };
  if (tokens.rank != 3) checks.refuse(name, " must be [tokens, heads, D], but ", both());
  check_layout(checks, cache);
  if (!is_float(pages.dtype) || pages.dtype == DType::F64)
    checks.refuse<TypeError>("kv_pages must be float32, bfloat16, float16 or fp8, not ", name_of(pages.dtype));
  if (pages.shape[3] != tokens.shape[2]) checks.refuse("the head sizes differ: ", both());
  for (const int64_t size : {pages.shape[3], cache.value_size()}) {
    if (size < 1 || size > kMaxPagedHeadSize)
      checks.refuse("the head size must be from 1 to ", kMaxPagedHeadSize, ", but ", both());
  }
  if (pages.shape[1] < 1 || pages.shape[1] > kMaxPageSize)
    checks.refuse("the page size must be from 1 to ", kMaxPageSize, ", but ", both());
  if (std::max(tokens.shape[1], cache.heads()) > kMaxHeads)
    checks.refuse("there may be at most ", kMaxHeads, " heads, but ", both());
  if (tokens.shape[0] > kMaxLength || tokens.shape[0] * tokens.shape[1] > kMaxAxisSize)
    checks.refuse("there may be at most ", kMaxLength, " tokens, and ", kMaxAxisSize, " over all heads, but ", both());

  const ArrayView& table = batch.page_indices;
  if (table.rank != 2) checks.refuse("page_indices must be [N, pages_per_seq], not ", to_string(table));
  if (table.shape[0] > kMaxLength || table.shape[1] * pages.shape[1] > kMaxLength) {
    checks.refuse("there may be at most ", kMaxLength,
                  " sequences, each with room for as many keys, but page_indices is ", to_string(table),
                  " and a page has ", pages.shape[1], " slots");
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

void check_devices(const Checks& checks, std::string_view name, Device device, const PagedCache& cache,
                   const PagedBatch& batch) {
  for (const auto& [other, array] : {std::pair(cache.value_pages ? "k_pages" : "kv_pages", &cache.pages),
                                     {"v_pages", cache.value_pages ? &*cache.value_pages : &cache.pages},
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

paged::Problem::Problem(const ArrayView& q, const PagedCache& cache, const PagedBatch& batch,
                        const PagedOptions& options)
    : q(q), cache(cache), batch(batch), options(options) {
  Checks checks("paged_attention", "q", q);
  check_shapes(checks, "q", q, cache, batch);
  check_devices(checks, "q", q.device, cache, batch);
  if (q.shape[1] % cache.heads() != 0) {
    checks.refuse("the ", q.shape[1], " query heads must be a multiple of the ", cache.heads(), " key heads: q is ",
                  to_string(q), " and ", describe(cache));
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
  const int kv_heads = static_cast<int>(cache.heads());
  return {q.dtype,
          cache.pages.dtype,
          kv_heads,
          size(q, 1) / kv_heads,
          size(q, 2),
          size(cache.pages, 1),
          cache.value_pages ? size(*cache.value_pages, 3) : 0};
}

Part paged_attention(const ArrayView& q, const PagedCache& cache, const PagedBatch& batch,
                     const PagedOptions& options) {
  const paged::Problem checked(q, cache, batch, options);
  Part result{Array::empty(q.dtype, {q.shape[0], q.shape[1], cache.value_size()}, q.device, options.stream)};
  std::optional<ArrayView> lse;
  if (options.return_lse) lse = result.lse = Array::empty(DType::F32, shape_of(q, 1), q.device, options.stream);
  paged_attention_into(result.out, lse, q, cache, batch, options);
  return result;
}

void paged_attention_into(const ArrayView& out, const std::optional<ArrayView>& lse, const ArrayView& q,
                          const PagedCache& cache, const PagedBatch& batch, const PagedOptions& options) {
  const paged::Problem problem(q, cache, batch, options);
  Checks checks("paged_attention", "q", q);
  checks.output("out", out, {q.shape[0], q.shape[1], cache.value_size()}, q.dtype);
  checks.output("lse", lse, shape_of(q, 1), DType::F32);
  if (q.size() == 0) return;
  if (q.device.is_cpu()) paged::refuse_faults(checks, q.shape[0], cache.pages, batch, options.sliding_window, {});
  const linear::Site site(q.device, options.stream);
  run(site, problem, schedule_for(site, problem.model()), out, lse);
  // The machine that is precompiled for may have a GPU.
  if (!q.device.is_cpu() || is_precompiling()) mark_faults(site, problem, out, lse);
}

void append_kv(const ArrayView& k, const ArrayView& v, const PagedCache& cache, const PagedBatch& batch,
               const CacheScales& scales, const Stream& stream) {
  Checks checks("append_kv", "k", k);
  check_shapes(checks, "k", k, cache, batch);
  check_devices(checks, "k", k.device, cache, batch);
  checks.input("k", k, {k.shape[0], cache.heads(), k.shape[2]});
  checks.input("v", v, {k.shape[0], cache.heads(), cache.value_size()});
  check_positive(checks, "k_scale", scales.k);
  check_positive(checks, "v_scale", scales.v);
  if (k.size() == 0) return;
  // Its kernel would refuse this only after the keys were written.
  if (const auto& pages = cache.value_pages; pages && (may_overlap_itself(*pages) || may_overlap(*pages, v)))
    checks.refuse("v_pages is written, but it overlaps v or itself");
  if (k.device.is_cpu()) {
    paged::refuse_faults(checks, k.shape[0], cache.pages, batch, 1, {});
    paged::refuse_collisions(checks, k, v, cache.pages, batch);
  }
  paged::run_append(linear::Site(k.device, stream), k, v, cache, batch, scales);
}

void validate_pages(const ArrayView& q, const PagedCache& cache, const PagedBatch& batch, const PagedOptions& options) {
  const Checks checks("validate_pages", "q", q);
  check_shapes(checks, "q", q, cache, batch);
  check_window(checks, options);
  for (const ArrayView* table : {&batch.kv_lens, &batch.page_indices, &batch.cu_q_lens, &batch.num_seqs}) {
    if (table->device.kind == Device::Kind::Abstract)
      checks.refuse<TypeError>("the tables are traced, so they have no values yet; call it outside jit");
  }
  paged::refuse_faults(checks, q.shape[0], cache.pages, batch, options.sliding_window, options.stream);
}

}  // namespace zellige
