// The small kernels that follow a recurrent layer's own. Their arrays have up to four axes.
#pragma once

#include "linear/site.h"

namespace zellige::recurrent {

// Sums the float32 `parts` along their first axis.
void add_up(const linear::Site& site, ArrayView total, ArrayView parts);

// Writes what the sequences of a `cu_seqlens` leave: zeros for the tokens of none, and NaN for all if it is faulty.
class Strays {
 public:
  Strays(const linear::Site& site, const ArrayView& cu_seqlens, int64_t length);
  void fill(ArrayView array, bool has_tokens) const;

 private:
  const linear::Site& site_;
  Array owned_;  // where the first sequence begins and the last ends, or -1 twice
};

}  // namespace zellige::recurrent
