// What PyTorch decides about a call on a GPU: its stream, its scratch memory and its precision.
#include <memory>
#include <vector>

#include "bindings.h"
#include "dlpack.h"

namespace zellige::python {
namespace {

nb::handle torch_core() {
  static const nb::handle core = nb::module_::import_("torch._C").release();
  return core;
}

// Null if PyTorch refuses.
std::shared_ptr<void> allocate_without_python(const Exchange& exchange, int index, size_t bytes) {
  auto size = static_cast<int64_t>(bytes);
  Description like;
  like.device = {nb::device::cuda::value, index};
  like.dtype = nb::dtype<uint8_t>();
  like.ndim = 1;
  like.shape = &size;
  OwnedTensor* made = nullptr;
  if (exchange.allocate(&like, &made, nullptr, [](void*, const char*, const char*) {}) != 0) return nullptr;
  return {data_of(made->description), [made](void*) { made->release(made); }};
}

// This one raises PyTorch's own error, which callers catch by its class.
std::shared_ptr<void> allocate_in_python(int index, size_t bytes) {
  const HeldGil gil;
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object tensor = call_python(torch.attr("empty"), bytes, nb::arg("dtype") = torch.attr("uint8"),
                                        nb::arg("device") = torch.attr("device")("cuda", index));
  return {share(tensor), reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()))};
}

}  // namespace

Stream torch_stream(int index) {
  // torch.cuda.current_stream() builds objects, which would take much of a small call's time.
  static const nb::handle current = PyUnicode_InternFromString("_cuda_getCurrentRawStream");
  const auto handle = nb::cast<uintptr_t>(torch_core().attr(current)(index));
  // PyTorch reuses freed memory only in the order of this stream, so it may be dropped once the work is enqueued.
  const auto kept = std::make_shared<std::vector<std::shared_ptr<void>>>();
  return {reinterpret_cast<void*>(handle), [index, kept, exchange = torch_exchange()](size_t bytes) {
            std::shared_ptr<void> memory = exchange ? allocate_without_python(*exchange, index, bytes) : nullptr;
            return kept->emplace_back(memory ? std::move(memory) : allocate_in_python(index, bytes)).get();
          }};
}

// This is torch.backends.cuda.matmul.fp32_precision. It also reflects `allow_tf32` and `set_float32_matmul_precision`,
// and reading those can raise.
bool torch_allows_tf32() {
  static const nb::handle getter = PyUnicode_InternFromString("_get_fp32_precision_getter"),
                          cuda = PyUnicode_InternFromString("cuda"), matmul = PyUnicode_InternFromString("matmul");
  return PyUnicode_CompareWithASCIIString(torch_core().attr(getter)(cuda, matmul).ptr(), "tf32") == 0;
}

void bind_torch_gpu(nb::module_& module) {
  module.def("torch_stream", torch_stream);
  module.def("torch_allows_tf32", torch_allows_tf32);
}

}  // namespace zellige::python
