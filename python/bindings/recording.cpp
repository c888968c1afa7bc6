// What a framework that traces needs: abstract arrays and recordings.

#include "zellige/recording.h"

#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "zellige/machine.h"
#include "zellige/memory.h"
#include "zellige/precision.h"
#include "zellige/support.h"
#include "zellige/xla.h"

namespace zellige::python {
namespace {

// `body(stream)` makes the calls.
std::pair<Recording, std::vector<Array>> record(const std::string& target, const std::vector<Array>& inputs,
                                                const std::vector<Array>& outputs, nb::handle body) {
  Recorded recorded = zellige::record(target, {inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()},
                                      [&](const Stream& stream) { call_python(body, Stream(stream)); });
  return {std::move(recorded.recording), std::move(recorded.constants)};
}

// Stands for one index along the first axis of a dense array, or for all of it.
Array stand_in(const Array& array, bool mapped) {
  const std::vector<int64_t> shape(array.shape.begin(), array.shape.begin() + array.rank);
  const ArrayView dense(array.data, array.dtype, shape);
  for (int axis = 0; axis < array.rank && array.size() > 0; ++axis)
    if (shape[axis] > 1 && array.strides[axis] != dense.strides[axis]) fail("a mapped call needs dense arrays");
  return {abstract_array(array.dtype, {shape.begin() + mapped, shape.end()}), nullptr};
}

// Does what `body(inputs, outputs, stream)` does, for each index along the first axis of the outputs and of
// the mapped inputs, in as many launches as one index takes.
void run_mapped(const std::vector<Array>& inputs, const std::vector<bool>& mapped, const std::vector<Array>& outputs,
                nb::handle body, const Stream& stream) {
  if (outputs.empty()) return;
  const Device device = outputs[0].device;
  std::vector<Array> one_input, one_output, all = inputs;
  for (size_t i = 0; i < inputs.size(); ++i) one_input.push_back(stand_in(inputs[i], mapped.at(i)));
  for (const Array& output : outputs) one_output.push_back(stand_in(output, true));
  const Recorded recorded = zellige::record(
      Target::of(device, stream), {one_input.begin(), one_input.end()}, {one_output.begin(), one_output.end()},
      [&](const Stream& recorder) { call_python(body, one_input, one_output, Stream(recorder)); });

  const ReleasedGil release;
  const Recording batch = recorded.recording.batched({outputs[0].shape[0]}, {mapped.begin(), mapped.end()},
                                                     static_cast<int>(outputs.size()));
  // A plan's operand, and a function's tables, may be on the host.
  for (Array& input : all)
    if (input.device.is_cpu() && !device.is_cpu()) input = scratch_copy(input, device, stream);
  for (const Array& constant : recorded.constants) all.push_back(scratch_copy(constant, device, stream));
  all.insert(all.end(), outputs.begin(), outputs.end());
  constexpr int64_t kRow = 256;  // divides the size of all scratch
  while (all.size() < batch.bytes.size())
    all.push_back(scratch_array(DType::U8, {batch.bytes[all.size()] / kRow, kRow}, device, stream));
  std::vector<Recording::Buffer> buffers;
  for (const Array& array : all) {
    if (array.device != device)
      fail("a mapped call has arrays on ", to_string(array.device), " and ", to_string(device));
    buffers.push_back({array.data, array.size() * bytes_of(array.dtype)});
  }
  batch.run(buffers, device, stream);
}

// XLA runs a program that it takes to be cheap on the thread that calls it.
xla::Error* run_on_cpu(xla::CallFrame* frame) noexcept {
  const std::optional<Watch> watch = watch_for_ctrl_c();
  return xla::run_on_cpu(frame);
}

// By platform, and then by stage.
nb::dict xla_handlers() {
  const auto capsule = [](auto* handler) { return nb::capsule(reinterpret_cast<void*>(handler)); };
  nb::dict handlers, on_cpu, on_cuda;
  on_cpu["execute"] = capsule(run_on_cpu);
  on_cuda["initialize"] = capsule(xla::load_on_cuda);
  on_cuda["execute"] = capsule(xla::run_on_cuda);
  handlers["cpu"] = on_cpu;
  handlers["CUDA"] = on_cuda;
  return handlers;
}

}  // namespace

void bind_recording(nb::module_& module) {
  nb::class_<Recording>(module, "Recording")
      .def_ro("bytes", &Recording::bytes)
      .def("serialize", &Recording::serialize)
      .def("batched", &Recording::batched);
  module.def("abstract_array", [](DType dtype, const std::vector<int64_t>& shape) {
    return Array(abstract_array(dtype, shape), nullptr);
  });
  module.def("scalar_in", [](const Array& array, int64_t offset, DType dtype) {
    return Array({static_cast<char*>(array.data) + offset, dtype, {}, array.device}, array.owner());
  });
  module.def("record", record);
  module.def("pack", [](Recording recording, const std::vector<Array>& constants, int outputs) {
    Recorded packed = pack(std::move(recording), constants, outputs);
    return std::pair(std::move(packed.recording), std::move(packed.constants));
  });
  module.def("run_mapped", run_mapped);
  module.def("cuda_target", [] { return default_target(Device::cuda()).architecture; });
  module.def("with_tf32", [](bool allowed, nb::handle function, const nb::args& arguments) {
    const AllowTf32 precision(allowed);
    return call_python(function, *arguments);
  });
  module.def("xla_handlers", xla_handlers);
  module.attr("oldest_jaxlib") = static_cast<const char*>(xla::kOldestJaxlib);
}

}  // namespace zellige::python
