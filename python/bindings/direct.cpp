// The fast path of every op. Between a model's layers the caches are cold, and each step that Python takes costs
// microseconds, so the arguments are sorted, typed and viewed here.
#include "bindings.h"
#include "zellige/memory.h"
#include "zellige/precision.h"

namespace zellige::python {
namespace {

nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }

// Runs ops on one library's ordinary arrays.
class DirectCall {
 public:
  // `classes` are those of the arrays, and `dtypes` maps their dtypes to ours. `type` is _ops.Type, and
  // `allocate(types, like)` makes results. For PyTorch, `record(op, arguments, places, results)` makes a call that has
  // run a node of the autograd graph, and gives its results. For NumPy it is None.
  DirectCall(nb::tuple classes, nb::dict dtypes, nb::object type, nb::object allocate, nb::object record)
      : classes_(std::move(classes)),
        dtypes_(std::move(dtypes)),
        type_(std::move(type)),
        allocate_(std::move(allocate)),
        record_(std::move(record)),
        new_tuple_(nb::tuple().type().attr("__new__")),
        host_(nb::cast(Stream())),
        is_torch_(!record_.is_none()) {}

  // The op's results, and then the arguments that it wrote. None leaves the call to the general path, which converts
  // or refuses whatever is unusual. The first argument is an array.
  nb::object operator()(nb::handle op, const nb::tuple& arguments, bool records_gradients) const {
    static const nb::handle written_by = name("written"), requires_grad = name("requires_grad"),
                            has_slope_in = name("has_slope_in"), residuals = name("residuals");
    nb::list views, places;
    std::optional<Device> device;
    bool differentiates = false;
    for (size_t number = 0; number < arguments.size(); ++number) {
      const nb::handle argument = arguments[number];
      if (is_plain(argument.ptr())) {
        views.append(argument);
        continue;
      }
      const nb::object view = view_on(device, argument);
      if (!view) return nb::none();
      views.append(view);
      if (!records_gradients) continue;
      places.append(number);
      if (!nb::cast<bool>(argument.attr(requires_grad))) continue;
      if (!nb::bool_(call_python(op.attr(has_slope_in), number))) return nb::none();
      differentiates = true;
    }
    const nb::object written = op.attr(written_by);
    for (const nb::handle number : written) {
      if (differentiates || is_misaligned(nb::cast<const Array&>(views[nb::cast<size_t>(number)]))) return nb::none();
      if (!is_torch_ && !is_writable_numpy(arguments[nb::cast<size_t>(number)])) return nb::none();
    }

    nb::list wanted = result_types(op, views);
    if (const auto dropped = differentiates ? 0 : nb::cast<size_t>(op.attr(residuals)))
      wanted = nb::steal<nb::list>(PyList_GetSlice(wanted.ptr(), 0, static_cast<Py_ssize_t>(wanted.size() - dropped)));
    auto results = nb::borrow<nb::list>(call_python(allocate_, wanted, arguments[0]));
    nb::list outputs;
    for (size_t i = 0; i < results.size(); ++i) {
      const std::optional<ArrayView> view = borrow(results[i], nb::cast<DType>(wanted[i][1]), true);
      if (!view) return nb::none();
      // NumPy asks by itself.
      if (is_torch_ && view->device.is_cpu()) ask_for_huge_pages(view->data, span_of(*view).bytes);
      outputs.append(Array(*view, share(results[i])));
    }
    if (is_torch_ && !prepare(op, results, arguments, device, views)) return nb::none();
    run(op, outputs, views, device.value_or(Device()));
    if (differentiates) return call_python(record_, op, arguments, places, results);
    for (const nb::handle number : written) results.append(arguments[nb::cast<size_t>(number)]);
    return results;
  }

 private:
  // Null unless it is an ordinary array on that device. The first array sets the device.
  nb::object view_on(std::optional<Device>& device, nb::handle array) const {
    const nb::handle dtype = dtype_of(array);
    const std::optional<ArrayView> view = dtype ? borrow(array, nb::cast<DType>(dtype), false) : std::nullopt;
    if (!view || view->device != device.value_or(view->device)) return {};
    device = view->device;
    return nb::cast(Array(*view, share(array)));
  }

  // Views the arguments that the op replaces. False if one of them is unusual.
  bool prepare(nb::handle op, nb::handle results, const nb::tuple& arguments, std::optional<Device> device,
               nb::list& views) const {
    static const nb::handle attribute = name("prepare");
    const nb::object function = op.attr(attribute);
    if (function.is_none()) return true;
    const nb::list prepared(call_python(function, results, arguments));
    for (size_t number = 0; number < prepared.size(); ++number) {
      const nb::object argument = prepared[number];
      if (argument.is(nb::handle(arguments[number]))) continue;
      const nb::object view = is_plain(argument.ptr()) ? argument : view_on(device, argument);
      if (!view) return false;
      views[number] = view;
    }
    return true;
  }

  void run(nb::handle op, nb::handle outputs, nb::handle views, Device device) const {
    static const nb::handle attribute = name("run");
    std::optional<AllowTf32> precision;
    if (device.is_cuda()) precision.emplace(torch_allows_tf32());
    call_python(op.attr(attribute), outputs, views, device.is_cuda() ? nb::cast(torch_stream(device.index)) : host_);
  }

  // The op keeps them for the arguments that it has met lately.
  nb::list result_types(nb::handle op, const nb::list& views) const {
    static const nb::handle known_results = name("known_results"), results = name("results");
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
    if (known.size() >= kKept) known.clear();
    known[signature] = wanted;
    return wanted;
  }

  // None, or a number that 64 bits hold.
  static bool is_plain(PyObject* object) {
    if (object == Py_None || PyFloat_CheckExact(object) || PyBool_Check(object)) return true;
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
  nb::object type_, allocate_, record_, new_tuple_, host_;
  bool is_torch_;
};

}  // namespace

void bind_direct(nb::module_& module) {
  nb::class_<DirectCall>(module, "DirectCall")
      .def(nb::init<nb::tuple, nb::dict, nb::object, nb::object, nb::object>(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none())
      .def("__call__", &DirectCall::operator());
}

}  // namespace zellige::python
