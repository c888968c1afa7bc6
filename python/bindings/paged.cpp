#include "zellige/paged.h"

#include <nanobind/stl/array.h>

#include <array>
#include <optional>
#include <vector>

#include "bindings.h"

namespace zellige::python {
namespace {

using Tables = std::array<Array, 4>;

PagedCache cache_of(const std::vector<Array>& arrays) {
  return arrays.size() == 2 ? PagedCache(arrays[0], arrays[1]) : PagedCache(arrays.at(0));
}

PagedBatch batch_of(const Tables& tables) { return {tables[0], tables[1], tables[2], tables[3]}; }

void attend(const Array& out, const std::optional<Array>& lse, const Array& q, const std::vector<Array>& cache,
            const Tables& tables, const std::optional<Array>& sinks, std::optional<double> scale,
            std::optional<int64_t> window, std::optional<double> soft_cap, double k_scale, double v_scale,
            const Stream& stream) {
  paged_attention_into(out, lse, q, cache_of(cache), batch_of(tables),
                       {scale, window, soft_cap, sinks, {k_scale, v_scale}, lse.has_value(), stream});
}

void append(const Array& k, const Array& v, const std::vector<Array>& cache, const Tables& tables, double k_scale,
            double v_scale, const Stream& stream) {
  append_kv(k, v, cache_of(cache), batch_of(tables), {k_scale, v_scale}, stream);
}

void validate(const Array& q, const std::vector<Array>& cache, const Tables& tables, std::optional<int64_t> window,
              const Stream& stream) {
  validate_pages(q, cache_of(cache), batch_of(tables), {.sliding_window = window, .stream = stream});
}

// From out, lse, out, lse, ...
std::vector<PartView> parts_of(const std::vector<Array>& arrays) {
  std::vector<PartView> parts;
  for (size_t i = 0; i < arrays.size(); i += 2) parts.push_back({arrays[i], arrays.at(i + 1)});
  return parts;
}

void merge(const std::array<Array, 2>& result, const std::vector<Array>& parts, const Stream& stream) {
  merge_attention_into({result[0], result[1]}, parts_of(parts), stream);
}

void merge_backward(const std::vector<Array>& gradients, const std::array<Array, 2>& cotangent,
                    const std::vector<Array>& parts, const Stream& stream) {
  merge_attention_backward_into(parts_of(gradients), {cotangent[0], cotangent[1]}, parts_of(parts), stream);
}

}  // namespace

void bind_paged(nb::module_& module) {
  module.def("paged_attention", attend, WithoutGil());
  module.def("append_kv", append, WithoutGil());
  module.def("validate_pages", validate, WithoutGil());
  module.def("merge_attention", merge, WithoutGil());
  module.def("merge_attention_backward", merge_backward, WithoutGil());
}

}  // namespace zellige::python
