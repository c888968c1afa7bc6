// Where a tile's elements live: dealt out among the threads' registers, or in shared memory.
//
// A register layout treats the two axes separately. Each thread holds some of the rows and some of the columns, and
// every element where they cross. Along one axis, slot s of a thread is position start(thread) + offset(s). Here is a
// 3 x 8 tile among 2 x 4 threads, with the thread that holds each element:
//
//            col 0 1 2 3 4 5 6 7
//     row 0      0 1 2 3 0 1 2 3        rows: start = thread / 4, offset = 2 * slot
//     row 1      4 5 6 7 4 5 6 7        cols: start = thread % 4, offset = 4 * slot
//     row 2      0 1 2 3 0 1 2 3
//     padding    4 5 6 7 4 5 6 7        holds anything; reductions, dots and stores leave it out
//
// With a `run` above 1, columns are dealt out that many at a time, so that one instruction can load or store them.
//
// An axis of size 1 is not dealt out: a 3 x 1 vector keeps the rows above, and threads 0 to 3 all hold row 0. So among
// tiles of one distribution, a broadcast moves nothing, and a reduction ends with every thread that needs the result
// holding it. The accumulators of wgmma and mma.sync have this form too, with other starts and offsets, so everything
// but the instruction itself is shared between the tensor-core paths and the plain one.
//
// The functions that return strings return C++ over `thread`; `warp`, which is thread / 32; and `group`, thread / 128.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "zellige/dtype.h"
#include "zellige/support.h"

namespace zellige::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kWarpgroup = 128;
inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaDepth = 16;
inline constexpr int kMaxBoxSide = 256;

using Extents = std::array<int, 2>;  // rows, cols

// How a block's threads are arranged over tiles of any shape.
struct Distribution {
  bool fragment = false;   // a tensor core's accumulator; otherwise strided, as above
  Extents split = {1, 1};  // groups of a fragment, or threads, along each axis. Strided columns are a power of two
  int run = 1;             // the adjacent columns that a thread holds if strided: 1, 2, 4 or 8
  int group = kWarpgroup;  // the threads that make one product of a fragment: a warpgroup, or a warp for mma.sync

  bool is_for_mma() const { return fragment && group == kWarp; }
  int group_rows() const { return group / 2; }
  bool operator==(const Distribution&) const = default;
};

std::string describe(const Distribution& distribution);

class RegisterLayout {
 public:
  RegisterLayout(Distribution distribution, Extents extents) : distribution_(distribution), extents_(extents) {}

  const Distribution& distribution() const { return distribution_; }
  const Extents& extents() const { return extents_; }
  int extent(int axis) const { return extents_[axis]; }
  RegisterLayout reduced(int axis) const;

  int slots(int axis) const;
  int size() const { return slots(0) * slots(1); }
  int covered(int axis) const;  // the extent with its padding
  // A thread's elements come in runs of this many neighbours in a row.
  int run() const { return extent(1) == 1 ? 1 : distribution_.fragment ? 2 : distribution_.run; }
  bool has_pairs() const { return run() > 1; }
  // The adjacent columns that one group holds of a fragment.
  int group_width() const;

  std::string slot(int axis, const std::string& element) const;
  std::string start(int axis) const;
  std::string offset(int axis, const std::string& slot) const;
  // Whether start + offset always lies in the same run of 32 positions as the offset does.
  bool starts_within_word(int axis) const;
  // A group's place along an axis of a fragment.
  std::string group_index(int axis) const;

  // The threads that differ only along an axis: those of a warp by these lane bits, in `parts` warps.
  std::vector<int> lane_masks(int axis) const;
  int parts(int axis) const;
  std::string part(int axis) const;

  // Those threads in turn, the lanes of one warp first, and the position that a slot of one of them has.
  int threads_along(int axis) const { return parts(axis) << lane_masks(axis).size(); }
  int position(int axis, int thread, int slot) const;
  // The inverse, for a position that this thread's warp holds.
  std::string lane_holding(int axis, const std::string& position) const;
  std::string slot_holding(int axis, const std::string& position) const;
  std::string element(const std::string& row_slot, const std::string& col_slot) const;  // the inverse of `slot`

 private:
  int run_along(int axis) const { return axis == 1 ? distribution_.run : 1; }
  std::string thread_index(int axis) const;

  Distribution distribution_;
  Extents extents_;
};

// With a swizzle, the form that TMA writes and tensor cores read: the inner axis is cut into panels of `swizzle` bytes,
// and each panel holds all its lines in turn. Without, plain rows at a pitch that spreads a column over the banks.
struct SharedLayout {
  DType dtype = DType::F32;
  Extents room = {1, 1};  // at least the tile's extents
  int inner = 1;          // the axis along which neighbours are adjacent
  int swizzle = 0;        // 0, 32, 64 or 128

  int outer() const { return 1 - inner; }
  // Without a swizzle, TMA takes only a single line, and that is one panel.
  int panel_width() const { return swizzle ? swizzle : room[inner] * bytes_of(dtype); }
  int panel_elements() const { return panel_width() / bytes_of(dtype); }
  int panel_bytes() const { return room[outer()] * panel_width(); }
  int bytes() const;
  // The bytes from the buffer's start to an element.
  std::string offset(const std::string& row, const std::string& col) const;
  bool operator==(const SharedLayout&) const = default;
};

// Tensor cores contract 16 at a time, so a swizzled tile is padded with zeros to that. No vector reaches them.
Extents zero_padded(Extents extents);

// The widest swizzle whose panels tile `bytes`, which is a multiple of 32.
int swizzle_dividing(int bytes);

}  // namespace zellige::cuda
