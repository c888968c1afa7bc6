// Attention on a shard of the batch and the heads, whose functions still see the whole call's `b` and `h`.
#include <algorithm>
#include <utility>

#include "bindings.h"
#include "language/tracer.h"
#include "masks/mask_data.h"
#include "options.h"
#include "zellige/analysis.h"

namespace zellige::python {
namespace {

// The words of a shard's place that follow those of the ring's pieces. See Dropout::keeps.
constexpr int kFirstSample = 4, kFirstHead = 5;
constexpr int kScoresBatch = 1;  // the parameter `b` of a score function. As in a mask, `h` is the next

bool is_view_of(const Array& stand_in, const Argument& capture) {
  const auto* view = std::get_if<ArrayView>(&capture);
  return view != nullptr && view->device == stand_in.device && view->data == stand_in.data;
}

// The stand-in's axis for each of its view's. A bool mask drops those of size 1.
std::vector<int> axes_of_view(const Array& stand_in, const ArrayView& view) {
  std::vector<int> axes;
  for (int axis = 0; axis < stand_in.rank; ++axis)
    if (view.rank == stand_in.rank || stand_in.shape[axis] != 1) axes.push_back(axis);
  return axes;
}

// For each axis of a dense stand-in, "b" or "h" if that is its index wherever the functions read it, and otherwise "*".
std::string axes_read(const Options& options, const Array& stand_in) {
  std::vector<std::pair<lang::Function, int>> functions;
  if (const auto* mask = masking::MaskData::of(options.mask))
    for (const lang::Function& function : mask->functions()) functions.emplace_back(function, masking::kBatch);
  if (options.score) functions.emplace_back(options.score->function(), kScoresBatch);
  std::string letters(stand_in.rank, '?');
  for (const auto& [function, b] : functions) {
    for (int place = 0; place < function.captures().size(); ++place) {
      if (!is_view_of(stand_in, function.captures()[place])) continue;
      const std::vector<int> indices = analysis::direct_indices(function, place),
                             axes = axes_of_view(stand_in, std::get<ArrayView>(function.captures()[place]));
      for (size_t i = 0; i < indices.size(); ++i) {
        const char letter = indices[i] == b ? 'b' : indices[i] == b + 1 ? 'h' : '*';
        char& known = letters[axes.at(i)];
        known = known == '?' || known == letter ? letter : '*';
      }
    }
  }
  std::ranges::replace(letters, '?', '*');
  return letters;
}

// One shard's view of the functions. Its place is read at run time, so all shards share one program.
struct Shard {
  const std::vector<Array>& stand_ins;
  const std::vector<Array>& operands;
  const Array& place;
  int64_t last_sample, last_head;  // at which any shard starts

  // `arguments[b]` is the shard's own sample, and the next its own head.
  lang::Expr call(const lang::Function& function, const std::vector<lang::Expr>& arguments, int b) const {
    std::vector<lang::Expr> whole = arguments;
    if (function.reads(b)) whole[b] = from(arguments[b], kFirstSample, last_sample);
    if (function.reads(b + 1)) whole[b + 1] = from(arguments[b + 1], kFirstHead, last_head);
    const lang::Tracer::FunctionData& data = lang::Tracer::data_of(function);
    std::vector<Array> parts(data.captures.size());
    for (size_t i = 0; i < parts.size(); ++i)
      if (const auto* view = std::get_if<ArrayView>(&data.captures[i])) parts[i] = part_of({*view, data.owners[i]});
    return analysis::inline_over_parts(function, parts, whole, arguments);
  }

  // The bounds let the compiler prove reads of tables in range.
  lang::Expr from(const lang::Expr& index, int word, int64_t last) const {
    if (last == 0) return index;
    return index + clamp(cast(lang::Table(place)(lang::constant(word, DType::I64)), DType::I64), 0, last);
  }

  Array part_of(const Array& table) const {
    for (size_t i = 0; i < stand_ins.size(); ++i) {
      if (!is_view_of(stand_ins[i], ArrayView(table))) continue;
      const Array& operand = operands.at(i);
      std::vector<int64_t> shape, strides;
      for (const int axis : axes_of_view(stand_ins[i], table)) {
        shape.push_back(operand.shape[axis]);
        strides.push_back(operand.strides[axis]);
      }
      return {{operand.data, operand.dtype, shape, strides, operand.device}, operand.owner()};
    }
    return table;
  }
};

// The operands are the stand-ins' arrays, which may be cut along the axes that `axes_read` names.
Options on_shard(Options options, const std::vector<Array>& stand_ins, const std::vector<Array>& operands,
                 const Array& place, int64_t last_sample, int64_t last_head) {
  using lang::Expr;
  using masking::MaskData;
  const Shard shard{stand_ins, operands, place, last_sample, last_head};
  const auto move = [&](lang::Function& function) {
    function = MaskData::trace([&](const std::vector<Expr>& at) { return shard.call(function, at, masking::kBatch); });
  };
  if (const MaskData* whole = MaskData::of(options.mask)) {
    MaskData mask = *whole;
    move(mask.function);
    for (lang::Function& key : mask.sort_keys) move(key);
    // The whole call has been checked against these sizes.
    mask.plan = nullptr;
    mask.dense_shapes.clear();
    options.mask = MaskData::wrap(std::move(mask));
  }
  if (options.score) {
    options.score = Score([&](const Expr& s, const Expr& b, const Expr& h, const Expr& i, const Expr& j) {
      return shard.call(options.score->function(), {s, b, h, i, j}, kScoresBatch);
    });
  }
  options.seed = options.keep(place);
  return options;
}

}  // namespace

void bind_shards(nb::module_& module) {
  module.def("axes_read", axes_read);
  module.def("on_shard", on_shard);
}

}  // namespace zellige::python
