#pragma once

#include "zellige/sharding.h"

namespace zellige {

// One word of a place, in a scalar function. No part starts after `last`: that lets the compiler keep positions in 32
// bits, and prove reads of tables in range.
inline lang::Expr start_in(const Array& place, PlaceWord word, int64_t last) {
  return clamp(cast(lang::Table(place)(lang::constant(static_cast<int>(word), DType::I64)), DType::I64), 0, last);
}

}  // namespace zellige
