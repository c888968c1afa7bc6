#include <exception>
#include <string>
#include <system_error>

#include "bindings.h"
#include "zellige/errors.h"
#include "zellige/machine.h"
#include "zellige/stats.h"

namespace zellige::python {
namespace {

template <class Error>
void bind_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  const nb::exception<Error> type(module, name, base);
  type.attr("__module__") = "zellige";
  type.attr("__doc__") = doc;
}

void bind_errors(nb::module_& module) {
  bind_error<CompileError>(module, "CompileError", PyExc_ValueError, "A kernel, mask or score function is faulty.");
  bind_error<DeviceError>(module, "DeviceError", PyExc_RuntimeError,
                          "A GPU, its driver or NVRTC is missing or has failed.");
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    } catch (const std::system_error& error) {
      // Given a number, OSError becomes the matching subclass, such as FileNotFoundError.
      PyErr_SetObject(PyExc_OSError,
                      nb::make_tuple(error.code().value(), nb::steal(PyUnicode_DecodeFSDefault(error.what()))).ptr());
    }
  });
}

nb::dict stats_by_name() {
  const Stats counts = stats();
  nb::dict result;
  result["compiles"] = counts.compiles;
  result["cache_hits"] = counts.cache_hits;
  result["disk_hits"] = counts.disk_hits;
  result["launches"] = counts.launches;
  result["plans"] = counts.plans;
  return result;
}

// Each as (folder, target, problem).
nb::list precompiled_entries(const nb::bytes& only_folder) {
  nb::list entries;
  for (const auto& [folder, target, problem] : survey_precompiled(only_folder.c_str()))
    entries.append(nb::make_tuple(nb::bytes(folder.c_str()), target, problem));
  return entries;
}

void bind_runtime(nb::module_& module) {
  nb::class_<CudaStatus>(module, "CudaStatus")
      .def_ro("driver", &CudaStatus::driver)
      .def_ro("devices", &CudaStatus::devices)
      .def_ro("nvrtc", &CudaStatus::nvrtc)
      .def_ro("problems", &CudaStatus::problems);
  module.def("cuda_status", cuda_status);
  module.def("add_nvrtc_folder", [](const nb::bytes& folder) { add_nvrtc_folder(folder.c_str()); });
  module.def("cpu_targets", cpu_targets);
  module.def("default_cpu_target", [] { return default_target(Device::cpu()).architecture; });
  module.def("cache_directory", [] { return nb::bytes(cache_directory().c_str()); });
  module.def("precompiled_entries", precompiled_entries);
  module.def("stats", stats_by_name);
}

}  // namespace
}  // namespace zellige::python

NB_MODULE(_core, module) {
  using namespace zellige::python;
  // A plan that a program still holds when it exits is no leak.
  nb::set_leak_warnings(false);
  module.attr("__version__") = ZELLIGE_VERSION;
  watch_interpreter();
  bind_errors(module);
  bind_arrays(module);
  bind_tracing(module);
  bind_language(module);
  bind_state(module);
  bind_attention(module);
  bind_functions(module);
  bind_direct(module);
  bind_torch_gpu(module);
  bind_sharding(module);
  bind_linear(module);
  bind_layers(module);
  bind_paged(module);
  bind_recurrent(module);
  bind_visits(module);
  bind_recording(module);
  bind_runtime(module);
}
