// Masks and score functions as values: traced once over stand-ins, and then given arrays, compared or stored.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <bit>

#include "bindings.h"
#include "options.h"
#include "zellige/memory.h"
#include "zellige/plan.h"
#include "zellige/recording.h"
#include "zellige/support.h"

namespace zellige::python {
namespace {

using Operand = std::variant<Array, int64_t, double>;

// A mask's views of an array all start where the array does. Gives -1 for a view of none of these.
int index_among(const std::vector<Array>& stand_ins, const ArrayView& table) {
  for (int i = 0; i < stand_ins.size(); ++i)
    if (stand_ins[i].device == table.device && stand_ins[i].data == table.data) return i;
  return -1;
}

// Reads `arrays` in place of stand-ins of the same dtypes, shapes and strides. Numbers may stand among both.
Options rebind(Options options, const nb::sequence& stand_ins, const nb::sequence& arrays) {
  std::vector<Array> from, to;
  for (size_t i = 0; i < nb::len(stand_ins); ++i) {
    const nb::object stand_in = stand_ins[i];
    if (!nb::isinstance<Array>(stand_in) || nb::cast<const Array&>(stand_in).device.kind != Device::Kind::Abstract)
      continue;
    from.push_back(nb::cast<Array>(stand_in));
    to.push_back(nb::cast<Array>(arrays[i]));
  }
  if (from.empty()) return options;
  const auto replace = [&](const Array& table) {
    const int index = index_among(from, table);
    if (index < 0) return table;
    const Array &array = to[index], &expected = from[index];
    if (array.dtype != expected.dtype || array.rank != expected.rank || array.shape != expected.shape)
      fail("[plan] it was made with the table ", to_string(expected), ", but now holds ", to_string(array));
    ArrayView view = table;
    view.data = array.data;
    view.device = array.device;
    return Array(view, array.owner());
  };
  options.mask = options.mask.with_tables(replace);
  if (options.score) options.score->replace_tables(replace);
  return options;
}

// The first of the operands that is this very view. A function takes such views for one table.
size_t first_equal(const nb::sequence& operands, const ArrayView& array) {
  for (size_t i = 0;; ++i) {
    const nb::object other = operands[i];
    if (nb::isinstance<Array>(other) && nb::cast<const Array&>(other) == array) return i;
  }
}

// The operands, with a stand-in for each array.
nb::list stand_ins_for(const nb::sequence& operands) {
  nb::list all;
  for (const nb::handle operand : operands) {
    if (!nb::isinstance<Array>(operand)) {
      all.append(operand);
    } else if (ArrayView view = nb::cast<const Array&>(operand); first_equal(operands, view) < all.size()) {
      all.append(all[first_equal(operands, view)]);
    } else {
      const ArrayView fresh = abstract_array(view.dtype, {});
      view.data = fresh.data;
      view.device = fresh.device;
      all.append(Array(view, nullptr));
    }
  }
  return all;
}

// Passes `add` bytes that are the same only for masks that agree whenever their stand-ins hold the same values.
void fingerprint(const Mask& mask, const std::vector<Array>& stand_ins, nb::handle add) {
  const auto add_bytes = [&](const void* data, size_t bytes) {
    call_python(add,
                nb::steal(PyMemoryView_FromMemory(static_cast<char*>(const_cast<void*>(data)), bytes, PyBUF_READ)));
  };
  const MaskParts data = mask.parts();
  std::string text = concat(data.holds_host_answers ? "host" : "traced", data.seeks_sort_keys ? " seeking" : "");
  std::vector<Argument> captures;
  for (const lang::Function& function : data.functions) {
    text += function.text();
    captures.insert(captures.end(), function.captures().begin(), function.captures().end());
  }
  for (const auto& shape : data.dense_shapes)
    for (const int64_t size : shape) text += concat(" ", size);
  for (const Argument& capture : captures) {
    if (const auto* integer = std::get_if<int64_t>(&capture)) text += concat("\n", *integer);
    if (const auto* real = std::get_if<double>(&capture)) text += concat("\n", std::bit_cast<int64_t>(*real));
    const auto* table = std::get_if<ArrayView>(&capture);
    if (table == nullptr) continue;
    const int index = index_among(stand_ins, *table);
    text += concat("\n", index, " ", to_string(*table));
    for (int axis = 0; axis < table->rank; ++axis) text += concat(" ", table->strides[axis]);
    const ByteSpan span = span_of(*table);
    if (table->device.is_cpu() && span.bytes > 0) add_bytes(span.begin, span.bytes);
    if (table->device.is_cuda()) text += concat(" ", reinterpret_cast<uintptr_t>(table->data));
  }
  add_bytes(text.data(), text.size());
}

// A table as its dtype, shape and strides, how far into its span it starts, and the bytes of that span.
using StoredTable = std::tuple<DType, std::vector<int64_t>, std::vector<int64_t>, int64_t, nb::bytes>;
using StoredFunction = std::pair<std::string, std::vector<std::variant<int64_t, double, StoredTable>>>;
// The mask's function and its sort keys, the shapes of its bool arrays, `holds_host_answers` and `seeks_sort_keys`.
using StoredMask = std::tuple<std::vector<StoredFunction>, std::vector<std::array<int64_t, 4>>, bool, bool>;

StoredTable store_table(const ArrayView& table) {
  const ByteSpan span = span_of(table);
  return {table.dtype,
          {table.shape.begin(), table.shape.begin() + table.rank},
          {table.strides.begin(), table.strides.begin() + table.rank},
          span.bytes == 0 ? 0 : static_cast<char*>(table.data) - span.begin,
          nb::bytes(span.begin, span.bytes)};
}

Array load_table(const StoredTable& stored) {
  const auto& [dtype, shape, strides, start, bytes] = stored;
  const ArrayView view(bytes.c_str() + start, dtype, shape, strides);
  const ByteSpan span = span_of(view);
  if (span.bytes != bytes.size() || (span.bytes > 0 && span.begin != bytes.c_str()))
    fail("a table does not fit its bytes");
  return scratch_copy(view, Device::cpu(), {});
}

// Waits for any tables that are on a GPU.
StoredMask store_plan(const Plan& plan) {
  const MaskParts data = plan.parts();
  std::vector<StoredFunction> functions;
  for (const lang::Function& function : data.functions) {
    auto& captures = functions.emplace_back(function.text(), StoredFunction::second_type()).second;
    for (const Argument& capture : function.captures()) {
      if (const auto* table = std::get_if<ArrayView>(&capture)) captures.emplace_back(store_table(*table));
      if (const auto* integer = std::get_if<int64_t>(&capture)) captures.emplace_back(*integer);
      if (const auto* real = std::get_if<double>(&capture)) captures.emplace_back(*real);
    }
  }
  return {functions, data.dense_shapes, data.holds_host_answers, data.seeks_sort_keys};
}

Mask load_mask(const StoredMask& stored) {
  const auto& [texts, dense_shapes, holds_host_answers, seeks_sort_keys] = stored;
  std::vector<lang::Function> functions;
  for (const auto& [text, captures] : texts) {
    std::vector<Operand> operands;
    for (const auto& capture : captures) {
      if (const auto* table = std::get_if<StoredTable>(&capture)) operands.emplace_back(load_table(*table));
      if (const auto* integer = std::get_if<int64_t>(&capture)) operands.emplace_back(*integer);
      if (const auto* real = std::get_if<double>(&capture)) operands.emplace_back(*real);
    }
    functions.push_back(lang::Function::parse(text, operands));
  }
  return Mask::from_parts({functions, dense_shapes, holds_host_answers, seeks_sort_keys});
}

}  // namespace

nb::bytes signature_of(nb::handle operands, bool with_layout) {
  std::vector<int64_t> words;
  words.reserve(64);
  for (const nb::handle operand : operands) {
    if (operand.is_none()) {
      words.push_back(-1);
    } else if (nb::isinstance<nb::float_>(operand)) {
      words.insert(words.end(), {-2, std::bit_cast<int64_t>(nb::cast<double>(operand))});
    } else if (nb::isinstance<nb::int_>(operand)) {
      words.insert(words.end(), {nb::isinstance<nb::bool_>(operand) ? -3 : -4, PyLong_AsLongLong(operand.ptr())});
      if (PyErr_Occurred() != nullptr) throw nb::python_error();
    } else {
      const auto& array = nb::cast<const Array&>(operand);
      words.insert(words.end(), {array.rank, static_cast<int>(array.dtype)});
      words.insert(words.end(), array.shape.begin(), array.shape.begin() + array.rank);
      if (!with_layout) continue;
      words.insert(words.end(), array.strides.begin(), array.strides.begin() + array.rank);
      words.push_back(static_cast<int64_t>(first_equal(nb::borrow<nb::sequence>(operands), array)));
    }
  }
  return nb::bytes(words.data(), words.size() * sizeof(int64_t));
}

void bind_functions(nb::module_& module) {
  module.def("rebind", rebind);
  module.def("stand_ins_for", stand_ins_for);
  module.def("signature_of", [](nb::handle operands) { return signature_of(operands, true); });
  module.def("fingerprint", fingerprint);
  module.def("store_plan", store_plan);
  module.def("load_mask", load_mask);
}

}  // namespace zellige::python
