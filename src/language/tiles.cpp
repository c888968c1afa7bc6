// The ops on whole tiles. Reductions and products are where padding is masked.
#include <algorithm>
#include <cmath>

#include "ir/evaluate.h"
#include "language/arithmetic.h"
#include "language/extents.h"
#include "language/ranks.h"
#include "language/rearrange.h"
#include "language/tracer.h"
#include "support/check.h"

namespace zellige::lang {
namespace {

using ir::OpKind;
using ir::Reduction;
using ir::Type;

Expr indices(int size, int axis) {
  Tracer& tracer = Tracer::current();
  const Type type = Type::tile(DType::I32, axis == 0 ? size : 1, axis == 0 ? 1 : size);
  return cast(tracer.expr_of(tracer.emit(OpKind::Iota, {}, type, {.axis = axis})), DType::I64);
}

Expr fill_padding(const Expr& tile, int axis, const Expr& filler) {
  return fill_outside(tile, axis, extent_of(tile, axis), filler);
}

Expr fill_with_zero(const Expr& tile, int axis) {
  return Tracer::is_zero_padded(tile) ? tile : fill_padding(tile, axis, 0);
}

DType widened(DType dtype) { return is_float(dtype) ? ir::computed_as(dtype) : DType::I64; }

// In the cheapest dtype that gives the sums of this one.
Expr as_terms(const Expr& tile, int axis, DType sums) {
  const DType from = tile.dtype();
  if (sums == DType::Bool) fail<CompileError>("a sum cannot be a bool");
  const bool fits_int32 = sums == DType::I64 && !is_float(from) && ir::highest(from) < INT32_MAX / tile.side(axis);
  return fits_int32 ? cast(tile, DType::I32) : cast(cast(tile, sums), ir::computed_as(sums));
}

Expr reduce_by(Reduction reduction, const Expr& tile, int axis, DType dtype) {
  Tracer& tracer = Tracer::current();
  require_tile_and_axis("a reduction", tile, axis);
  Expr source = reduction == Reduction::Sum ? as_terms(tile, axis, dtype)
                                            : cast(tile, dtype == DType::Bool ? DType::I32 : ir::computed_as(dtype));
  const Expr identity = reduction == Reduction::Sum   ? Expr(0)
                        : reduction == Reduction::Min ? (is_float(dtype) ? Expr(INFINITY) : Expr(ir::highest(dtype)))
                                                      : (is_float(dtype) ? Expr(-INFINITY) : Expr(ir::lowest(dtype)));
  source = reduction == Reduction::Sum ? fill_with_zero(source, axis) : fill_padding(source, axis, identity);
  const auto reduce_matrix = [&](const Expr& matrix, int along) {
    const Type type = Type::tile(matrix.dtype(), along == 0 ? 1 : matrix.rows(), along == 0 ? matrix.cols() : 1);
    return tracer.expr_of(
        tracer.emit(OpKind::Reduce, {tracer.value_of(matrix)}, type, {.axis = along, .reduction = reduction}));
  };
  const TileShape shape = TileShape::of(tile);
  if (tile.rank() > 2)
    return cast(reduce_planes(shape.given_to(source), axis, reduction, identity, reduce_matrix), dtype);
  return cast(shape.without(axis).given_to(reduce_matrix(source, axis)), dtype);
}

Expr place_of_extreme(Reduction reduction, const Expr& tile, int axis) {
  const Expr is_extreme = (tile == reduce_by(reduction, tile, axis, tile.dtype())) | isnan(tile);
  const int size = tile.side(axis);
  const Expr place = min(where(is_extreme, cast(positions_in(tile, axis), DType::I32), size), axis);
  const std::optional<Expr> origin = origin_of(tile, axis);
  return origin ? place - *origin : place;
}

// Bytes are exact in bfloat16, and their sums of products in float32 while those stay within 2^24.
bool is_exact_in_floats(const Expr& a, const Expr& b) {
  const auto size = [](const Expr& x) { return std::max(-ir::lowest(x.dtype()), ir::highest(x.dtype())); };
  return bytes_of(a.dtype()) == 1 && bytes_of(b.dtype()) == 1 && size(a) * size(b) * a.cols() <= 1 << 24;
}

// For the dtypes that no instruction multiplies.
Expr product_by_steps(const Expr& a, const Expr& b, DType dtype) {
  const Spilled left(cast(a, dtype)), right(cast(b, dtype));
  Var total(full(a.rows(), b.cols(), constant(0, dtype)));
  loop(0, a.cols(), [&](const Expr& k) { total += left.run(1, k, 1) * right.run(0, k, 1); });
  return total;
}

Expr product(const Expr& a, const Expr& b, const Expr* accumulator) {
  Tracer& tracer = Tracer::current();
  if (a.is_scalar() || b.is_scalar()) fail<CompileError>("dot needs tiles; to scale one, use `*`");
  if (a.cols() != b.rows())
    fail<CompileError>("dot of ", a.rows(), " x ", a.cols(), " and ", b.rows(), " x ", b.cols(),
                       " contracts axes of different sizes");
  if (a.rank() > 2 || b.rank() > 2 || (accumulator != nullptr && accumulator->rank() > 2))
    return multiply_planes(accumulator != nullptr ? std::vector{a, b, *accumulator} : std::vector{a, b});
  common_axis(extent_of(a, 1).axis, extent_of(b, 0).axis, a.cols());
  const auto with_sides = [&](const Expr& tile) { return with_extents(tile, 0, extent_of(a, 0), extent_of(b, 1)); };
  const bool are_integers = is_integer(a.dtype()) && is_integer(b.dtype());
  if (are_integers && is_exact_in_floats(a, b)) {
    const Expr exact = cast(product(cast(a, DType::BF16), cast(b, DType::BF16), nullptr), DType::I32);
    return accumulator != nullptr ? *accumulator + exact : exact;
  }
  std::vector<Expr> operands{fill_with_zero(a, 1), fill_with_zero(b, 0)};
  if (const DType common = common_dtype({a, b}); are_integers || common == DType::F64) {
    const DType dtype = bytes_of(common) < 4 ? DType::I32 : ir::computed_as(common);
    const Expr plain = with_sides(product_by_steps(operands[0], operands[1], dtype));
    return accumulator != nullptr ? *accumulator + plain : plain;
  }
  if (accumulator != nullptr) operands.push_back(full(a.rows(), b.cols(), cast(*accumulator, DType::F32)));
  const ir::Value value =
      tracer.emit(OpKind::Dot, tracer.values_of(operands), Type::tile(DType::F32, a.rows(), b.cols()));
  const Expr result = with_sides(tracer.expr_of(value));
  return accumulator != nullptr ? inherit_extents(result, {*accumulator}) : result;
}

}  // namespace

Expr full(int rows, int cols, const Expr& value) {
  if (value.rank() == 2 && value.rows() == rows && value.cols() == cols) return value;
  Tracer& tracer = Tracer::current();
  const ir::Value tile =
      tracer.emit(OpKind::Broadcast, {tracer.value_of(value)}, Type::tile(value.dtype(), rows, cols));
  return inherit_extents(tracer.expr_of(tile), {value});
}

Expr row_indices(int rows) { return indices(rows, 0); }
Expr col_indices(int cols) { return indices(cols, 1); }

Expr transpose(const Expr& tile) {
  if (tile.is_scalar()) return tile;
  if (tile.rank() > 2) return permute(tile, tile.rank() == 3 ? std::vector{0, 2, 1} : std::vector{0, 1, 3, 2});
  Tracer& tracer = Tracer::current();
  const Type type = Type::tile(tile.dtype(), tile.cols(), tile.rows());
  Expr result = tracer.expr_of(tracer.emit(OpKind::Transpose, {tracer.value_of(tile)}, type));
  for (const int axis : {0, 1}) result = with_extent(result, axis, extent_of(tile, 1 - axis));
  return Tracer::with_zero_padding(result, Tracer::is_zero_padded(tile));
}

Expr to_scalar(const Expr& tile) {
  if (tile.is_scalar()) return tile;
  if (tile.rank() > 2) return to_scalar(reshape(tile, 1, 1));
  Tracer& tracer = Tracer::current();
  return tracer.expr_of(tracer.emit(OpKind::Extract, {tracer.value_of(tile)}, Type::scalar(tile.dtype())));
}

Expr dot(const Expr& a, const Expr& b) { return product(a, b, nullptr); }
Expr dot(const Expr& a, const Expr& b, const Expr& accumulator) { return product(a, b, &accumulator); }

Expr sum(const Expr& tile, int axis, std::optional<DType> dtype) {
  return reduce_by(Reduction::Sum, tile, axis, dtype.value_or(widened(tile.dtype())));
}

Expr min(const Expr& tile, int axis) { return reduce_by(Reduction::Min, tile, axis, tile.dtype()); }
Expr max(const Expr& tile, int axis) { return reduce_by(Reduction::Max, tile, axis, tile.dtype()); }
Expr nan_max(const Expr& tile, int axis) { return reduce_by(Reduction::NanMax, tile, axis, tile.dtype()); }
Expr argmin(const Expr& tile, int axis) { return place_of_extreme(Reduction::Min, tile, axis); }
Expr argmax(const Expr& tile, int axis) { return place_of_extreme(Reduction::Max, tile, axis); }

Expr mean(const Expr& tile, int axis) {
  const Expr total = sum(is_float(tile.dtype()) ? tile : cast(tile, DType::F32), axis);
  return total / valid_count(tile, axis);
}

Expr cumsum(const Expr& tile, int axis, std::optional<DType> dtype) {
  Tracer& tracer = Tracer::current();
  require_tile_and_axis("cumsum", tile, axis);
  if (tile.rank() > 2)
    return along_lines(tile, axis, [&](const Expr& x, int along) { return cumsum(x, along, dtype); });
  const DType wanted = dtype.value_or(widened(tile.dtype()));
  // Padding at the end reaches no valid sum.
  const Expr terms = fill_outside(as_terms(tile, axis, wanted), axis, {extent_of(tile, axis).first}, 0);
  const Type type = Type::tile(terms.dtype(), terms.rows(), terms.cols());
  const ir::Value sums = tracer.emit(OpKind::Scan, {tracer.value_of(terms)}, type, {.axis = axis});
  return cast(inherit_extents(tracer.expr_of(sums), {tile}), wanted);
}

Expr unpack_bits(const std::vector<Expr>& words, int cols) {
  if (words.empty()) fail<CompileError>("unpack_bits needs at least one word");
  Tracer& tracer = Tracer::current();
  const Type type = Type::tile(DType::Bool, words[0].rows(), cols);
  const Expr bits = tracer.expr_of(tracer.emit(OpKind::UnpackBits, tracer.values_of(words), type, {.axis = 1}));
  return inherit_extents(bits, words);
}

Expr pack_bits(const Expr& tile) {
  if (tile.dtype() != DType::Bool || tile.rank() != 2 || tile.cols() > 32)
    fail<CompileError>("pack_bits needs a bool tile of at most 32 columns");
  return sum(where(tile, 1 << cast(col_indices(tile.cols()), DType::I32), 0), 1, DType::I32);
}

Expr whole(const Expr& tile) { return Tracer::without_extents(tile); }

Expr limit(const Expr& tile, int axis, const Expr& count) {
  require_tile_and_axis("limit", tile, axis);
  if (!count.is_scalar() || !is_integer(count.dtype()))
    fail<CompileError>("limit needs an integer scalar as its count");
  const Expr most = minimum(count, tile.side(axis));
  return inherit_extents(with_extent(whole(tile), axis, Extent::of_length(most)), {tile});
}

Expr valid_count(const Expr& tile, int axis) {
  require_tile_and_axis("valid_count", tile, axis);
  return extent_of(tile, axis).count(tile.side(axis));
}

}  // namespace zellige::lang
