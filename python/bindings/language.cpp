// The tile language and its kernels, for python/zellige/_language.
#include "zellige/language.h"

#include <nanobind/stl/tuple.h>

#include <deque>
#include <tuple>

#include "bindings.h"
#include "zellige/algorithms.h"
#include "zellige/front_end.h"
#include "zellige/memory.h"

namespace zellige::python {
namespace {

using lang::Branch;
using lang::Expr;
using lang::Ref;
using Exprs = std::vector<Expr>;
using Bound = std::optional<Expr>;

// `body` returns the fields of an ArrayUse for each argument and result.
Kernel trace_kernel(const std::string& name, nb::handle body) {
  using Fields = std::tuple<Ref, std::string, std::vector<int64_t>, bool>;
  return lang::trace_kernel_by_uses(name, [&] {
    std::vector<lang::ArrayUse> uses;
    for (const auto& [array, array_name, shape, is_written] : nb::cast<std::vector<Fields>>(call_python(body)))
      uses.push_back({array, array_name, shape, is_written});
    return uses;
  });
}

void grid(const std::vector<lang::Tiling>& axes, nb::handle body, bool dynamic, int warpgroups, int stages) {
  lang::grid(axes, [&](const std::vector<lang::TileRange>& ranges) { call_python(body, std::vector(ranges)); },
             {.dynamic = dynamic, .warpgroups = warpgroups, .stages = stages});
}

class Vars {
 public:
  explicit Vars(const Exprs& initial) {
    for (const Expr& value : initial) vars_.emplace_back(value);
  }
  Exprs read() const { return {vars_.begin(), vars_.end()}; }
  const lang::Var& operator[](size_t i) const { return vars_.at(i); }
  void write(const Exprs& values) {
    for (size_t i = 0; i < vars_.size(); ++i) vars_[i] = values.at(i);
  }

