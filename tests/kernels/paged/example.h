// A ragged batch with NaN or nonsense in all its dead data, and its result in float64.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/linear/machine.h"
#include "paged/schedule.h"
#include "zellige/paged.h"

namespace zellige::test {

struct Lengths {
  int64_t queries, keys;
};

struct PagedExample {
  // Two rows, one sequence and one page are spare. A sequence's values follow from its lengths alone.
  PagedExample(const paged::Model& model, const std::vector<Lengths>& sequences, const PagedOptions& options = {})
      : model(model), sequences(sequences), options(options) {
    const auto count = static_cast<int64_t>(sequences.size());
    int64_t tokens = 2, pages = 1, entries = 0;
    for (const auto [queries, keys] : sequences) {
      tokens += queries;
      pages += keys / model.page_size + 1;
      entries = std::max(entries, keys / model.page_size + 1);
    }
    q = filled_array(model.dtype, {tokens, model.heads(), model.head_size}, NAN);
    cache =
        filled_array(model.cache_dtype, {pages, model.page_size, int64_t{2} * model.kv_heads, model.head_size}, NAN);
    kv_lens = filled_array(DType::I32, {count + 1}, INT32_MAX);
    table = array_of(DType::I32, {count + 1, entries}, [](const auto& at) { return at[1] % 3 * 1e9 - 1e9; });
    rows = filled_array(DType::I32, {count + 2}, 0);
    live = filled_array(DType::I32, {1}, static_cast<double>(count));
    std::vector<int> free_pages(pages - 1);
    std::iota(free_pages.begin(), free_pages.end(), 1);
    std::ranges::shuffle(free_pages, std::mt19937(count));
    for (int64_t s = 0; s < count; ++s) add(s, free_pages);
  }

  int64_t first_key(int64_t position) const {
    return std::max<int64_t>(position + 1 - options.sliding_window.value_or(INT32_MAX), 0);
  }

  int64_t first_row(int64_t s) const { return static_cast<int64_t>(get(rows, {s})); }

  PagedBatch batch_on(Machine& machine) const {
    const auto put = [&](const ArrayView& array) { return machine.put(array); };
    return {put(kv_lens), put(table), put(rows), put(live)};
  }

  // Views of `pages`, which is the cache or a copy. A model with separate values takes the first of the cache's.
  PagedCache cache_in(const ArrayView& pages) const {
    if (!model.is_separate()) return pages;
    ArrayView keys = pages;
    keys.shape[2] /= 2;
    keys.strides[2] *= 2;
    ArrayView values = keys;
    values.data = static_cast<char*>(pages.data) + pages.strides[2] * bytes_of(pages.dtype);
    values.shape[3] = model.value_size();
    return {keys, values};
  }

  // The out and the lse, with 0 for an lse of -inf.
  std::pair<Numbers, Numbers> expected() const {
    const int64_t heads = model.heads(), width = model.head_size, out_width = model.value_size();
    Numbers out(q.shape[0] * heads * out_width), lse(q.shape[0] * heads);
    const Numbers queries = values_of(q), cached = values_of(cache);
    for (int64_t s = 0; s < sequences.size(); ++s) {
      for (int64_t row = first_row(s) * heads; row < first_row(s + 1) * heads; ++row) {
        const int64_t position = sequences[s].keys - first_row(s + 1) + row / heads, head = row % heads;
        double total = options.sinks ? std::exp(get(*options.sinks, {head})) : 0;
        for (int64_t j = first_key(position); j <= position; ++j) {
          const auto page = static_cast<int64_t>(get(table, {s, j / model.page_size}));
          const int64_t slot = page * model.page_size + j % model.page_size;
          const double* k = &cached[(slot * model.kv_heads + head / model.group) * 2 * width];
          double score = std::inner_product(k, k + width, &queries[row * width], 0.0) * options.scales.k;
          score *= options.scale.value_or(1 / std::sqrt(width));
          const double weight =
              std::exp(options.soft_cap ? *options.soft_cap * std::tanh(score / *options.soft_cap) : score);
          total += weight;
          for (int64_t d = 0; d < out_width; ++d) out[row * out_width + d] += weight * k[width + d] * options.scales.v;
        }
        for (int64_t d = 0; d < out_width; ++d) out[row * out_width + d] /= total;
        lse[row] = std::log(total);
      }
    }
    return {out, lse};
  }

  ::testing::AssertionResult is_matched_by(const Array& out, const Array& lse) const {
    for (int64_t row = first_row(static_cast<int64_t>(sequences.size())); row < q.shape[0]; ++row) {
      for (int64_t head = 0; head < model.heads(); ++head) {
        if (get(lse, {row, head}) != -INFINITY)
          return ::testing::AssertionFailure() << "dead row " << row << " has an lse";
        set(lse, {row, head}, 0);
      }
    }
    const auto [expected_out, expected_lse] = expected();
    const ::testing::AssertionResult result = is_near(out, expected_out, model.dtype == DType::F32 ? 1e-5 : 2e-3);
    return result ? is_near(lse, expected_lse, 1e-5) : result;
  }

  paged::Model model;
  std::vector<Lengths> sequences;
  PagedOptions options;
  Array q, cache, kv_lens, table, rows, live;

 private:
  void add(int64_t s, std::vector<int>& free_pages) {
    const auto [queries, keys] = sequences[s];
    std::mt19937 random(queries * 100'000 + keys);
    std::normal_distribution<double> normal;
    const auto fill = [&](const Array& array, std::vector<int64_t> at, double mean) {
      for (at.push_back(0); at.back() < model.head_size; ++at.back()) set(array, at, mean + normal(random));
    };
    set(kv_lens, {s}, static_cast<double>(keys));
    set(rows, {s + 1}, static_cast<double>(first_row(s) + queries));
    for (int64_t row = first_row(s); row < first_row(s + 1); ++row)
      for (int head = 0; head < model.heads(); ++head) fill(q, {row, head}, 0.3);
    int page = 0;
    for (int64_t j = first_key(keys - queries); j < keys && queries > 0; ++j) {
      if (page == 0 || j % model.page_size == 0) {
        set(table, {s, j / model.page_size}, page = free_pages.back());
        free_pages.pop_back();
      }
      for (int index = 0; index < 2 * model.kv_heads; ++index)
        fill(cache, {page, j % model.page_size, index}, index % 2 * 2);
    }
  }
};

}  // namespace zellige::test
