// The fast path of every op. Between a model's layers the caches are cold, and each step that Python takes costs
// microseconds, so the arguments are sorted, typed and viewed here.
#include "bindings.h"
#include "zellige/memory.h"

namespace zellige::python {
namespace {

nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }

// Runs ops on one library's ordinary arrays.
class DirectCall {
 public:
  // `classes` are those of the arrays, and `dtypes` maps their dtypes to ours. `type` is _ops.Type, and
  // `allocate(types, like)` makes results.
  DirectCall(nb::tuple classes, nb::dict dtypes, nb::object type, nb::object allocate, bool is_torch)
      : classes_(std::move(classes)),
        dtypes_(std::move(dtypes)),
        type_(std::move(type)),
        allocate_(std::move(allocate)),
        new_tuple_(nb::tuple().type().attr("__new__")),
        is_torch_(is_torch) {}

  // The op's results, and then the arguments that it wrote. None leaves the call to the general path, which converts
  // or refuses whatever is unusual. The first argument is an array.
  nb::object operator()(nb::handle op, const nb::tuple& arguments, nb::handle stream, bool records_gradients) const {
    static const nb::handle run = name("run"), written_by = name("written"), requires_grad = name("requires_grad");
    nb::list views;
    std::optional<Device> device;
    for (const nb::handle argument : arguments) {
      PyObject* object = argument.ptr();
      if (object == Py_None || PyFloat_CheckExact(object) || PyBool_Check(object) || is_small_int(object)) {
        views.append(argument);
        continue;
      }
      const nb::handle dtype = dtype_of(argument);
      if (!dtype || (records_gradients && nb::cast<bool>(argument.attr(requires_grad)))) return nb::none();
      const std::optional<ArrayView> view = borrow(argument, nb::cast<DType>(dtype), false);
      if (!view || view->device != device.value_or(view->device)) return nb::none();
      device = view->device;
      views.append(Array(*view, share(argument)));
    }
    const nb::object written = op.attr(written_by);
    for (const nb::handle number : written)
      if (!is_torch_ && !is_writable_numpy(arguments[nb::cast<size_t>(number)])) return nb::none();

    const nb::list wanted = result_types(op, views);
    auto results = nb::borrow<nb::list>(call_python(allocate_, wanted, arguments[0]));
    nb::list outputs;
    for (size_t i = 0; i < results.size(); ++i) {
      const std::optional<ArrayView> view = borrow(results[i], nb::cast<DType>(wanted[i][1]), true);
      if (!view) return nb::none();
      // NumPy asks by itself.
      if (is_torch_ && view->device.is_cpu()) ask_for_huge_pages(view->data, span_of(*view).bytes);
      outputs.append(Array(*view, share(results[i])));
    }
    call_python(op.attr(run), outputs, views, stream);
    for (const nb::handle number : written) results.append(arguments[nb::cast<size_t>(number)]);
    return results;
  }

 private:
  // Without the residuals. The op keeps them for the arguments that it has met lately.
  nb::list result_types(nb::handle op, const nb::list& views) const {
    static const nb::handle known_results = name("known_results"), results = name("results"),
                            residuals = name("residuals");
    constexpr size_t kKept = 64;
    auto known = nb::borrow<nb::dict>(op.attr(known_results));
    const nb::bytes signature = signature_of(views, false);
    if (PyObject* found = PyDict_GetItem(known.ptr(), signature.ptr())) return nb::borrow<nb::list>(found);

    nb::list types;
    for (const nb::handle view : views) {
      const Array* array = nb::isinstance<Array>(view) ? nb::cast<const Array*>(view) : nullptr;
      types.append(array != nullptr ? new_tuple_(type_, nb::make_tuple(shape_of(*array), array->dtype))
                                    : nb::borrow(view));
    }
    nb::list wanted(call_python(op.attr(results), types));
    for (int dropped = nb::cast<int>(op.attr(residuals)); dropped > 0; --dropped) nb::del(wanted[wanted.size() - 1]);
    if (known.size() >= kKept) known.clear();
    known[signature] = wanted;
    return wanted;
  }

  static bool is_small_int(PyObject* object) {
    int overflow = 0;
    return PyLong_CheckExact(object) && (PyLong_AsLongLongAndOverflow(object, &overflow), overflow == 0);
  }

  // Null unless it is an ordinary array of a dtype that zellige has.
  nb::handle dtype_of(nb::handle array) const {
    static const nb::handle dtype = name("dtype");
    for (const nb::handle kind : classes_)
      if (array.type().is(kind)) return PyDict_GetItem(dtypes_.ptr(), nb::getattr(array, dtype).ptr());
    return {};
  }

  std::optional<ArrayView> borrow(nb::handle array, DType dtype, bool is_new) const {
    return is_torch_ ? borrow_tensor(array, dtype, is_new) : borrow_numpy(array, dtype);
  }

  static nb::object shape_of(const ArrayView& view) {
    nb::object shape = nb::steal(PyTuple_New(view.rank));
    for (int axis = 0; axis < view.rank; ++axis)
      PyTuple_SetItem(shape.ptr(), axis, PyLong_FromLongLong(view.shape[axis]));
    return shape;
  }

  nb::tuple classes_;
  nb::dict dtypes_;
  nb::object type_, allocate_, new_tuple_;
  bool is_torch_;
};

}  // namespace

void bind_direct(nb::module_& module) {
  nb::class_<DirectCall>(module, "DirectCall")
      .def(nb::init<nb::tuple, nb::dict, nb::object, nb::object, bool>())
      .def("__call__", &DirectCall::operator());
}

}  // namespace zellige::python
