// The tile language and its kernels, for python/zellige/_language.
#include "zellige/language.h"

#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <deque>
#include <iterator>
#include <tuple>

#include "bindings.h"
#include "ir/text.h"
#include "ir/views.h"
#include "language/tracer.h"
#include "passes/passes.h"
#include "passes/sink_loads.h"
#include "runtime/kernel_access.h"
#include "runtime/memory.h"

namespace zellige::python {
namespace {

using lang::Expr;
using lang::Ref;
using lang::Tracer;
using runtime::KernelAccess;
using Exprs = std::vector<Expr>;
using Bound = std::optional<Expr>;

// An array, its name, its pinned sizes, and whether it is written. In Python these are known only once the body has
// run.
using ArrayUse = std::tuple<Ref, std::string, std::vector<int64_t>, bool>;

// `body` returns the uses of its arguments and results. A result starts as scratch, and becomes a further parameter.
Kernel trace_kernel(const std::string& name, nb::handle body) {
  const Tracer tracer(name, Tracer::Mode::Kernel);
  const auto uses = nb::cast<std::vector<ArrayUse>>(call_python(body));
  ir::Program program = tracer.program();
  for (const auto& [array, array_name, shape, is_written] : uses) {
    const ir::Value value = tracer.value_of(array);
    std::vector<ir::Value>& parameters = program.body.arguments;
    const bool is_result =
        std::erase_if(program.body.ops, [&](const ir::Op& op) { return op.results == std::vector{value}; }) > 0;
    if (is_result) parameters.push_back(value);
    program.signature.resize(parameters.size());
    program.signature[std::ranges::find(parameters, value) - parameters.begin()] = {array_name, is_result};
    program.types[value.id] = ir::Type::array(array.dtype(), shape, is_written);
  }
  ir::retype_views(program);
  return Kernel(passes::sink_loads(passes::remove_dead_code(program)));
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
  void write(const Exprs& values) {
    for (size_t i = 0; i < vars_.size(); ++i) vars_[i] = values.at(i);
  }

 private:
  std::deque<lang::Var> vars_;
};

// `body(counter, carried)` returns the next step's values.
Exprs loop(const Expr& begin, const Expr& end, const Exprs& initial, nb::handle body) {
  Vars vars(initial);
  lang::loop(begin, end,
             [&](const Expr& counter) { vars.write(nb::cast<Exprs>(call_python(body, Expr(counter), vars.read()))); });
  return vars.read();
}

// One side of a branch. It is traced ahead, since what it hands on depends on what the other side binds.
struct Branch {
  std::vector<ir::Op> ops;

  void extend(nb::handle body) {
    ir::Block block = Tracer::current().block({}, [&] {
      call_python(body);
      return std::vector<ir::Value>();
    });
    std::ranges::move(block.ops, std::back_inserter(ops));
  }

  void splice() {
    Tracer& tracer = Tracer::current();
    const int line = tracer.line;
    for (ir::Op& op : ops) {
      tracer.line = op.line;
      tracer.append(std::move(op));
    }
    tracer.line = line;
    ops.clear();
  }
};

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
    if (array != nullptr) *array = copies.emplace_back(runtime::copy_to_gpu(*array, Device::cuda(), {}), *array).first;
  }
  kernel(arguments);
  for (const auto& [copy, host] : copies) runtime::copy_back(copy, host, {});
}

// The same for any calls, which `body(copies)` makes. It gives a program with no framework a way onto the GPU.
void call_on_copies(const std::vector<Array>& arrays, nb::handle body) {
  std::vector<Array> copies;
  copies.reserve(arrays.size());
  for (const Array& array : arrays) copies.push_back(runtime::copy_to_gpu(array, Device::cuda(), {}));
  call_python(body, std::vector<Array>(copies));
  const ReleasedGil released;
  for (size_t i = 0; i < arrays.size(); ++i) runtime::copy_back(copies[i], arrays[i], {});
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
      .def_prop_ro("text", KernelAccess::text_of)
      .def("loadable_parameters",
           [](const Kernel& kernel) { return passes::loadable_parameters(KernelAccess::program_of(kernel)); })
      .def("load_parameters",
           [](const Kernel& kernel, const std::vector<int>& numbers) {
             return Kernel(passes::load_parameters(KernelAccess::program_of(kernel), numbers));
           })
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
  module.def("parse_kernel", [](const std::string& text) { return Kernel(ir::parse(text)); });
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
  module.def("range_index",
             [](int tile_axis, const lang::TileRange& range) { return tile_axis == 0 ? rows(range) : cols(range); });
  module.def(
      "slice_index",
      [](int tile_axis, const Expr& start, int size, const Bound& valid) {
        return tile_axis == 0 ? rows(start, size, valid) : cols(start, size, valid);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<Ref>(module, "Ref")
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
  module.def("scalar_parameter", lang::parameter);
  module.def("scratch", lang::scratch);
}

void bind_tiles(nb::module_& module) {
  module.def("full", nb::overload_cast<int, int, const Expr&>(lang::full));
  module.def("row_indices", nb::overload_cast<int>(lang::row_indices));
  module.def("col_indices", nb::overload_cast<int>(lang::col_indices));
  module.def("transpose", lang::transpose);
  module.def("reshape", lang::reshape);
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
  module.def("value_id", [](const Expr& x) { return Tracer::current().value_of(x).id; });
}

}  // namespace

void bind_language(nb::module_& module) {
  bind_kernel(module);
  bind_ranges(module);
  bind_memory(module);
  bind_tiles(module);
  nb::class_<Branch>(module, "Branch").def(nb::init<>()).def("extend", &Branch::extend);
  module.def("grid", grid);
  module.def("loop", loop);
  module.def("when", when);
  module.def("set_line", [](int line) { Tracer::current().line = line; });
}

}  // namespace zellige::python
