#include "zellige/attention.h"

#include <nanobind/stl/pair.h>

#include <array>
#include <optional>
#include <variant>

#include "bindings.h"
#include "options.h"
#include "zellige/memory.h"
#include "zellige/plan.h"
#include "zellige/precision.h"
#include "zellige/support.h"

namespace zellige::python {
namespace {

using lang::Expr;
using lang::Table;

// Python gets copies, since a mask function may keep its arguments.
Expr call_traced(nb::handle body, const auto&... arguments) {
  return nb::cast<Expr>(call_python(body, Expr(arguments)...));
}

// `fill(visible, batch, head, first_query, number, total)` writes one strip into an Array.
Mask host_mask(nb::handle fill, bool reads_batch, bool reads_head) {
  auto fill_strip = [fill = share(fill)](const HostMask::Strip& strip) {
    const HeldGil gil;
    Array visible(ArrayView(strip.visible, DType::Bool, {strip.queries, strip.keys}), nullptr);
    call_python(fill.get(), std::move(visible), strip.batch, strip.head, strip.first_query, strip.number, strip.total);
  };
  return Mask::on_host({std::move(fill_strip), reads_batch, reads_head});
}

void bind_masks(nb::module_& module) {
  nb::class_<Mask>(module, "Mask")
      .def(nb::init<>())
      .def("__and__", [](const Mask& a, const Mask& b) { return a & b; })
      .def("__or__", [](const Mask& a, const Mask& b) { return a | b; })
      .def("__invert__", [](const Mask& mask) { return ~mask; });
  module.def("traced_mask", [](nb::handle body) {
    return Mask(
        [body](const Expr& b, const Expr& h, const Expr& i, const Expr& j) { return call_traced(body, b, h, i, j); });
  });
  module.def("dense_mask", [](const Array& visible) { return Mask::dense(Table(visible)); });
  module.def("host_mask", host_mask);
  module.def("causal", masks::causal);
  module.def("window", masks::window);
  module.def("chunked", masks::chunked);
  module.def("prefix", [](int64_t length) { return masks::prefix(length); });
  module.def("prefix", [](const Array& lengths) { return masks::prefix(Table(lengths)); });
  module.def("documents", [](const Array& ids) { return masks::documents(Table(ids)); });
  module.def("blocks", [](const Array& indices, int64_t queries, int64_t keys) {
    return masks::blocks(Table(indices), queries, keys);
  });
}

void bind_plan(nb::module_& module) {
  nb::enum_<Sort>(module, "Sort").value("auto", Sort::Auto).value("never", Sort::Never);
  nb::class_<SortKey>(module, "SortKey").def("__init__", [](SortKey* key, nb::handle body) {
    new (key) SortKey(
        [body](const Expr& b, const Expr& h, const Expr& position) { return call_traced(body, b, h, position); });
  });
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("mask", [](const Plan& plan) { return Mask(plan); })
      .def_prop_ro("q_len", &Plan::q_len)
      .def_prop_ro("kv_len", &Plan::kv_len)
      .def_prop_ro("batch", &Plan::batch)
      .def_prop_ro("heads", &Plan::heads)
      .def("is_sorted", &Plan::is_sorted, WithoutGil())
      .def("density", &Plan::density, WithoutGil())
      .def("to_dense", &Plan::to_dense, WithoutGil())
      .def("picture", &Plan::picture, WithoutGil())
      .def("save_image", [](const Plan& plan, const nb::bytes& path, int64_t batch, int64_t head) {
        const std::string name(path.c_str(), path.size());
        const ReleasedGil release;
        plan.save_image(name, batch, head);
      });
  module.def(
      "plan",
      [](const Mask& mask, int64_t q_len, int64_t kv_len, std::optional<int64_t> batch, std::optional<int64_t> heads,
         const Stream* stream, const SortBy& sort_by) {
        return Plan(mask, q_len, kv_len, batch, heads, stream ? *stream : Stream(), sort_by);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg() = Sort::Auto,
      WithoutGil());
}

std::optional<ArrayView> view_of(const Array* array) { return array ? std::optional<ArrayView>(*array) : std::nullopt; }

using NumberOrArray = std::variant<int64_t, Array>;

// The settings are those of _ops/attention.py, in its order.
Options options_for_call(Options options, const Stream& stream, bool is_bshd, bool deterministic,
                         std::optional<double> scale, std::optional<double> soft_cap, const Array* sinks,
                         const Array* q_ids, const Array* kv_ids, const NumberOrArray& q_offset, const Array* kv_lens,
                         double dropout, const NumberOrArray& seed) {
  const auto kept = [&](const Array* array) {
    return array != nullptr ? std::optional(options.keep(*array)) : std::nullopt;
  };
  const auto either = [&](const NumberOrArray& value) -> std::variant<int64_t, ArrayView> {
    if (const auto* array = std::get_if<Array>(&value)) return options.keep(*array);
    return std::get<int64_t>(value);
  };
  // The core also takes longer ones, which say where a shard lies.
  if (const auto* array = std::get_if<Array>(&seed); array != nullptr && array->size() > 2)
    fail("[attention] seed must have the shape [], [1] or [2], not ", to_string(*array));
  options.stream = stream;
  options.layout = is_bshd ? Layout::BSHD : Layout::BHSD;
  options.deterministic = deterministic;
  options.scale = scale;
  options.soft_cap = soft_cap;
  options.sinks = kept(sinks);
  options.q_segment_ids = kept(q_ids);
  options.kv_segment_ids = kept(kv_ids != nullptr ? kv_ids : q_ids);
  options.q_offset = either(q_offset);
  options.kv_lens = kept(kv_lens);
  options.dropout = dropout;
  options.seed = either(seed);
  return options;
}

void bind_options(nb::module_& module) {
  const auto optional = nb::arg().none();
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("mask", &Options::mask)
      .def_rw("stream", &Options::stream)
      .def("for_call", options_for_call, nb::arg(), nb::arg(), nb::arg(), optional, optional, optional, optional,
           optional, nb::arg(), optional, nb::arg(), nb::arg())
      .def(
          "packed",
          [](Options options, const Array& cu_q_lens, const Array* cu_kv_lens) {
            options.sequences = {options.keep(cu_q_lens)};
            if (cu_kv_lens != nullptr) options.sequences->cu_kv_lens = options.keep(*cu_kv_lens);
            return options;
          },
          nb::arg(), optional)
      .def("score_reads", [](const Options& options,
                             const Array& table) { return options.score && options.score->function().place_of(table); })
      .def("has_host_mask", [](const Options& options) { return options.mask.needs_host(); })
      .def("trace_score", [](Options& options, nb::handle body) {
        options.score = Score([body](const Expr& score, const Expr& b, const Expr& h, const Expr& i, const Expr& j) {
          return call_traced(body, score, b, h, i, j);
        });
      });
}

using Arrays = std::vector<std::optional<Array>>;

// The lists hold (dq, dk, dv, d_sinks), (d_out, d_lse), (out, lse, lse_remainder) and (q, k, v).
void run_backward(const Arrays& gradients, const std::vector<std::pair<Array, Array>>& table_gradients,
                  const Arrays& cotangents, const Arrays& outputs, const Arrays& inputs, const Options& options) {
  const auto given = [](const Arrays& list, size_t index) -> ArrayView { return list.at(index).value(); };
  AttentionGradientViews views{given(gradients, 0), given(gradients, 1), given(gradients, 2), gradients.at(3)};
  for (const auto& [table, gradient] : table_gradients) views.tables.push_back({table, gradient});
  const AttentionCotangents d_results{given(cotangents, 0), cotangents.at(1)};
  const AttentionOutputs results{given(outputs, 0), outputs.at(1), outputs.at(2)};
  const ArrayView q = given(inputs, 0), k = given(inputs, 1), v = given(inputs, 2);
  if (options.sequences)
    return varlen_attention_backward_into(views, d_results, results, q, k, v, *options.sequences, options);
  attention_backward_into(views, d_results, results, q, k, v, options);
}

// A whole call on ordinary arrays, which are NumPy's if their dtype is given and tensors otherwise. Between a model's
// layers the caches are cold, and each step that Python takes costs microseconds. None if an array is unusual or on
// another device, for the op to take or refuse.
nb::object attend_directly(nb::handle q, nb::handle k, nb::handle v, std::optional<DType> numpy_dtype, const Mask* mask,
                           std::optional<double> scale, int64_t q_offset, bool is_bshd) {
  const auto borrow = [&](nb::handle array, bool is_new) {
    return numpy_dtype ? borrow_numpy(array, *numpy_dtype) : borrow_floats(array, is_new);
  };
  std::array<ArrayView, 3> inputs;
  for (auto input = inputs.begin(); const nb::handle array : {q, k, v}) {
    const std::optional<ArrayView> view = borrow(array, false);
    if (!view || (input != inputs.begin() && view->device != inputs[0].device)) return nb::none();
    *input++ = *view;
  }
  AttentionOptions options;
  if (mask != nullptr) options.mask = *mask;
  options.scale = scale;
  options.q_offset = q_offset;
  if (is_bshd) options.layout = Layout::BSHD;
  static const nb::handle new_empty = PyUnicode_InternFromString("new_empty"),
                          dtype = PyUnicode_InternFromString("dtype"),
                          empty = nb::object(nb::module_::import_("numpy").attr("empty")).release();
  const nb::object shape = nb::cast(attention_shape(inputs[0], inputs[1], inputs[2], options.layout));
  nb::object out = numpy_dtype ? empty(shape, q.attr(dtype)) : q.attr(new_empty)(*shape);
  const std::optional<ArrayView> view = borrow(out, true);
  if (!view) return nb::none();
  std::optional<AllowTf32> precision;
  if (view->device.is_cuda()) {
    options.stream = torch_stream(view->device.index);
    precision.emplace(torch_allows_tf32());
  } else if (!numpy_dtype) {
    ask_for_huge_pages(view->data, span_of(*view).bytes);
  }
  {
    const ReleasedGil release;
    attention_into({*view}, inputs[0], inputs[1], inputs[2], options);
  }
  return out;
}

}  // namespace

void bind_attention(nb::module_& module) {
  bind_masks(module);
  bind_plan(module);
  bind_options(module);
  module.def("attention_shape", [](const Array& q, const Array& k, const Array& v, bool is_bshd) {
    return attention_shape(q, k, v, is_bshd ? Layout::BSHD : Layout::BHSD);
  });
  module.def(
      "attention_into",
      [](const Array& out, const Array* lse, const Array* lse_remainder, const Array& q, const Array& k, const Array& v,
         const Options& options) {
        const AttentionOutputs outputs{out, view_of(lse), view_of(lse_remainder)};
        if (options.sequences) return varlen_attention_into(outputs, q, k, v, *options.sequences, options);
        attention_into(outputs, q, k, v, options);
      },
      nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), WithoutGil());
  module.def("attend_directly", attend_directly, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg().none(), nb::arg(), nb::arg());
  module.def("attention_backward_into", run_backward, WithoutGil());
  module.def(
      "evaluate_host_masks",
      [](const Array& q, const Array& k, const Array& v, const Options& options) {
        return options.sequences ? evaluate_host_masks(q, k, v, *options.sequences, options)
                                 : evaluate_host_masks(q, k, v, options);
      },
      WithoutGil());
}

}  // namespace zellige::python
