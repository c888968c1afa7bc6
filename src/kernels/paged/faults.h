// Faults in the values of a PagedBatch. Only live sequences that have new tokens count, and only the pages they need.
#pragma once

#include <optional>

#include "linear/checks.h"
#include "paged/attend.h"

namespace zellige::paged {

// Refuses the first fault, and waits for tables on a GPU. Each of the `tokens` needs the last `window` keys up to its
// own; to append, that is 1.
void refuse_faults(const linear::Checks& checks, int64_t tokens, const ArrayView& kv_pages, const PagedBatch& batch,
                   std::optional<int64_t> window, const Stream& stream);

// Refuses two tokens that go to one slot with different keys or values. All is on the host, and has no other fault.
void refuse_collisions(const linear::Checks& checks, const ArrayView& k, const ArrayView& v, const ArrayView& kv_pages,
                       const PagedBatch& batch);

// Where the host cannot look: after attention has run, fills the rows of each faulty sequence with NaN.
void mark_faults(const linear::Site& site, const Problem& problem, const ArrayView& out,
                 const std::optional<ArrayView>& lse);

}  // namespace zellige::paged
