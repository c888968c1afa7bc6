// The tile language. A kernel is traced once and compiles for any device:
//
//   using namespace zellige::lang;
//   const Kernel centre = trace_kernel("centre", [] {
//     const Ref x = input(DType::F32, {kAnySize, 400});
//     const Ref y = output(DType::F32, {kAnySize, 400});
//     grid(tiled(x.size(0), 16), [&](const TileRange& r) {
//       const Expr tile = x.load({rows(r), cols(0, 400)});
//       y.store({rows(r), cols(0, 400)}, tile - mean(tile, 1));
//     });
//   });
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "zellige/expr.h"
#include "zellige/kernel.h"
#include "zellige/range.h"

namespace zellige::lang {

inline constexpr int64_t kAnySize = -1;

// What a tile takes from one axis of an array: one position, or, from `rows`, `cols` and `along`, a run of them.
struct Index {
  Index(const Expr& position) : start(position) {}
  Index(std::integral auto position) : start(position) {}

  Expr start;
  int tile_axis = -1;
  int size = 1;
  std::optional<Expr> valid;     // positions from start + valid on are not part of the run
  std::optional<Extent> extent;  // of a TileRange
  std::optional<Expr>
      loop_end;  // of a TileRange. If the array ends there too, an access need not be told where to stop
};

Index rows(const TileRange& range);
Index cols(const TileRange& range);
// Slices. They stop at the array's edges: reductions and products leave out what lies beyond, and a store takes it as
// the zeros that it loads as.
Index rows(const Expr& start, int size, const std::optional<Expr>& valid = {});
Index cols(const Expr& start, int size, const std::optional<Expr>& valid = {});
// The same for any axis of a tile, which then has as many axes as the last of them needs. `rows` is axis 0.
Index along(int tile_axis, const TileRange& range);
Index along(int tile_axis, const Expr& start, int size, const std::optional<Expr>& valid = {});
Extent slice_extent(const Index& slice, const Expr& axis_size);  // of the tile that it loads

enum class Atomic : uint8_t { Add, Min, Max };

// An array in a kernel. Whatever lies outside it reads as zero and is not written.
class Ref {
 public:
  DType dtype() const { return dtype_; }
  int rank() const { return rank_; }
  Expr size(int axis) const;

  Expr load(const std::vector<Index>& indices) const;
  // Writes the whole of each run. A shorter tile is filled up with zeros, unless it was computed from this array.
  // A slice stops where the tile was told to, by `valid` or `limit`.
  void store(const std::vector<Index>& indices, const Expr& tile) const;
  void atomic_add(const std::vector<Index>& indices, const Expr& tile) const;
  // A load through pages, from an array [pages, S, ...] whose S is pinned. `positions` is `rows` or `cols`: position p
  // is slot p % S of page table[p / S], in a one-dimensional table of int32 or int64. `rest` indexes the other axes.
  // Positions past the table are padding. Negative ones, and pages that the array does not have, read as zero.
  Expr load_pages(const Ref& table, const Index& positions, const std::vector<Index>& rest) const;

  // Element by element: the indices are scalars or tiles, and broadcast. The padding of any operand is left out.
  Expr at(const std::vector<Expr>& indices) const;
  void set(const std::vector<Expr>& indices, const Expr& value, const Expr& condition = true) const;
  void add_at(const std::vector<Expr>& indices, const Expr& value, const Expr& condition = true) const;
  // Atomically, on float32, int32 or int64, but not on a step's own scratch. Min and Max give NaN if either is.
  void update_at(Atomic atomic, const std::vector<Expr>& indices, const Expr& value,
                 const Expr& condition = true) const;
  // The same for scalars. It gives the element as it was, or zero outside the array, and orders no other access.
  Expr fetch_and_update(Atomic atomic, const std::vector<Expr>& indices, const Expr& value) const;

