#pragma once

#include <vector>

#include "zellige/attention.h"

namespace zellige::python {

// Python writes to an Options one field at a time, so a call pays only for the options that it uses. The arrays are
// kept here because AttentionOptions holds mere views.
struct Options : AttentionOptions {
  std::vector<Array> kept;

  ArrayView keep(const Array& array) { return kept.emplace_back(array); }
};

}  // namespace zellige::python
