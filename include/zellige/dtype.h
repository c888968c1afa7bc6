#pragma once

#include <cstdint>
#include <string_view>

namespace zellige {

// A Bool takes one byte in memory, and any nonzero byte reads as true. F8E4M3 is float8_e4m3fn, which has no infinity:
// what is too large for it becomes NaN.
enum class DType : uint8_t { Bool, I8, U8, I16, U16, I32, U32, I64, F8E4M3, F8E5M2, F16, BF16, F32, F64 };

// NumPy's name, such as "bfloat16".
std::string_view name_of(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::F8E4M3; }
constexpr bool is_float8(DType dtype) { return dtype == DType::F8E4M3 || dtype == DType::F8E5M2; }
constexpr bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }

constexpr int bytes_of(DType dtype) {
  using enum DType;
  if (dtype == Bool || dtype == I8 || dtype == U8 || is_float8(dtype)) return 1;
  if (dtype == I16 || dtype == U16 || dtype == F16 || dtype == BF16) return 2;
  return dtype == I64 || dtype == F64 ? 8 : 4;
}

}  // namespace zellige
