// The IR: typed SSA over scalars and two-dimensional tiles, with structured control flow.
//
//   program double(%0: array<float32, ?x48>, %1: array<float32, ?x48, writable>, %2: int32) {
//     grid %2 (%3: int32) {
//       %4: int32 = constant {value=0}
//       %5: int32 = constant {value=1}
//       %6: int32 = constant {value=48}
//       %7: float32[1x48] = load %0, %3, %4, %5, %6 {row_axis=0, col_axis=1}
//       %8: float32[1x48] = add %7, %7
//       store %1, %3, %4, %5, %6, %8 {row_axis=0, col_axis=1}
//     }
//   }
//
// The top level of a program holds only scalar elementwise ops, `size`, views, `require`, `alloc` and `grid`. The
// runtime evaluates it on the host and runs the grids in order; a back end compiles each grid's body, which may use any
// top-level value. No back end sees the ops marked "expanded": passes/expand.cpp writes them in terms of the others.
//
// Arithmetic takes bool, int32, int64, float32 and float64. The other dtypes are for storage: they can be loaded,
// stored, cast, broadcast, transposed and carried, and the 16-bit floats can feed a `dot`. Nothing traps and nothing is
// undefined. Integers wrap. Float ops round one by one, as IEEE 754 says: only `dot`, `scan` and `reduce` may
// reassociate or fuse, so that a comparison in a mask comes out the same everywhere. ir/evaluate.h defines each
// elementwise op exactly.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "zellige/dtype.h"

namespace zellige::ir {

inline constexpr int64_t kDynamic = -1;
inline constexpr int kNoAxis = -1;
inline constexpr int64_t kMaxTileElements = 1 << 20;
inline constexpr int kMaxNesting = 32;
inline constexpr int kMaxValues = 100'000;
inline constexpr int kMaxNameLength = 100;
inline constexpr int kMaxTextLength = 1000;

constexpr bool is_arithmetic(DType dtype) {
  using enum DType;
  return dtype == Bool || dtype == I32 || dtype == I64 || dtype == F32 || dtype == F64;
}

constexpr bool feeds_dot(DType dtype) { return dtype == DType::F32 || dtype == DType::BF16 || dtype == DType::F16; }

// The arithmetic dtype that holds every value of `dtype`.
constexpr DType computed_as(DType dtype) {
  if (is_arithmetic(dtype)) return dtype;
  return is_float(dtype) ? DType::F32 : dtype == DType::U32 ? DType::I64 : DType::I32;
}

struct Type {
  enum class Kind : uint8_t { Scalar, Tile, Array };
  Kind kind = Kind::Scalar;
  DType dtype = DType::F32;
  // A tile's exact {rows, cols}; a vector is n x 1 or 1 x n. An array's sizes, each pinned or kDynamic.
  std::vector<int64_t> shape;

  // Arrays only. No argument overlaps a writable one. The runtime fills in the last three from the actual arguments.
  bool writable = false;
  int unit_axis = kNoAxis;  // this axis has stride 1
  // There is a unit axis, no size is 0, the base is a multiple of 16 bytes, and every other stride is 0 or a positive
  // multiple of 16 bytes below 2^40: what TMA asks for. The runtime rewrites the stride of an axis of size 1 to suit.
  bool aligned = false;
  bool strided = false;  // a top-level view that is a base and strides, all inside its array

  static Type scalar(DType dtype) { return {Kind::Scalar, dtype, {}}; }
  static Type tile(DType dtype, int64_t rows, int64_t cols) { return {Kind::Tile, dtype, {rows, cols}}; }
  static Type array(DType dtype, std::vector<int64_t> shape, bool writable = false) {
    return {Kind::Array, dtype, std::move(shape), writable};
  }

  bool is_scalar() const { return kind == Kind::Scalar; }
  bool is_tile() const { return kind == Kind::Tile; }
  bool is_array() const { return kind == Kind::Array; }
  int rank() const { return static_cast<int>(shape.size()); }
  // A scalar counts as 1 x 1.
  int rows() const { return is_tile() ? static_cast<int>(shape[0]) : 1; }
  int cols() const { return is_tile() ? static_cast<int>(shape[1]) : 1; }
  int extent(int axis) const { return axis == 0 ? rows() : cols(); }
  Type with_dtype(DType other) const { return {kind, other, shape}; }
  bool operator==(const Type&) const = default;
};

// One element of any dtype: a bool (0 or 1) or an integer as int64, a float as the double of the same value.
struct Scalar {
  int64_t bits = 0;

