#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "zellige/array.h"
#include "zellige/function.h"

namespace zellige {

inline constexpr int64_t kMaxLength = 1 << 24;  // of queries and of keys
inline constexpr int64_t kMaxOffset = 1 << 28;  // of q_offset, either way

namespace masking {
struct MaskData;
}

// A mask that cannot be traced, and is evaluated on the host a strip of queries at a time.
struct HostMask {
  struct Strip {
    int64_t batch = 0, head = 0;
    int64_t first_query = 0;  // q_offset included
    int64_t queries = 0, keys = 0;
    uint8_t* visible = nullptr;     // to be filled: [queries][keys], nonzero where visible
    int64_t number = 0, total = 0;  // this strip's place among those of the plan, for showing progress
  };
  std::function<void(const Strip&)> fill;
  bool reads_batch = true;
  bool reads_head = true;
};

// A mask taken apart, to be compared or stored. Each function has a text, and Function::parse reads it.
struct MaskParts {
  std::vector<lang::Function> functions;             // its own, and then none or two keys to sort by
  std::vector<std::array<int64_t, 4>> dense_shapes;  // of the bool arrays in it
  bool holds_host_answers = false;                   // a plan's, which are right only without q_offset
  bool seeks_sort_keys = true;
};

// Says which keys each query may see.
class Mask {
 public:
  using Body = std::function<lang::Expr(lang::Expr b, lang::Expr h, lang::Expr i, lang::Expr j)>;

  // Every key is visible.
  Mask() = default;
  // Traces a function of batch, query head, query position and key position, which are int64. It must return a bool.
  template <std::convertible_to<Body> Callable>
  Mask(const Callable& body) : Mask(traced(body)) {}
  // A bool array that broadcasts to [B, Hq, Sq, Sk]. Its rows are the call's own: q_offset does not move them.
  static Mask dense(const lang::Table& visible);
  static Mask on_host(HostMask mask);
  static Mask from_parts(MaskParts parts);

  // Whether any part of it is a HostMask.
  bool needs_host() const;
  // Not for one that needs the host. Plan::parts also waits for a plan's tables.
  MaskParts parts() const;
  // The same mask over other tables, of the same dtypes and ranks. A plan keeps its sizes, and is planned anew.
  Mask with_tables(const std::function<Array(const Array&)>& replace) const;

  // Inlines it into the mask being traced. Throws CompileError for a dense or a host mask.
  lang::Expr operator()(const lang::Expr& b, const lang::Expr& h, const lang::Expr& i, const lang::Expr& j) const;

  friend Mask operator&(const Mask& a, const Mask& b);
  friend Mask operator|(const Mask& a, const Mask& b);
  friend Mask operator~(const Mask& mask);

 private:
  friend struct masking::MaskData;
  static Mask traced(const Body& body);
  std::shared_ptr<const masking::MaskData> data_;
};

namespace masks {

// j <= i + offset
Mask causal(int64_t offset = 0);
// i - left <= j <= i + right
Mask window(int64_t left, int64_t right = 0);
// i and j lie in the same chunk of `size` positions.
Mask chunked(int64_t size);
// j < length. `causal() | prefix(n)` is a prefix language model.
Mask prefix(int64_t length);
// The same with a length for each sample, [B].
Mask prefix(const lang::Table& lengths);
// ids[i] == ids[j], for ids of shape [S] or [B, S].
Mask documents(const lang::Table& ids);
// Each block of queries sees the blocks of keys that `indices` lists for it, in any order and as often as it likes.
// That is [..., query blocks, k], whose leading axes broadcast to [B, Hq]; an entry of -1 is unused. As in a bool
// array, the rows are the call's own: q_offset does not move them.
Mask blocks(const lang::Table& indices, int64_t queries, int64_t keys);
inline Mask blocks(const lang::Table& indices, int64_t size) { return blocks(indices, size, size); }

}  // namespace masks
}  // namespace zellige
