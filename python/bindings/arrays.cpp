#include <cstdint>

#include "bindings.h"
#include "zellige/array.h"
#include "zellige/memory.h"
#include "zellige/support.h"

namespace zellige::python {
namespace {

// What a NumPy array's __array_struct__ holds. The buffer protocol and DLPack both refuse bfloat16.
struct ArrayInterface {
  int two;
  int rank;
  char kind;
  int item_bytes;
  int flags;
  const intptr_t* shape;
  const intptr_t* strides;  // in bytes
  void* data;
};

constexpr int kAligned = 0x100, kWritable = 0x400;

nb::capsule interface_capsule(nb::handle array) {
  static const nb::handle attribute = PyUnicode_InternFromString("__array_struct__");
  return nb::borrow<nb::capsule>(array.attr(attribute));
}

Array from_numpy(nb::handle array, DType dtype) {
  const std::optional<ArrayView> view = borrow_numpy(array, dtype);
  if (!view) fail("a NumPy array is misaligned");
  return {*view, share(array)};
}

// For dense arrays on the host.
nb::dict array_interface(const Array& array) {
  nb::list shape;
  for (int axis = 0; axis < array.rank; ++axis) shape.append(array.shape[axis]);
  nb::dict interface;
  interface["version"] = 3;
  interface["shape"] = nb::tuple(shape);
  interface["typestr"] = concat("|V", bytes_of(array.dtype));
  interface["data"] = nb::make_tuple(reinterpret_cast<uintptr_t>(array.data), false);
  return interface;
}

}  // namespace

std::optional<ArrayView> borrow_numpy(nb::handle array, DType dtype) {
  const nb::capsule capsule = interface_capsule(array);
  const auto& interface = *static_cast<const ArrayInterface*>(capsule.data());
  if ((interface.flags & kAligned) == 0) return {};
  ArrayView view;
  view.data = interface.data;
  view.dtype = dtype;
  view.rank = checked_rank(interface.rank);
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = interface.shape[axis];
    view.strides[axis] = interface.strides[axis] / bytes_of(dtype);
  }
  return view;
}

bool is_writable_numpy(nb::handle array) {
  return (static_cast<const ArrayInterface*>(interface_capsule(array).data())->flags & kWritable) != 0;
}

int checked_rank(size_t rank) {
  if (rank > kMaxRank) fail("an array has ", rank, " axes, but at most ", kMaxRank, " are supported");
  return static_cast<int>(rank);
}

SharedObject share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* shared) {
            if (Py_IsInitialized() == 0) return;
            const HeldGil gil;
            unless_exiting([&] { Py_DECREF(shared); });
          }};
}

void bind_arrays(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int code = 0; code <= static_cast<int>(DType::F64); ++code) {
    const auto dtype = static_cast<DType>(code);
    dtypes.value(std::string(name_of(dtype)).c_str(), dtype);
  }
  nb::class_<Array>(module, "Array")
      .def_prop_ro("cuda_index", [](const Array& array) { return array.device.is_cuda() ? array.device.index : -1; })
      .def_prop_ro("is_abstract", [](const Array& array) { return array.device.kind == Device::Kind::Abstract; })
      .def_prop_ro("__array_interface__", array_interface);
  module.def("from_numpy", from_numpy);
  module.def("from_tensor", from_tensor);
  module.def("ask_for_huge_pages", [](const Array& array) {
    if (array.device.is_cpu()) ask_for_huge_pages(array.data, span_of(array).bytes);
  });
  nb::class_<Stream>(module, "Stream").def(nb::init<>());
}

}  // namespace zellige::python
