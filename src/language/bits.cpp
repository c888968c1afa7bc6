// The bits of one dtype as another.
#include "language/tracer.h"
#include "support/check.h"
#include "zellige/algorithms.h"

namespace zellige::lang {
namespace {

using enum DType;

constexpr int kHalfToSingleBias = (127 - 15) << 10;

Expr flipped(const Expr& x) { return Tracer::current().elementwise(ir::OpKind::Bitcast, {x}); }

// The 16-bit floats are not arithmetic, so they go by way of float32, which holds each exactly.
Expr bits_of(const Expr& x) {
  if (!is_float(x.dtype())) return x;
  if (x.dtype() == F32 || x.dtype() == F64) return flipped(x);
  const Expr wide = cast(x, F32), bits = flipped(wide);
  if (x.dtype() == BF16) return bits >> 16;
  const Expr top = (bits & INT32_MAX) >> 13, subnormal = cast(abs(wide) * 0x1p24, I32);
  const Expr size = where(isfinite(wide), where(abs(wide) < 0x1p-14, subnormal, top - kHalfToSingleBias), top & 0x7FFF);
  return size | (bits >> 16 & 0x8000);
}

Expr from_bits(const Expr& given, DType dtype) {
  if (!is_float(dtype)) return cast(given, dtype);
  const Expr bits = cast(given, dtype == F64 ? I64 : I32);
  if (dtype == F32 || dtype == F64) return flipped(bits);
  if (dtype == BF16) return cast(flipped(bits << 16), BF16);
  const Expr size = bits & 0x7FFF, normal = where(size < 0x7C00, size + kHalfToSingleBias, size | 0x3FC00) << 13;
  const Expr wide = where(size < 0x400, flipped(cast(size, F32) * 0x1p-24), normal);
  return cast(flipped(wide | (bits & 0x8000) << 16), F16);
}

}  // namespace

Expr bit_cast(const Expr& x, DType dtype) {
  const DType from = x.dtype();
  if (from == dtype) return x;
  const auto is_allowed = [](DType each) { return each != Bool && !is_float8(each); };
  if (bytes_of(from) != bytes_of(dtype) || !is_allowed(from) || !is_allowed(dtype)) {
    fail<CompileError>("a bit cast takes two dtypes of one size, and no bool or float8, unlike ", name_of(from),
                       " and ", name_of(dtype));
  }
  return from_bits(bits_of(cast(x, from)), dtype);
}

}  // namespace zellige::lang