  // Views of the same memory, which compose in any order; see docs/views.md. Sizes that cannot work are refused while
  // tracing if they are known, and otherwise at launch.
  // The `count` positions start, start + step, ... of an axis. They neither wrap nor stop at the array's ends.
  Ref slice(int axis, const Expr& start, const Expr& count, int step = 1) const;
  Ref pick(int axis, const Expr& position) const;      // drops the axis
  Ref transpose(const std::vector<int>& order) const;  // axis i of the result is axis order[i]
  Ref reshape(const std::vector<Expr>& shape) const;   // in row-major order; one size may be -1
  Ref tile(const std::vector<int>& sizes) const;       // with {a, b}: [.., M, N] becomes [.., M / a, N / b, a, b]
  Ref untile(const std::vector<int>& sizes) const;
  // Shuffles the 16-byte chunks within each line, as TMA does. The last axis spans `bytes`: 32, 64 or 128.
  Ref swizzle(int bytes) const;
  Ref unswizzle(int bytes) const { return swizzle(bytes); }

 private:
  friend class Tracer;
  Ref() = default;

  DType dtype_ = DType::F32;
  int rank_ = 0;
  uint64_t trace_ = 0;
  int id_ = -1;
};

// A value that loops and branches can change. Its shape and dtype are those that it starts with.
class Var : public Expr {
 public:
  explicit Var(const Expr& initial);
  Var(const Var&) = delete;
  ~Var();

  Var& operator=(const Expr& value);
  Var& operator=(const Var& value) { return *this = Expr(value); }  // NOLINT(bugprone-unhandled-self-assignment)
  Var& operator+=(const Expr& value);                               // an integer keeps its dtype, and wraps
};

// Gives a loop that is unrolled the meaning of `loop`, for one tile that its steps update: what a step's slices miss
// keeps its value. `unrolled_loop` does this for each Var.
class UnrolledTile {
 public:
  Expr after_step(const Expr& before, const Expr& after);
  Expr after_loop(const Expr& tile) const;

 private:
  std::vector<Extent> steps_[kMaxTileRank];
};

// `name` holds letters, digits and underscores.
Kernel trace_kernel(const std::string& name, const std::function<void()>& body);

// Outside any grid, these declare the kernel's parameters, in order. A size other than kAnySize is checked at launch.
Ref input(DType dtype, const std::vector<int64_t>& shape);
Ref output(DType dtype, const std::vector<int64_t>& shape);  // may be read too
Expr parameter(DType dtype);
// Uninitialised memory. Outside any grid it lasts for one call, and one grid hands results to the next through it.
// Inside one it is that index's own until the enclosing body ends, and its sizes are plain numbers.
Ref scratch(DType dtype, const std::vector<Expr>& shape);
// Outside any grid: refuses a call, before anything runs, unless `condition` holds. Each {} in the message stands for
// the next of `numbers`.
void require(const Expr& condition, const std::string& message, const std::vector<Expr>& numbers = {});
// Passes the valid part of a scalar or matrix to the observer of Kernel::interpret. Compiled code leaves it out.
void observe(const std::string& name, const Expr& value);

// Hints, which never change a result.
struct Schedule {
  bool dynamic = false;  // indices differ in cost: hand them out in order, as workers come free
  int warpgroups = 0;    // on a GPU, how many share a block's tiles; 0 lets the compiler choose
  int stages = 0;        // on a GPU, how many steps of a loop are loaded at once; 0 lets the compiler choose
  bool brief = false;    // on a CPU, compile quickly rather than well: the kernel runs too little to repay more
  // The kernel does nothing while its first argument is all zeros, as it mostly is. A CPU then does not compile it.
  bool rare = false;
  bool skips_ones = false;  // on a GPU, a column that multiplies a tile in a loop is mostly ones: look first
  // On Hopper, how many blocks of one warpgroup should share a multiprocessor and its registers; 0 lets the compiler
  // choose.
  int blocks_at_once = 0;

