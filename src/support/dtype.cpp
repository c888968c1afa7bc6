#include "zellige/dtype.h"

namespace zellige {

std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"bool",    "int8",     "uint8",   "int16",         "uint16",
                                         "int32",   "uint32",   "int64",   "float8_e4m3fn", "float8_e5m2",
                                         "float16", "bfloat16", "float32", "float64"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace zellige