  static Scalar from_int(int64_t value) { return {value}; }
  static Scalar from_float(double value) { return {std::bit_cast<int64_t>(value)}; }
  int64_t as_int() const { return bits; }
  double as_float() const { return std::bit_cast<double>(bits); }
  bool operator==(const Scalar&) const = default;
};

struct Value {
  int id = -1;  // indexes Program::types
  explicit operator bool() const { return id >= 0; }
  auto operator<=>(const Value&) const = default;
};

// Below, an "index" is an int32 or int64 of any value, negative ones included, and each operand picks its own width.
enum class OpKind : uint8_t {
  Constant,   // () -> a scalar of an arithmetic dtype, attributes.value
  Size,       // (array) -> int32 size of attributes.axis
  Iota,       // () -> int32 0, 1, 2, ...: n x 1 for attributes.axis 0, and 1 x n for axis 1
  Broadcast,  // (scalar or tile) -> the result's tile shape
  Transpose,  // (tile)
  Reshape,    // (tile) -> a tile of as many elements, in the same row-major order. Expanded
  Extract,    // (1 x 1 tile) -> its element as a scalar. Expanded

  // Elementwise. Operands broadcast against each other (scalar, 1 x 1, m x 1, 1 x n, m x n) and share one dtype, but
  // for the condition of Select. The result is a scalar only if all of them are.
  // Any dtype to any other. Floats round to nearest even, narrower ones by way of float32. Integers wrap; a float
  // becomes an integer by truncating and saturating, with NaN as 0; and anything but zero becomes true.
  Cast,
  // Between int32 and float32, or int64 and float64. A signalling NaN may become quiet.
  Bitcast,
  Neg,
  Abs,
  Not,    // bool or integer
  Floor,  // float
  Sqrt,   // float
  // float32 only, within a few units in the last place. Exp2 may flush results below 2^-126 to zero; it gives exactly 1
  // for 0, 0 for -inf, inf from 128 on, and NaN for NaN.
  Exp2,
  Log2,
  Tanh,
  Erf,
  Add,
  Sub,
  Mul,
  Div,  // float
  // Integer. The first two floor and the other two truncate. A divisor of 0 gives 0; the lowest value over -1 wraps.
  FloorDiv,
  Mod,
  TruncDiv,
  Rem,
  Min,  // Min and Max give NaN if either operand is NaN; the sign of a zero result is unspecified
  Max,
  And,  // bool or integer, as are Or and Xor
  Or,
  Xor,
  Shl,  // integer. An amount outside [0, width) shifts every bit out
  Shr,  // arithmetic
  Eq,   // Eq and Ne also take bools. Of the four comparisons, only Ne holds for NaN
  Ne,
  Lt,
  Le,
  Fma,     // (a, b, c) -> a * b + c on floats, rounded once where the target can
  Select,  // (bool, if true, if false)

  // (int32 vectors) -> bool tile. With attributes.axis 1, each operand is m x 1, and element (r, c) is bit c % 32 of
  // operand c / 32 at row r; there are ceil(cols / 32) operands. Axis 0 is the transpose of that.
  UnpackBits,
  // (int32 indices, tiles...) -> tile; see ir/shuffles.h. With attributes.axis 1, the tiles stand side by side, and
  // element (r, c) is the one of theirs at row r and column indices(r, c), or zero if there is none. Either the indices
  // or the tiles may have one row, which serves for all. Axis 0 is the transpose of that.
  Shuffle,
  // (tile) -> the running sums along attributes.axis, each with its own element. int32, int64 or float. Expanded
  Scan,
  // (tile) -> the same with attributes.axis cut to size 1, by attributes.reduction. int32, int64 or float.
  Reduce,
  // (a, b) or (a, b, float32 accumulator of the result's shape) -> float32 tile. a and b are each float32, bfloat16 or
  // float16 and are transposed first if their attributes say so. Products and sums are at least float32.
  Dot,

  // Tile accesses; see TileAccess. Element (r, c) is the array's at `origin`, plus r along attributes.row_axis and c
  // along attributes.col_axis. A tile side of 1 may have kNoAxis. It is live if r < valid_rows, c < valid_cols and it
  // is inside the array. Other elements load as zero and are not stored.
  Load,       // (array, origin indices..., valid_rows, valid_cols) -> tile
  Store,      // (array, origin indices..., valid_rows, valid_cols, tile)
  AtomicAdd,  // as Store, but adds, atomically for each element; float32 or int32
  // (array, indices..., valid_rows, valid_cols, table, table indices...) -> tile; see PagedAccess. A Load of which one
  // side runs through pages. attributes.axis numbers the pages and takes no index. The next axis, of pinned size S,
  // holds a page's slots and is row_axis or col_axis; its index is the first position. Position p is slot p % S of the
  // page that a Gather finds in the table (int32 or int64) at its attributes.span indices and p / S. It is live only if
  // p / S is inside the table's last axis. No back end sees one whose grid writes its array or its table.
  LoadPages,