  bool operator==(const Schedule&) const = default;
};

// Runs `body` for each index in [0, count), in parallel. A kernel's grids run one after another.
void grid(const Expr& count, const std::function<void(const Expr&)>& body, const Schedule& schedule = {});
// The same over tile ranges. Of several axes, the last changes fastest.
void grid(const Tiling& axis, const std::function<void(const TileRange&)>& body, const Schedule& schedule = {});
void grid(const std::vector<Tiling>& axes, const std::function<void(const std::vector<TileRange>&)>& body,
          const Schedule& schedule = {});

// In order. Where a step updates a Var from itself and a shorter tile, the elements that it misses keep their values.
void loop(const Expr& begin, const Expr& end, const std::function<void(const Expr&)>& body);
void loop(const Tiling& axis, const std::function<void(const TileRange&)>& body);
// As `loop(0, steps, body)`, but it ends once the bool scalar `is_done` holds.
void loop_until(const Var& is_done, const Expr& steps, const std::function<void(const Expr&)>& body);
void loop_while(const std::function<Expr()>& condition, const std::function<void()>& body);
void unrolled_loop(int begin, int end, const std::function<void(int)>& body);
void when(const Expr& condition, const std::function<void()>& then, const std::function<void()>& otherwise = {});

// A side of a new tile: a number, or a range, as which it is then as short.
struct TileSide {
  TileSide(int size) : size(size) {}
  TileSide(const TileRange& range) : size(range.capacity), extent(range.extent) {}

  int size;
  Extent extent;
};

Expr full(int rows, int cols, const Expr& value);
Expr full(const TileSide& rows, const TileSide& cols, const Expr& value);
Expr full(const std::vector<TileSide>& sides, const Expr& value);
Expr broadcast_to(const Expr& value, const std::vector<int>& sides);  // which keeps its padding
Expr row_indices(int rows);                                           // rows x 1, int64
Expr col_indices(int cols);                                           // 1 x cols, int64
Expr row_indices(const TileRange& range);
Expr col_indices(const TileRange& range);
Expr transpose(const Expr& tile);  // swaps the last two axes
// Axis i of the result is axis order[i], or a new side of 1. Sides of 1 may be left out.
inline constexpr int kNewAxis = -1;
Expr permute(const Expr& tile, const std::vector<int>& order);
// The same elements in row-major order. Padding stays padding, so the result's valid part must be a rectangle again: an
// axis that may be short can only stay as it is, or take in the axes after it, or their outer parts.
Expr reshape(const Expr& tile, int rows, int cols);
Expr reshape(const Expr& tile, const std::vector<int>& sides);
// The element of a 1 x 1 tile, which can then be a condition, an index or a loop's bound.
Expr to_scalar(const Expr& tile);

// a * b, or a * b + accumulator, in float32. On a GPU a product runs from where it is written until its first use, so
// what is written in between overlaps with it. Float64 gives float64, and integers int32 or, if they need it, int64.
// Axes before the last two are a batch, and broadcast.
Expr dot(const Expr& a, const Expr& b);
Expr dot(const Expr& a, const Expr& b, const Expr& accumulator);

// Each leaves `axis` with size 1. Sums widen, to int64 or to at least float32, unless they are given a dtype.
Expr sum(const Expr& tile, int axis, std::optional<DType> dtype = {});
Expr min(const Expr& tile, int axis);
Expr max(const Expr& tile, int axis);
Expr nan_max(const Expr& tile, int axis);  // skips NaN, and is cheaper on x86
Expr mean(const Expr& tile, int axis);     // of the valid elements
// The first place of the extreme, or of a NaN, as an int32.
Expr argmin(const Expr& tile, int axis);
Expr argmax(const Expr& tile, int axis);

// The running sums along `axis`.
Expr cumsum(const Expr& tile, int axis, std::optional<DType> dtype = {});

// A rows x `cols` bool tile from int32 columns of 32 bits each, lowest bit first.
Expr unpack_bits(const std::vector<Expr>& words, int cols);
// The inverse, for a bool tile of up to 32 columns.
Expr pack_bits(const Expr& tile);

// The same tile with its padding counted as data, and with axes that line up with any. A load's padding is zero.
Expr whole(const Expr& tile);
// The same tile, with all from `count` on along `axis` as padding too.
Expr limit(const Expr& tile, int axis, const Expr& count);
// How many of the tile's positions along the axis are not padding.
Expr valid_count(const Expr& tile, int axis);

}  // namespace zellige::lang
