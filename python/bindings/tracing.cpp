#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <vector>

#include "bindings.h"
#include "zellige/exact_integers.h"
#include "zellige/front_end.h"
#include "zellige/function.h"

namespace zellige::python {

using lang::Expr;

void bind_tracing(nb::module_& module) {
  // Tracing looks dtypes up several times for each op, and an Enum hashes its name in Python.
  module.attr("DType").attr("__hash__") = nb::handle(reinterpret_cast<PyObject*>(&PyBaseObject_Type)).attr("__hash__");
  nb::class_<Expr>(module, "Expr")
      .def(nb::init<bool>(), nb::arg().noconvert())
      .def(nb::init<int64_t>(), nb::arg().noconvert())
      .def(nb::init<double>(), nb::arg().noconvert())
      .def_prop_ro("dtype", &Expr::dtype)
      .def_prop_ro("sides", &Expr::sides)
      .def_prop_ro("rows", &Expr::rows)
      .def_prop_ro("cols", &Expr::cols);
  using lang::ExactIntegers;
  nb::class_<ExactIntegers>(module, "ExactIntegers")
      .def(nb::init<std::optional<int>>(), nb::arg().none())
      .def("apply", &ExactIntegers::apply)
      .def("note_loop", &ExactIntegers::note_loop)
      .def("note_from_end", &ExactIntegers::note_from_end)
      .def("note_position", &ExactIntegers::note_position)
      .def("find_doubt", &ExactIntegers::find_doubt);
  module.def("op_names", lang::op_names);
  module.def("apply",
             [](const std::string& name, const std::vector<Expr>& operands) { return lang::apply(name, operands); });
  module.def("cast", lang::cast);
  module.def("coerce", lang::coerce);
  module.def("read",
             [](const Array& table, const std::vector<Expr>& indices) { return lang::Table(table).at(indices); });
}

}  // namespace zellige::python