  // Element accesses; see ElementAccess. The operands after the array broadcast as those of an elementwise op do, so
  // with scalars these are the scalar load and store. Elements outside the array load as zero and are not stored.
  Gather,   // (array, indices...) -> scalar or tile
  Scatter,  // (array, indices..., value, bool predicate); of several writes to one element, any one lands
  // As Scatter, but combines atomically, by attributes.reduction: Sum, Min or Max; float32, int32 or int64. Of scalars
  // it may have a result: the element as it was, or zero if it is not live. A block's scratch takes only a plain Sum.
  ScatterAdd,

  // (begin, end, initial values...) -> final values. Its block takes (counter, carried values...) and yields the next
  // ones. The step is 1; begin, end and the counter share one integer dtype.
  For,
  If,  // (bool scalar) -> what the chosen one of its two blocks yields

  // (scalar or tile, valid_rows, valid_cols) shows a value to whoever runs the interpreter, under attributes.text.
  // Expanded, into nothing.
  Observe,
  // (bool, integers...) refuses the call, before any grid runs, unless the bool holds. The message is attributes.text,
  // with the integers in place of each {}. Top level only.
  Require,

  // Views: (array, ...) -> an array whose elements are some of its source's. An element is inside only if it is inside
  // the view, and its source's element is too. Of the axes that a view makes, each that its type does not pin takes its
  // size from one more operand, clamped to [0, INT32_MAX]. Positions are int64 and wrap. passes/views.h removes views.
  ViewSlice,    // (array, start, size): position i along attributes.axis is the source's start + i * attributes.step
  ViewPick,     // (array, position) drops attributes.axis
  ViewPermute,  // (array): axis i is the source's attributes.order[i]
  // (array, sizes...) puts new axes in place of attributes.span axes from attributes.axis on, in row-major order.
  ViewReshape,
  // (array) counts the lines along the last axis, in row-major order from attributes.axis on, as if each had
  // attributes.span bytes (32, 64 or 128). Byte o of them all is then the source's o ^ ((o >> 7) % (span / 16) << 4).
  ViewSwizzle,

  // () -> dense, uninitialised, writable array with every size pinned. It belongs to one index of a grid, and lasts
  // until the end of the block that defines it.
  Scratch,
  Alloc,  // (sizes...) -> dense, uninitialised, writable array that lasts for the call. Top level only
  // (count) runs its block, which takes the int32 index, once for each index in [0, count), in parallel. Within one
  // index, reads and writes happen in program order. Top level only. The runtime refuses a count above INT32_MAX.
  Grid,

  // (array of integers, indices..., position, size, length) -> bool, on int64 scalars. The indices choose a list along
  // the array's last axis, and the result says whether it holds position // size. An entry below -1, or whose block of
  // `size` starts at or past `length`, counts as -2. A list outside the array is empty. Only in a scalar function.
  Listed,

  // No program holds these. The CPU back end makes them, and checks them itself (backend/cpu/orient.h).
  Copy,  // (tile) -> the same tile, which may lie in another buffer
  Pack,  // (tile) -> the same laid out for a dot, or its transpose if attributes.transpose_a
};

enum class Reduction : uint8_t {
  Sum,
  Min,
  Max,
  NanMax,  // float: skips NaN, and gives -inf if nothing else is there. On x86 it is cheaper than Max
};

// Hints, which never change a result.
struct GridSchedule {
  bool dynamic = false;  // indices differ in cost: hand them out in order, as workers come free
  int warpgroups = 0;    // GPU: how many warpgroups share a block's tiles; 0 lets the back end choose
  int stages = 0;        // GPU: the depth of the rings of loads inside loops; 0 lets the back end choose
  bool brief = false;    // CPU: the program runs too little to repay optimising, so compile it quickly
  // CPU: the program does nothing while its first argument is all zeros, so it need not be compiled until then
  bool rare = false;
  bool skips_ones = false;  // GPU: a column that multiplies a tile in a loop is mostly ones, so a warp looks first
  int blocks_at_once = 0;   // GPU: how many should share a multiprocessor; 0 lets the back end choose
  bool operator==(const GridSchedule&) const = default;
};

// Each op uses only the attributes that its comment names; the others keep their defaults.
struct Attributes {
  Scalar value;
  int axis = 0;
  int row_axis = kNoAxis;
  int col_axis = kNoAxis;
  bool transpose_a = false;
  bool transpose_b = false;
  Reduction reduction = Reduction::Sum;
  GridSchedule schedule;
  int step = 0;
  int span = 0;
  std::vector<int> order;
  std::string text;  // any bytes; it reaches no generated code
  bool operator==(const Attributes&) const = default;
};

struct Op;

struct Block {
  std::vector<Value> arguments;
  std::vector<Op> ops;
  std::vector<Value> yields;
};

struct Op {
  OpKind kind = OpKind::Constant;
  std::vector<Value> operands;
  std::vector<Value> results;
  Attributes attributes;
  std::vector<Block> blocks;
  int line = 0;  // of the kernel's source, if known. It is for messages, and no part of the text form

