#pragma once

#include <optional>

#include "linear/site.h"
#include "paged/schedule.h"
#include "zellige/paged.h"

namespace zellige::paged {

// Checked arguments.
struct Problem {
  Problem(const ArrayView& q, const PagedCache& cache, const PagedBatch& batch, const PagedOptions& options);

  ArrayView q;
  PagedCache cache;
  PagedBatch batch;
  const PagedOptions& options;
  double scale;  // with that of the keys

  Model model() const;
};

Schedule schedule_for(const linear::Site& site, const Model& model);

void run(const linear::Site& site, const Problem& problem, const Schedule& schedule, const ArrayView& out,
         const std::optional<ArrayView>& lse);

// The arguments of append_kv, checked.
void run_append(const linear::Site& site, const ArrayView& k, const ArrayView& v, const PagedCache& cache,
                const PagedBatch& batch, const CacheScales& scales);

}  // namespace zellige::paged
