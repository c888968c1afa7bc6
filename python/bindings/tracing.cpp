#include <vector>

#include "bindings.h"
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
      .def_prop_ro("rows", &Expr::rows)
      .def_prop_ro("cols", &Expr::cols);
  module.def("op_names", lang::op_names);
  module.def("apply",
             [](const std::string& name, const std::vector<Expr>& operands) { return lang::apply(name, operands); });
  module.def("cast", lang::cast);
  module.def("coerce", lang::coerce);
  module.def("read",
             [](const Array& table, const std::vector<Expr>& indices) { return lang::Table(table).at(indices); });
}

}  // namespace zellige::python
