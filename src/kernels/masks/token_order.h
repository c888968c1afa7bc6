// Orders of tokens: from keys to an order, and from an order to sorted arrays. Nothing here waits for a device.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "masks/planner.h"
#include "zellige/analysis.h"

namespace zellige::masking {

enum Side : uint8_t { kQueries, kKeys };

using TokenKey = analysis::SideKey;
// Places in a list of keys, the most significant first.
using KeyChoice = std::vector<int>;

// Both are dense int32 [batch or 1, heads or 1, length], and each is the inverse of the other.
struct Order {
  Array positions;  // of the token at each place in the sorted order
  Array places;     // of the token at each position
  bool moves = true;
};
using Orders = std::array<Order, 2>;  // by Side

// The tokens of a call.
struct Tokens {
  Extents extents;
  Offset offset;
  std::optional<ArrayView> kv_lens;  // [B]
  Device device;
};

// Each key's value at each position, as dense int64 [batch or 1, heads or 1, length] on the tokens' device. From
// `kv_lens` on it is the highest there is, so those keys stay at the end, where `kv_lens` still hides them.
std::vector<Array> evaluate_keys(std::span<const TokenKey> keys, const Tokens& tokens, const Stream& stream);

// Stable sorts of such values. The first goes by several keys, the most significant first; with none, nothing moves.
Order sort_on_host(const std::vector<ArrayView>& values, Planes planes, int64_t length);
Order sort_on_device(const Array& values, const Stream& stream);  // overwrites them
// Such values at each place of an order.
Array in_order(const Array& values, const Order& order, const Stream& stream);

// to[b, h, p] = from[b, h, indices[b, h, p]], for arrays [B, H, S] or [B, H, S, D].
void take_tokens(const ArrayView& from, const ArrayView& indices, const ArrayView& to, const Stream& stream);

}  // namespace zellige::masking
