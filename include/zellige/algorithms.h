// Operations that are written in the tile language itself, so that every target has them. Those that move elements are
// the IR's `shuffle`, but for a sort and a gather along both axes, which go through a step's own scratch.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "zellige/language.h"

namespace zellige::lang {

// The `count` positions start, start + step, ... along an axis. What lies outside the tile's real part is padding.
Expr slice(const Expr& tile, int axis, int start, int count, int step = 1);
// One position along an axis, which it leaves with size 1. Outside the tile's real part it gives zero.
Expr pick(const Expr& tile, int axis, const Expr& position);
// tile[row, col], for integer scalars or tiles that broadcast. Outside the tile's real part it gives zero.
Expr gather(const Expr& tile, const Expr& row, const Expr& col);
Expr gather(const Expr& tile, const std::vector<Expr>& indices);  // one for each axis
// One after another along the axis. A short tile is followed at once by the next, and the result is short by as much.
Expr concatenate(const std::vector<Expr>& tiles, int axis);
// Of tiles of one shape: the first position of each along the axis, then the second of each, and so on.
Expr interleave(const std::vector<Expr>& tiles, int axis);

// An associative operator on elements that each have several parts. It must work elementwise, and its first argument
// holds the earlier elements. It needs no identity.
using Combine = std::function<std::vector<Expr>(const std::vector<Expr>&, const std::vector<Expr>&)>;
// Each element combined with all before it along the axis, or with all after it, from the last on.
std::vector<Expr> scan(const std::vector<Expr>& tiles, int axis, const Combine& combine, bool reverse = false);
// All combined, which leaves `axis` with size 1. Of no elements it gives zeros.
std::vector<Expr> reduce(const std::vector<Expr>& tiles, int axis, const Combine& combine);

struct Sorted {
  Expr values;
  Expr places;  // int32: where each was, counted from the tile's start
};
// Equal elements keep their order, NaN counts as the greatest, and padding stays where it is. But slice, pick and
// argmax count places in the result from its first element, and top_k's elements start the tile.
Sorted sort(const Expr& tile, int axis, bool descending = false);
Sorted top_k(const Expr& tile, int axis, int k);
// The results of top_k and concatenate have no padding in front. So a store of one to a slice that starts before its
// array leaves out this many of the slice's `count` positions, all outside; see Extent::kRankedAxis. None for any
// other.
std::optional<Expr> positions_skipped(const Expr& start, const Expr& count, const Extent& stored, int side);

// The same bits as another dtype of that size. A NaN stays one, but may lose its payload.
Expr bit_cast(const Expr& x, DType dtype);

// A bijection of int32 or of int64, in which each bit flips half of the others.
Expr mix_bits(const Expr& x);
// An int32 for each element of a tile, at two multiplications, from results of mix_bits: two independent ones for each
// row, and one for each column. Its low bits are weak, so compare it with a threshold.
Expr mix_pair(const Expr& row, const Expr& col, const Expr& second_row);
// Each depends only on the seed and on the counters, which are integers that broadcast, such as an element's indices.
// The three are independent of each other. With one counter, the bits are SplitMix64's stream from the state
// mix_bits(seed). They are not for cryptography.
Expr random_bits(const Expr& seed, const std::vector<Expr>& counters);     // int64
Expr random_uniform(const Expr& seed, const std::vector<Expr>& counters);  // float32 in [0, 1)
Expr random_normal(const Expr& seed, const std::vector<Expr>& counters);   // float32

inline constexpr int kMaxConstantElements = 4096;
// Outside any grid: an array with the elements of this host array, which are compiled in.
Ref constant_array(const ArrayView& values);

}  // namespace zellige::lang