 private:
  std::deque<lang::Var> vars_;
};

// `body(counter, carried)` returns the next step's values. `stop` is the place of the one that ends the loop, or -1.
Exprs loop(const Expr& steps, const Exprs& initial, nb::handle body, int stop) {
  Vars vars(initial);
  const auto step = [&](const Expr& counter) {
    const lang::OwnVars own;  // Python holds values, and no Var
    vars.write(nb::cast<Exprs>(call_python(body, Expr(counter), vars.read())));
  };
  stop < 0 ? lang::loop(0, steps, step) : lang::loop_until(vars[stop], steps, step);
  return vars.read();
}

Exprs when(const Expr& condition, Branch& then, const Exprs& if_true, Branch& otherwise, const Exprs& if_false) {
  Vars vars(if_true);  // both sides assign them all, so nothing reads these
  const auto take = [&](Branch& branch, const Exprs& values) {
    branch.splice();
    vars.write(values);
  };
  lang::when(
      condition, [&] { take(then, if_true); }, [&] { take(otherwise, if_false); });
  return vars.read();
}

using HeldArguments = std::vector<std::variant<Array, int64_t, double>>;

std::vector<Argument> borrow(const HeldArguments& held) {
  std::vector<Argument> arguments;
  arguments.reserve(held.size());
  for (const auto& argument : held) std::visit([&](const auto& value) { arguments.emplace_back(value); }, argument);
  return arguments;
}

void launch(const Kernel& kernel, const HeldArguments& arguments, const Stream* stream) {
  const ReleasedGil released;
  kernel(borrow(arguments), stream != nullptr ? *stream : Stream());
}

// For tests: runs host arrays on the first GPU, as copies with the same strides and alignment, and copies back.
void run_on_copies(const Kernel& kernel, const HeldArguments& held) {
  std::vector<Argument> arguments = borrow(held);
  std::vector<std::pair<Array, ArrayView>> copies;
  for (Argument& argument : arguments) {
    auto* array = std::get_if<ArrayView>(&argument);
    if (array != nullptr) *array = copies.emplace_back(copy_to_gpu(*array, Device::cuda(), {}), *array).first;
  }
  kernel(arguments);
  for (const auto& [copy, host] : copies) copy_back(copy, host, {});
}

// The same for any calls, which `body(copies)` makes. It gives a program with no framework a way onto the GPU.
void call_on_copies(const std::vector<Array>& arrays, nb::handle body) {
  std::vector<Array> copies;
  copies.reserve(arrays.size());
  for (const Array& array : arrays) copies.push_back(copy_to_gpu(array, Device::cuda(), {}));
  call_python(body, std::vector<Array>(copies));
  const ReleasedGil released;
  for (size_t i = 0; i < arrays.size(); ++i) copy_back(copies[i], arrays[i], {});
}

// `observer(name, dtype, shape, bytes)` gets a dense copy of each observed value.
void interpret(const Kernel& kernel, const HeldArguments& arguments, nb::handle observer) {
  const ReleasedGil released;
  kernel.interpret(borrow(arguments), [&](const std::string& name, const ArrayView& value) {
    const int64_t size = bytes_of(value.dtype);
    const int64_t rows = value.rank == 2 ? value.shape[0] : 1, cols = value.rank == 2 ? value.shape[1] : 1;
    std::string bytes;
    for (int64_t row = 0; row < rows; ++row)
      bytes.append(static_cast<const char*>(value.data) + row * value.strides[0] * size, cols * size);
    const HeldGil gil;
    call_python(observer, name, value.dtype, nb::make_tuple(rows, cols), nb::bytes(bytes.data(), bytes.size()));
  });
}

void bind_kernel(nb::module_& module) {
  const auto released = WithoutGil();
  using Target = const std::string&;
  nb::class_<Kernel>(module, "Kernel")
      .def("__call__", launch, nb::arg(), nb::arg().none())
      .def("run_on_copies", run_on_copies, released)
      .def("interpret", interpret)
      .def_prop_ro("text", &Kernel::text)
      .def("loadable_parameters", &Kernel::loadable_parameters)
      .def("load_parameters", &Kernel::load_parameters)
      .def(
          "ir", [](const Kernel& kernel, const HeldArguments& held) { return kernel.ir(borrow(held)); }, released)
      .def(
          "source",
          [](const Kernel& kernel, const HeldArguments& held, Target target) {
            return kernel.source(borrow(held), target);
          },
          released)
      .def(
          "explain",
          [](const Kernel& kernel, const HeldArguments& held, Target target) {
            return kernel.explain(borrow(held), target);
          },
          released);
  module.def("trace_kernel", trace_kernel);
  module.def("parse_kernel", [](const std::string& text) { return Kernel::parse(text); });
  module.def("call_on_copies", call_on_copies);
}

void bind_ranges(nb::module_& module) {
  using lang::Extent, lang::TileRange, lang::Tiling;
  const auto bound = [](const char* name) { return nb::arg(name).none() = nb::none(); };
  nb::class_<Extent>(module, "Extent")
      .def(nb::init<Bound, Bound, Bound, int>(), bound("first"), bound("end"), bound("length"),
           nb::arg("axis") = Extent::kAnyAxis)
      .def_ro("first", &Extent::first, nb::rv_policy::copy)
      .def_ro("end", &Extent::end, nb::rv_policy::copy)
      .def_ro("length", &Extent::length, nb::rv_policy::copy)
      .def_ro("axis", &Extent::axis)
      .def_ro_static("WHOLE_AXIS", &Extent::kWholeAxis)
      .def_ro_static("SORTED_AXIS", &Extent::kSortedAxis)
      .def("count", &Extent::count)
      .def("has_bounds_of", &Extent::has_bounds_of);
  nb::class_<TileRange>(module, "TileRange")
      .def(nb::init<Expr, int, Extent, Bound>(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_ro("start", &TileRange::start, nb::rv_policy::copy)
      .def_ro("capacity", &TileRange::capacity)
      .def_ro("extent", &TileRange::extent, nb::rv_policy::copy);
  nb::class_<Tiling>(module, "Tiling")
      .def(nb::init<const Expr&, const Expr&, int>())
      .def_prop_ro("steps", [](const Tiling& tiling) { return tiling.steps(); })
      .def("at", &Tiling::operator[]);
  nb::class_<lang::UnrolledTile>(module, "UnrolledTile")
      .def(nb::init<>())
      .def("after_step", &lang::UnrolledTile::after_step)
      .def("after_loop", &lang::UnrolledTile::after_loop);
  module.def("extent_of", lang::extent_of);
  module.def("with_extent", lang::with_extent);
  module.def("slice_extent", lang::slice_extent);
}

void bind_memory(nb::module_& module) {
  nb::class_<lang::Index>(module, "Index").def(nb::init<const Expr&>());
  module.def("range_index", nb::overload_cast<int, const lang::TileRange&>(lang::along));
  module.def("slice_index", nb::overload_cast<int, const Expr&, int, const Bound&>(lang::along), nb::arg(), nb::arg(),
             nb::arg(), nb::arg().none());
  nb::enum_<lang::Atomic>(module, "Atomic")
      .value("add", lang::Atomic::Add)
      .value("min", lang::Atomic::Min)
      .value("max", lang::Atomic::Max);
  nb::class_<Ref>(module, "Ref")
      .def("update_at", [](const Ref& array, lang::Atomic atomic, const Exprs& indices,
                           const Expr& value) { array.update_at(atomic, indices, value); })
      .def("fetch_and_update", &Ref::fetch_and_update)
      .def_prop_ro("dtype", &Ref::dtype)
      .def("size", &Ref::size)
      .def("slice", &Ref::slice)
      .def("pick", &Ref::pick)
      .def("transpose", &Ref::transpose)
      .def("reshape", &Ref::reshape)
      .def("tile", &Ref::tile)
      .def("untile", &Ref::untile)
      .def("swizzle", &Ref::swizzle)
      .def("load", &Ref::load)
      .def("load_pages", &Ref::load_pages)
      .def("store", &Ref::store)
      .def("atomic_add", &Ref::atomic_add)
      .def("at", &Ref::at)
      .def("set", [](const Ref& array, const Exprs& indices, const Expr& value) { array.set(indices, value); })
      .def("add_at", [](const Ref& array, const Exprs& indices, const Expr& value) { array.add_at(indices, value); });
  // Any argument may turn out to be written.
  module.def("array_parameter",
             [](DType dtype, int rank) { return lang::output(dtype, std::vector<int64_t>(rank, lang::kAnySize)); });
  module.def("scalar_parameter", [](DType dtype) { return lang::parameter(dtype); });
  module.def("scratch", lang::scratch);
}

void bind_tiles(nb::module_& module) {
  module.def("broadcast_to", lang::broadcast_to);
  module.def("permute", lang::permute);
  module.def("as_carried", lang::as_carried);
  module.def("row_indices", nb::overload_cast<int>(lang::row_indices));
  module.def("col_indices", nb::overload_cast<int>(lang::col_indices));
  module.def("transpose", lang::transpose);
  module.def("reshape", nb::overload_cast<const Expr&, const std::vector<int>&>(lang::reshape));
  module.def("to_scalar", lang::to_scalar);
  module.def("dot", nb::overload_cast<const Expr&, const Expr&>(lang::dot));
  module.def("dot_add", nb::overload_cast<const Expr&, const Expr&, const Expr&>(lang::dot));
  module.def("sum", lang::sum, nb::arg(), nb::arg(), nb::arg("dtype").none() = nb::none());
  module.def("min", lang::min);
  module.def("max", lang::max);
  module.def("mean", lang::mean);
  module.def("argmin", lang::argmin);
  module.def("argmax", lang::argmax);
  module.def("cumsum", lang::cumsum, nb::arg(), nb::arg(), nb::arg("dtype").none() = nb::none());
  module.def("observe", lang::observe);
  module.def("value_id", lang::value_id);
}

void bind_algorithms(nb::module_& module) {
  const auto as_operator = [](nb::handle combine) {
    return
        [combine](const Exprs& a, const Exprs& b) { return nb::cast<Exprs>(call_python(combine, Exprs(a), Exprs(b))); };
  };
  const auto as_pair = [](const lang::Sorted& sorted) { return Exprs{sorted.values, sorted.places}; };
  module.def("slice_tile", lang::slice);
  module.def("pick_tile", lang::pick);
  module.def("gather_tile", nb::overload_cast<const Expr&, const Exprs&>(lang::gather));
  module.def("concatenate", lang::concatenate);
  module.def("interleave", lang::interleave);
  module.def("scan", [=](const Exprs& tiles, int axis, nb::handle combine, bool reverse) {
    return lang::scan(tiles, axis, as_operator(combine), reverse);
  });
  module.def("reduce", [=](const Exprs& tiles, int axis, nb::handle combine) {
    return lang::reduce(tiles, axis, as_operator(combine));
  });
  module.def("sort",
             [=](const Expr& tile, int axis, bool descending) { return as_pair(sort(tile, axis, descending)); });
  module.def("top_k", [=](const Expr& tile, int axis, int k) { return as_pair(top_k(tile, axis, k)); });
  module.def("positions_skipped", lang::positions_skipped);
  module.def("bit_cast", lang::bit_cast);
  module.def("random_bits", lang::random_bits);
  module.def("random_uniform", lang::random_uniform);
  module.def("random_normal", lang::random_normal);
  module.def("constant_array", [](const Array& values) { return lang::constant_array(values); });
}

}  // namespace

void bind_language(nb::module_& module) {
  bind_kernel(module);
  bind_ranges(module);
  bind_memory(module);
  bind_tiles(module);
  bind_algorithms(module);
  nb::class_<Branch>(module, "Branch").def(nb::init<>()).def("extend", [](Branch& branch, nb::handle body) {
    branch.extend([&] { call_python(body); });
  });
  module.def("grid", grid);
  module.def("loop", loop);
  module.def("when", when);
  module.def("set_line", lang::set_line);
}

}  // namespace zellige::python
