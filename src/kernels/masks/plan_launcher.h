// Launches of the planner's kernel for one mask and request, and the memory that they fill.
#pragma once

#include <optional>
#include <vector>

#include "masks/planner.h"
#include "masks/planner_kernel.h"
#include "zellige/named_arguments.h"

namespace zellige::masking {

// See planner_kernel.h.
struct PlanLaunch {
  int64_t first_row = 0, rows = 0, span = rows;
  std::optional<ArrayView> places;  // of counted rows
  Job job = Job::List;
  int64_t every_block = 0;
};

class PlanLauncher {
 public:
  // For a launch, the mask's tables must be on the device that it fills.
  PlanLauncher(const lang::Function& mask, const Request& request, const Stream& stream);

  int64_t row_count() const { return planes.batch * planes.heads * outer_blocks; }
  std::vector<int64_t> rows_shape() const { return {planes.batch, planes.heads, outer_blocks, kRowFields}; }
  int64_t tile_size() const { return request.shape.words() * request.shape.outer(); }

  // The four tables in one block of memory.
  Visits allocate(int64_t rows, int64_t visits, int64_t tiles, Device device, bool outlasts_call) const;
  Array allocate_places(int64_t rows, Device device) const;
  // For tables of all the rows, once the work that fills them has been enqueued.
  Visits finish(Visits visits) const;

  // Before any launch. It summarises the mask's tables, once for all launches, if the rows are long or to be counted.
  void prepare(Device device, bool counts_rows);
  void launch(const Visits& into, const PlanLaunch& what) const;

  const lang::Function mask;
  const Request& request;
  const Stream& stream;
  const Planes planes;
  const int64_t outer_len, inner_len, outer_blocks, inner_blocks;

 private:
  // What the kernel for long rows takes.
  struct LongArguments {
    std::vector<Array> arrays;
    Array no_places;
  };
  using Summaries = std::optional<LongArguments>;

  Summaries summarise(Device device) const;
  NamedArguments arguments_for(const Visits& into, const PlanLaunch& what, const Summaries& summaries) const;

  Summaries summaries_;
};

Visits plan_on_host(PlanLauncher planner);
Visits plan_on_device(PlanLauncher planner, bool outlasts_call);

}  // namespace zellige::masking
