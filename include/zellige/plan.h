#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "zellige/array.h"
#include "zellige/masks.h"

namespace zellige {

// An integer or a bool for each token. Attention reorders the tokens by it, stably, and gives its results in their
// first order.
class SortKey {
 public:
  using Body = std::function<lang::Expr(lang::Expr b, lang::Expr h, lang::Expr position)>;

  template <std::convertible_to<Body> Callable>
  SortKey(const Callable& body) : function_(traced(body)) {}

  const lang::Function& function() const { return function_; }

 private:
  static lang::Function traced(const Body& body);
  lang::Function function_;
};

// Auto tries the keys that the mask reads positions through, and sorts if that empties enough blocks.
enum class Sort : uint8_t { Auto, Never };

// A pair has the queries' key first. A key that is named is used whether or not it pays.
using SortBy = std::variant<Sort, SortKey, std::pair<SortKey, SortKey>>;

// A mask for fixed sizes. It copies the mask's tables, and keeps the lists of blocks to visit that calls derive from
// it, on any device. Copies share all that, and any thread may use them.
class Plan {
 public:
  // A mask may read `b` only if `batch` is given, and `h` only if `heads` is. `stream` orders the copy of tables on a
  // GPU.
  Plan(const Mask& mask, int64_t q_len, int64_t kv_len, std::optional<int64_t> batch = {},
       std::optional<int64_t> heads = {}, const Stream& stream = {}, const SortBy& sort_by = Sort::Auto);

  // A plan goes wherever a mask does.
  operator Mask() const { return mask_; }

  int64_t q_len() const;
  int64_t kv_len() const;
  std::optional<int64_t> batch() const;
  std::optional<int64_t> heads() const;

  // These work on the host, and so wait for any tables that are on a GPU.

  // With copies of its tables on the host.
  MaskParts parts() const;
  // Whether it has an order for the tokens. A call that would gain too little from that order runs without it.
  bool is_sorted() const;
  // The share of 64 x 64 blocks that attention visits, after any sorting.
  double density() const;
  // This and the pictures keep the tokens in their first order. Bool, [batch or 1, heads or 1, q_len, kv_len].
  Array to_dense() const;
  // The share of visible pairs in each cell of a coarser grid over one batch and head, as float32 [rows, cols]. Neither
  // side may exceed its length.
  Array coverage(int64_t rows, int64_t cols, int64_t batch = 0, int64_t head = 0) const;
  // The sizes, the density and a small picture of the first batch and head, in UTF-8.
  std::string picture() const;
  // Writes a PNG of one batch and head, at most 1024 pixels a side.
  void save_image(const std::string& path, int64_t batch = 0, int64_t head = 0) const;

 private:
  Mask mask_;
};

}  // namespace zellige
