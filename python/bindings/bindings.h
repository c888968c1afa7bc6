// zellige._core, the private module under the Python package. _core.pyi describes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>

#include "gil.h"
#include "zellige/array.h"

namespace zellige::python {

// A reference to a Python object that C++ may copy and drop on any thread, with or without the GIL.
using SharedObject = std::shared_ptr<PyObject>;
SharedObject share(nb::handle object);

// None if it is on another kind of device, misaligned or lazily negated; a RuntimeError if it has no strided memory.
std::optional<Array> from_tensor(nb::handle tensor, DType dtype);
// For arrays that the caller keeps alive. None unless one can be read where it lies, as one that `is_new` can.
std::optional<ArrayView> borrow_numpy(nb::handle array, DType dtype);
std::optional<ArrayView> borrow_tensor(nb::handle tensor, DType dtype, bool is_new);
bool is_writable_numpy(nb::handle array);
// Sooner, for an ordinary tensor that the caller keeps alive. None unless it holds 16-bit or 32-bit floats
// and can be read where it lies, as one that `is_new` can.
std::optional<ArrayView> borrow_floats(nb::handle tensor, bool is_new = false);
// PyTorch's current stream on that GPU. Its scratch comes from PyTorch's allocator, and is kept as long as it is.
Stream torch_stream(int index);
bool torch_allows_tf32();
int checked_rank(size_t rank);
// Of Arrays, numbers and None: the numbers, and the arrays' dtypes and shapes. Their layout is their strides, and which
// of them are the same view.
nb::bytes signature_of(nb::handle operands, bool with_layout);

inline bool is_misaligned(const ArrayView& view) {
  return reinterpret_cast<uintptr_t>(view.data) % bytes_of(view.dtype) != 0;
}

void bind_arrays(nb::module_& module);
void bind_tracing(nb::module_& module);
void bind_language(nb::module_& module);
void bind_state(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_functions(nb::module_& module);
void bind_direct(nb::module_& module);
void bind_torch_gpu(nb::module_& module);
void bind_sharding(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_paged(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_visits(nb::module_& module);
void bind_recording(nb::module_& module);

}  // namespace zellige::python
