// Views of PyTorch's tensors, without linking to PyTorch.
#include "bindings.h"
#include "dlpack.h"

namespace zellige::python {
namespace {

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }
bool holds(const nb::object& answer) { return answer.ptr() == Py_True; }

// None in an older PyTorch, on another kind of device, or if PyTorch refuses.
std::optional<Description> describe(nb::handle tensor) {
  const Exchange* const exchange = torch_exchange();
  Description description;
  if (exchange == nullptr) return {};
  if (exchange->describe(tensor.ptr(), &description) != 0) {
    PyErr_Clear();
    return {};
  }
  const int kind = description.device.device_type;
  const bool is_known = kind == nb::device::cpu::value || kind == nb::device::cuda::value;
  return is_known && description.strides != nullptr ? std::optional(description) : std::nullopt;
}

ArrayView view_of(const Description& description, DType dtype) {
  ArrayView view;
  view.data = data_of(description);
  if (description.device.device_type == nb::device::cuda::value)
    view.device = Device::cuda(description.device.device_id);
  view.dtype = dtype;
  view.rank = checked_rank(description.ndim);
  std::copy_n(description.shape, view.rank, view.shape.begin());
  std::copy_n(description.strides, view.rank, view.strides.begin());
  return view;
}

std::optional<ArrayView> read_attributes(nb::handle tensor, DType dtype) {
  static const nb::handle is_cpu = interned("is_cpu"), is_cuda = interned("is_cuda"),
                          get_device = interned("get_device"), data_ptr = interned("data_ptr"),
                          shape = interned("shape"), stride = interned("stride");
  ArrayView view;
  view.dtype = dtype;
  if (!holds(tensor.attr(is_cpu))) {
    if (!holds(tensor.attr(is_cuda))) return {};
    view.device = Device::cuda(nb::cast<int>(tensor.attr(get_device)()));
  }
  view.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr(data_ptr)()));
  const auto sizes = nb::cast<nb::tuple>(tensor.attr(shape)), strides = nb::cast<nb::tuple>(tensor.attr(stride)());
  view.rank = checked_rank(sizes.size());
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = nb::cast<int64_t>(sizes[axis]);
    view.strides[axis] = nb::cast<int64_t>(strides[axis]);
  }
  return view;
}

// A tensor without storage, or whose storage was freed, gives its offset from a null pointer.
bool has_storage(nb::handle tensor, const ArrayView& view) {
  static const nb::handle storage_offset = interned("storage_offset");
  return view.size() == 0 || reinterpret_cast<uintptr_t>(view.data) !=
                                 nb::cast<uintptr_t>(tensor.attr(storage_offset)()) * bytes_of(view.dtype);
}

bool needs_copy(nb::handle tensor, const ArrayView& view) {
  static const nb::handle is_neg = interned("is_neg");
  const bool may_be_weights = view.device.is_cpu() && is_float(view.dtype);  // which a mapped file puts anywhere
  return (is_misaligned(view) && !may_be_weights) || holds(tensor.attr(is_neg)());
}

std::optional<DType> attention_dtype(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) { return dtype.code == static_cast<int>(code) && dtype.bits == bits; };
  if (is(Code::Float, 32)) return DType::F32;
  if (is(Code::Float, 16)) return DType::F16;
  return is(Code::Bfloat, 16) ? std::optional(DType::BF16) : std::nullopt;
}

}  // namespace

const Exchange* torch_exchange() {
  static const Exchange* const found = []() -> const Exchange* {
    const nb::object capsule =
        nb::getattr(nb::module_::import_("torch").attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
    const auto* exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (exchange != nullptr && exchange->major_version != 1) exchange = exchange->older;
    return exchange != nullptr && exchange->describe != nullptr ? exchange : nullptr;
  }();
  return found;
}

std::optional<Array> from_tensor(nb::handle tensor, DType dtype) {
  const std::optional<ArrayView> view = read_attributes(tensor, dtype);
  if (view && !has_storage(tensor, *view)) throw std::runtime_error("the tensor has no storage");
  return view && !needs_copy(tensor, *view) ? std::optional(Array(*view, share(tensor))) : std::nullopt;
}

std::optional<ArrayView> borrow_tensor(nb::handle tensor, DType dtype, bool is_new) {
  try {
    const std::optional<Description> description = describe(tensor);
    const std::optional<ArrayView> view = description ? view_of(*description, dtype) : read_attributes(tensor, dtype);
    return view && (is_new || (has_storage(tensor, *view) && !needs_copy(tensor, *view))) ? view : std::nullopt;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};  // it has no strided memory
  }
}

std::optional<ArrayView> borrow_floats(nb::handle tensor, bool is_new) {
  const std::optional<Description> description = describe(tensor);
  const std::optional<DType> dtype = description ? attention_dtype(description->dtype) : std::nullopt;
  if (!dtype || description->ndim > kMaxRank) return {};
  const ArrayView view = view_of(*description, *dtype);
  return is_new || (has_storage(tensor, view) && !needs_copy(tensor, view)) ? std::optional(view) : std::nullopt;
}

}  // namespace zellige::python
