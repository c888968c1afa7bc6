#include "attention/gpu_choices.h"

#include <cstdlib>
#include <set>
#include <sstream>

#include "zellige/support.h"

namespace zellige::attend {
namespace {

constexpr GpuChoice kGpuChoices[] = {
    {"rows_192", Pass::Forward, 1, 64,
     [](Schedule& schedule) {
       schedule.blocks.queries = 192;
       schedule.grid = {.dynamic = true, .warpgroups = 3, .stages = 2};
       schedule.overlaps_steps = true;
     }},
    {"long_steps", Pass::Forward, 65, 128, [](Schedule& schedule) { schedule.blocks.keys = 176; }},
    {"exact_peak", Pass::Forward, 65, 256, [](Schedule& schedule) { schedule.grid.skips_ones = false; }},
    {"one_pass", Pass::Backward, 1, 256, [](Schedule& schedule) { schedule.has_two_passes = false; }},
    {"two_passes", Pass::Backward, 1, 256, [](Schedule& schedule) { schedule.has_two_passes = true; }},
};

[[noreturn]] void refuse_choice(const std::string& name) {
  std::set<std::string_view> names;
  for (const GpuChoice& choice : kGpuChoices) names.insert(choice.name);
  std::string list;
  for (const std::string_view known : names) list += concat(list.empty() ? "" : ", ", known);
  fail("[attention] ZELLIGE_GPU_SCHEDULE has '", name, "', which is none of ", list);
}

}  // namespace

std::span<const GpuChoice> gpu_choices() { return kGpuChoices; }

void apply_gpu_choices(Pass pass, int64_t head_size, Schedule& schedule) {
  const char* chosen = std::getenv("ZELLIGE_GPU_SCHEDULE");
  if (chosen == nullptr) return;
  std::istringstream names(chosen);
  for (std::string name; std::getline(names >> std::ws, name, ',');) {
    if (std::ranges::count(kGpuChoices, name, &GpuChoice::name) == 0) refuse_choice(name);
    for (const GpuChoice& choice : kGpuChoices) {
      const bool applies = choice.pass == pass && head_size >= choice.narrowest && head_size <= choice.widest;
      if (applies && choice.name == name) choice.apply(schedule);
    }
  }
}

}  // namespace zellige::attend
