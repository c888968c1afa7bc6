#pragma once

#include <compare>
#include <cstdint>

#include "backend/cpu/target.h"
#include "ir/ir.h"
#include "zellige/support.h"

namespace zellige::cpu {

inline constexpr int kCacheLine = 64;

// The bytes that the axes from `first` on take up in a dense array of pinned sizes.
inline int64_t dense_bytes_from(const ir::Type& array, int first) {
  int64_t bytes = bytes_of(array.dtype);
  for (int axis = first; axis < array.rank(); ++axis) bytes *= array.shape[axis];
  return bytes;
}

// How a tile lies in the arena: by rows, each padded to whole vectors. A single column is dense and is read as scalars,
// so that an n x 1 tile and its transpose have the same bytes.
struct Layout {
  Layout(const ir::Type& type, const Target& target)
      : rows(type.rows()),
        cols(type.cols()),
        element_bytes(bytes_of(type.dtype)),
        lanes(cols == 1 ? 1 : target.lanes) {}

  int vectors() const { return ceil_div(cols, lanes); }  // in a row
  int padded_cols() const { return vectors() * lanes; }
  bool is_padded() const { return padded_cols() != cols; }

  // Bytes from one row to the next. With a multiple of four cache lines, a column would crowd into few cache sets.
  int64_t pitch() const {
    const int64_t dense = int64_t{padded_cols()} * element_bytes;
    const bool crowds = dense % (4 * kCacheLine) == 0 && vectors() > 4;
    return crowds ? dense + kCacheLine : dense;
  }

  // With room to read a single column as whole vectors.
  int64_t bytes() const { return round_up(rows * pitch(), 2 * kCacheLine); }

  auto operator<=>(const Layout&) const = default;

  int rows;
  int cols;
  int element_bytes;
  int lanes;
};

}  // namespace zellige::cpu
