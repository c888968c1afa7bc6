#include "ir/evaluate.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/check.h"

namespace zellige::ir {
namespace {

using enum OpKind;

uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_small_float(DType dtype, float value) {
  const SmallFloat format = small_float(dtype);
  const int sign = std::signbit(value) << format.sign_bit, lowest = 1 - format.bias;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? format.nan : format.overflow);
  // The significand's leading 1, or its carry from rounding, adds itself to the exponent field.
  const int exponent = value == 0 ? lowest : std::max(std::ilogb(value), lowest);
  const auto significand =
      static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent)));
  return sign | std::min(((exponent - lowest) << format.fraction_bits) + significand, format.overflow);
}

float from_small_float(DType dtype, uint16_t bits) {
  const SmallFloat format = small_float(dtype);
  const int magnitude = bits & ((1 << format.sign_bit) - 1), one = 1 << format.fraction_bits;
  const int exponent = magnitude / one, fraction = magnitude % one;
  float size = std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : fraction + one),
                          exponent - format.bias - format.fraction_bits);
  if (magnitude >= format.overflow) size = fraction == 0 ? INFINITY : NAN;
  return bits == magnitude ? size : -size;
}

double round_to(DType dtype, double value) {
  if (dtype == DType::F64) return value;
  const auto single = static_cast<float>(value);
  if (dtype == DType::F16 || is_float8(dtype)) return from_small_float(dtype, to_small_float(dtype, single));
  return dtype == DType::BF16 ? from_bfloat16(to_bfloat16(single)) : single;
}

int64_t wrap_to(DType dtype, uint64_t value) {
  const int spare = 64 - 8 * bytes_of(dtype);
  if (dtype == DType::Bool) return static_cast<int64_t>(value & 1);
  return lowest(dtype) < 0 ? static_cast<int64_t>(value << spare) >> spare
                           : static_cast<int64_t>(value << spare >> spare);
}

uint64_t divide(OpKind kind, int64_t a, int64_t b) {
  const bool wants_quotient = kind == FloorDiv || kind == TruncDiv;
  if (b == 0) return 0;
  if (b == -1) return wants_quotient ? -static_cast<uint64_t>(a) : 0;
  const bool adjust = (kind == FloorDiv || kind == Mod) && a % b != 0 && (a < 0) != (b < 0);
  return wants_quotient ? a / b - adjust : a % b + (adjust ? b : 0);
}

uint64_t integer_op(OpKind kind, int width, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  switch (kind) {
    case Neg:
      return -x;
    case Abs:
      return a < 0 ? -x : x;
    case Not:
      return ~x;
    case Add:
      return x + y;
    case Sub:
      return x - y;
    case Mul:
      return x * y;
    case FloorDiv:
    case Mod:
    case TruncDiv:
    case Rem:
      return divide(kind, a, b);
    case Min:
      return std::min(a, b);
    case Max:
      return std::max(a, b);
    case And:
      return x & y;
    case Or:
      return x | y;
    case Xor:
      return x ^ y;
    case Shl:
      return y < width ? x << y : 0;
    case Shr:
      return a >> (y < width ? y : 63);
    default:
      ZL_UNREACHABLE(name_of(kind), " on integers");
  }
}

// A double has enough bits that rounding its result again gives float32's own result; only Fma needs more.
double float_op(OpKind kind, double a, double b) {
  switch (kind) {
    case Neg:
      return -a;
    case Abs:
      return std::abs(a);
    case Floor:
      return std::floor(a);
    case Sqrt:
      return std::sqrt(a);
    case Exp2:
      return std::exp2(a);
    case Log2:
      return std::log2(a);
    case Tanh:
      return std::tanh(a);
    case Erf:
      return std::erf(a);
    case Add:
      return a + b;
    case Sub:
      return a - b;
    case Mul:
      return a * b;
    case Div:
      return a / b;
    case Min:
      return std::isnan(b) ? b : std::min(a, b);
    case Max:
      return std::isnan(b) ? b : std::max(a, b);
    default:
      ZL_UNREACHABLE(name_of(kind), " on floats");
  }
}

template <class T>
bool compare(OpKind kind, T a, T b) {
  if (kind == Eq) return a == b;
  if (kind == Ne) return a != b;
  return kind == Lt ? a < b : a <= b;
}

