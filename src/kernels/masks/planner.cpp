// One kernel plans everywhere: on the host if all that the mask reads is there, and otherwise on the GPU that has it.
#include "masks/planner.h"

#include <algorithm>

#include "masks/plan_launcher.h"
#include "zellige/memory.h"
#include "zellige/stats.h"

namespace zellige::masking {
namespace {

bool any_table(const lang::Function& function, const std::function<bool(const ArrayView&)>& test) {
  return std::ranges::any_of(function.captures(), [&](const Argument& capture) {
    return std::holds_alternative<ArrayView>(capture) && test(std::get<ArrayView>(capture));
  });
}

Visits upload(const PlanLauncher& planner, const Visits& host, bool outlasts_call) {
  const Visits visits = planner.allocate(planner.row_count(), host.starts.size(), host.bits.shape[0],
                                         planner.request.device, outlasts_call);
  for (const auto table : {&Visits::rows, &Visits::starts, &Visits::tiles, &Visits::bits})
    copy_span(host.*table, (visits.*table).data, planner.request.device, planner.stream);
  return planner.finish(visits);
}

}  // namespace

Planes planes_of(const lang::Function& function, const Extents& extents, const Offset& offset) {
  const bool reads_batch = function.reads(kBatch) || (offset.array && function.reads(kQuery));
  return {reads_batch ? extents.batch.value_or(1) : 1, function.reads(kHead) ? extents.heads.value_or(1) : 1};
}

int count_tables(const lang::Function& function) {
  const auto is_table = [](const Argument& capture) { return std::holds_alternative<ArrayView>(capture); };
  return static_cast<int>(std::ranges::count_if(function.captures(), is_table));
}

bool reads_device(const lang::Function& function, const Offset& offset) {
  const auto is_there = [](const ArrayView& array) { return !array.device.is_cpu(); };
  return any_table(function, is_there) || (offset.array && is_there(*offset.array));
}

Visits plan_visits(const lang::Function& mask, const Request& request, const Stream& stream, bool outlasts_call) {
  count_plan();
  if (!request.device.is_cpu() && (request.sequence_blocks || reads_device(mask, request.offset)))
    return plan_on_device({moved_to(request.device, mask, stream), request, stream}, outlasts_call);
  const PlanLauncher planner(moved_to(Device::cpu(), mask, stream), request, stream);
  const Visits visits = plan_on_host(planner);
  return request.device.is_cpu() ? visits : upload(planner, visits, outlasts_call);
}

Visits upload_visits(const Visits& visits, const lang::Function& mask, const Request& request, const Stream& stream) {
  return upload({mask, request, stream}, visits, false);
}

lang::Function moved_to(Device device, const lang::Function& function, const Stream& stream) {
  if (!any_table(function, [&](const ArrayView& table) { return table.device != device; })) return function;
  return function.with_tables(
      [&](const Array& table) { return table.device == device ? table : scratch_copy(table, device, stream); });
}

}  // namespace zellige::masking
