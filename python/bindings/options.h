#pragma once

#include <vector>

#include "zellige/varlen.h"

namespace zellige::python {

// The arrays are kept here because AttentionOptions holds mere views.
struct Options : AttentionOptions {
  std::vector<Array> kept;
  std::optional<PackedSequences> sequences;  // which make the call varlen_attention's

  ArrayView keep(const Array& array) { return kept.emplace_back(array); }
};

}  // namespace zellige::python
