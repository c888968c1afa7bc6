// Whether the Python state that a kernel was traced from is still as it was. Each call of the kernel asks.
#include <bit>

#include "bindings.h"

namespace zellige::python {
namespace {

// The same object, or equal numbers, strings or tuples of one type. A float's zeros differ, and its NaNs are equal.
bool is_same(nb::handle a, nb::handle b) {
  if (a.is(b) || !a.type().is(b.type())) return a.is(b);
  if (PyTuple_CheckExact(a.ptr())) {
    const Py_ssize_t size = PyTuple_Size(a.ptr());
    if (size != PyTuple_Size(b.ptr())) return false;
    for (Py_ssize_t i = 0; i < size; ++i)
      if (!is_same(PyTuple_GetItem(a.ptr(), i), PyTuple_GetItem(b.ptr(), i))) return false;
    return true;
  }
  if (PyLong_Check(a.ptr()) || PyUnicode_Check(a.ptr()) || PyBytes_Check(a.ptr())) return a.equal(b);
  const auto is_numpy_float = [&] { return nb::isinstance(a, nb::module_::import_("numpy").attr("floating")); };
  if (!PyFloat_Check(a.ptr()) && !is_numpy_float()) return false;
  return std::bit_cast<uint64_t>(PyFloat_AsDouble(a.ptr())) == std::bit_cast<uint64_t>(PyFloat_AsDouble(b.ptr()));
}

// Each check is (read, value, label). Gives the label of the first whose `read()` is no longer the value, or None.
nb::object first_change(const nb::list& checks) {
  for (const nb::handle check : checks) {
    const auto part = [&](int place) { return nb::handle(PyTuple_GetItem(check.ptr(), place)); };
    if (!is_same(call_python(part(0)), part(1))) return nb::borrow(part(2));
  }
  return nb::none();
}

}  // namespace

void bind_state(nb::module_& module) {
  module.def("is_same", is_same, nb::arg().none(), nb::arg().none());
  module.def("first_change", first_change);
}

}  // namespace zellige::python