  Value result() const { return results.front(); }
};

// What the language knows of a parameter beyond its type.
struct Parameter {
  std::string name;
  bool is_result = false;    // a call allocates it, and the kernel must write all of it
  std::vector<Value> shape;  // of a result whose sizes the kernel states
};

// A kernel, or a scalar function (a mask, a score change). A function's body yields its results, holds only scalar
// elementwise ops, `size`, `gather` and `listed`, and is inlined by the language: no back end sees one.
struct Program {
  std::string name;  // letters, digits and underscores only, so that it is safe in generated code and file names
  std::vector<Type> types;
  Block body;  // its arguments are the parameters: arrays, and scalars of an arithmetic dtype
  // One for each parameter of a kernel that the language traced. It is no part of the text form, and passes drop it.
  std::vector<Parameter> signature;

  // The reference lasts until the next new_value.
  const Type& type(Value value) const { return types[value.id]; }
  Value new_value(Type type);
};

// The operands of Load, Store and AtomicAdd by name.
struct TileAccess {
  explicit TileAccess(const Op& op);
  Value array;
  std::span<const Value> origin;
  Value valid_rows, valid_cols;
  Value tile;  // what is loaded or stored
};

// The operands of LoadPages by name.
struct PagedAccess {
  explicit PagedAccess(const Op& op);
  Value array;
  int page_axis, slot_axis;
  int side;                   // of the tile, that runs through pages: 0 for its rows
  std::vector<Value> origin;  // for each axis of the array: none for the pages, and the first position for the slots
  Value valid_rows, valid_cols;
  Value table;
  std::span<const Value> table_indices;  // for all its axes but the last
  Value tile;
};

// The operands of Gather, Scatter and ScatterAdd by name.
struct ElementAccess {
  explicit ElementAccess(const Op& op);
  Value array;
  std::span<const Value> indices;
  Value value;      // what is loaded or stored
  Value predicate;  // none for Gather
};

std::string_view name_of(OpKind kind);
std::string_view name_of(Reduction reduction);

constexpr bool is_elementwise(OpKind kind) { return kind >= OpKind::Cast && kind <= OpKind::Select; }
constexpr bool is_comparison(OpKind kind) { return kind >= OpKind::Eq && kind <= OpKind::Le; }
constexpr bool is_view(OpKind kind) { return kind >= OpKind::ViewSlice && kind <= OpKind::ViewSwizzle; }
constexpr bool loads_tile(OpKind kind) { return kind == OpKind::Load || kind == OpKind::LoadPages; }
constexpr bool reads_memory(OpKind kind) { return loads_tile(kind) || kind == OpKind::Gather; }
constexpr bool writes_memory(OpKind kind) {
  using enum OpKind;
  return kind == Store || kind == AtomicAdd || kind == Scatter || kind == ScatterAdd;
}
// Whether the op matters even if nothing uses a result of it.
constexpr bool has_effect(OpKind kind) {
  return writes_memory(kind) || kind == OpKind::Observe || kind == OpKind::Require;
}

// Visits every op in program order, each before those nested in it.
void walk(const Block& block, const std::function<void(const Op&)>& visit);
void walk_mutable(Block& block, const std::function<void(Op&)>& visit);

// The op that defines each value, by id; null for parameters and block arguments. Lasts while the program is unchanged.
std::vector<const Op*> definitions(const Program& program);

// The values that a block uses but does not define, in the order of their first use.
std::vector<Value> free_values(const Block& block);

// The grids of a program, in order.
std::vector<const Op*> grids(const Program& program);

}  // namespace zellige::ir