template <class T>
T read_as(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write_as(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace

int64_t lowest(DType dtype) {
  using enum DType;
  return dtype == Bool || dtype == U8 || dtype == U16 || dtype == U32 ? 0 : INT64_MIN >> (64 - 8 * bytes_of(dtype));
}

int64_t highest(DType dtype) {
  if (dtype == DType::Bool) return 1;
  return lowest(dtype) < 0 ? ~lowest(dtype) : (int64_t{1} << 8 * bytes_of(dtype)) - 1;
}

Scalar convert(Scalar value, DType from, DType to) {
  if (!is_float(from)) {
    const int64_t x = value.as_int();
    if (to == DType::Bool) return Scalar::from_int(x != 0);
    if (!is_float(to)) return Scalar::from_int(wrap_to(to, x));
    return Scalar::from_float(to == DType::F64 ? static_cast<double>(x) : round_to(to, static_cast<float>(x)));
  }
  const double x = value.as_float();
  if (is_float(to)) return Scalar::from_float(round_to(to, x));
  if (to == DType::Bool) return Scalar::from_int(x != 0);
  if (std::isnan(x)) return {};
  if (x >= static_cast<double>(highest(to))) return Scalar::from_int(highest(to));
  return Scalar::from_int(x <= static_cast<double>(lowest(to)) ? lowest(to) : static_cast<int64_t>(x));
}

Scalar evaluate(OpKind kind, DType from, DType to, std::span<const Scalar> operands) {
  const Scalar a = operands[0];
  const Scalar b = operands.size() > 1 ? operands[1] : Scalar{};
  if (kind == Cast) return convert(a, from, to);
  if (kind == Bitcast) {
    int64_t bits = 0;
    write_element(&bits, from, a);
    return read_element(&bits, to);
  }
  if (kind == Select) return a.as_int() != 0 ? b : operands[2];
  if (is_comparison(kind)) {
    return Scalar::from_int(is_float(from) ? compare(kind, a.as_float(), b.as_float())
                                           : compare(kind, a.as_int(), b.as_int()));
  }
  if (!is_float(to)) return Scalar::from_int(wrap_to(to, integer_op(kind, 8 * bytes_of(to), a.as_int(), b.as_int())));
  if (kind != Fma) return Scalar::from_float(round_to(to, float_op(kind, a.as_float(), b.as_float())));
  const double x = a.as_float(), y = b.as_float(), z = operands[2].as_float();
  return Scalar::from_float(to == DType::F64
                                ? std::fma(x, y, z)
                                : std::fma(static_cast<float>(x), static_cast<float>(y), static_cast<float>(z)));
}

Scalar read_element(const void* address, DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return Scalar::from_int(read_as<uint8_t>(address) != 0);
    case DType::I8:
      return Scalar::from_int(read_as<int8_t>(address));
    case DType::U8:
      return Scalar::from_int(read_as<uint8_t>(address));
    case DType::I16:
      return Scalar::from_int(read_as<int16_t>(address));
    case DType::U16:
      return Scalar::from_int(read_as<uint16_t>(address));
    case DType::I32:
      return Scalar::from_int(read_as<int32_t>(address));
    case DType::U32:
      return Scalar::from_int(read_as<uint32_t>(address));
    case DType::I64:
      return Scalar::from_int(read_as<int64_t>(address));
    case DType::F8E4M3:
    case DType::F8E5M2:
      return Scalar::from_float(from_small_float(dtype, read_as<uint8_t>(address)));
    case DType::F16:
      return Scalar::from_float(from_small_float(dtype, read_as<uint16_t>(address)));
    case DType::BF16:
      return Scalar::from_float(from_bfloat16(read_as<uint16_t>(address)));
    case DType::F32:
      return Scalar::from_float(read_as<float>(address));
    case DType::F64:
      return Scalar::from_float(read_as<double>(address));
  }
  ZL_UNREACHABLE("unknown dtype");
}

void write_element(void* address, DType dtype, Scalar value) {
  if (dtype == DType::F16 || is_float8(dtype))
    value = Scalar::from_int(to_small_float(dtype, static_cast<float>(value.as_float())));
  if (dtype == DType::BF16) return write_as(address, to_bfloat16(static_cast<float>(value.as_float())));
  if (dtype == DType::F32) return write_as(address, static_cast<float>(value.as_float()));
  switch (bytes_of(dtype)) {
    case 1:
      return write_as(address, static_cast<uint8_t>(value.bits));
    case 2:
      return write_as(address, static_cast<uint16_t>(value.bits));
    case 4:
      return write_as(address, static_cast<uint32_t>(value.bits));
    default:
      return write_as(address, value.bits);
  }
}

}  // namespace zellige::ir
