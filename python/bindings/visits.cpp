#include "zellige/visits.h"

#include <map>

#include "bindings.h"
#include "zellige/attention.h"

namespace zellige::python {
namespace {

using lang::Visits;
using Held = std::variant<Array, int64_t>;

// The tables stay readable for as long as any of the arrays lasts.
std::vector<Held> plan_arguments(const Plan& plan, int queries, int keys, const Array& like, const Stream& stream) {
  const auto owner = std::make_shared<PlanArguments>(plan, queries, keys, like.device, stream);
  std::vector<Argument> arguments;
  owner->append_to(arguments);
  std::vector<Held> held;
  for (const Argument& argument : arguments) {
    const auto* table = std::get_if<ArrayView>(&argument);
    held.push_back(table != nullptr ? Held(Array(*table, owner)) : Held(std::get<int64_t>(argument)));
  }
  return held;
}

// Each name once, with its pass and the common head sizes that it applies to.
std::vector<nb::tuple> choices_by_name() {
  std::map<std::pair<std::string, std::string>, std::vector<int>> sizes;
  for (const GpuScheduleChoice& choice : gpu_schedule_choices()) {
    auto& list = sizes[{choice.name, choice.is_backward ? "backward" : "forward"}];
    for (const int size : {64, 96, 128, 256})
      if (size >= choice.narrowest && size <= choice.widest) list.push_back(size);
  }
  std::vector<nb::tuple> all;
  all.reserve(sizes.size());
  for (const auto& [key, list] : sizes) all.push_back(nb::make_tuple(key.first, key.second, list));
  return all;
}

}  // namespace

void bind_visits(nb::module_& module) {
  nb::class_<Visits::Row>(module, "VisitRow").def_ro("count", &Visits::Row::count);
  nb::class_<Visits::Visit>(module, "Visit").def_ro("first_key", &Visits::Visit::first_key);
  nb::class_<Visits>(module, "Visits")
      .def(nb::init<int, int>())
      .def("kv_len", &Visits::kv_len)
      .def("row", &Visits::row)
      .def("visit", &Visits::visit)
      .def("hide", &Visits::hide);
  module.def("gpu_schedule_choices", choices_by_name);
  module.def("plan_arguments", plan_arguments, WithoutGil());
}

}  // namespace zellige::python
