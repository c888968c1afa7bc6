#include <algorithm>
#include <utility>

#include "masks/mask_data.h"
#include "ring/place.h"
#include "zellige/analysis.h"

namespace zellige {
namespace {

constexpr int kScoresBatch = 1;  // the parameter `b` of a score function. As in a mask, `h` is the next

bool is_view_of(const ArrayView& whole, const Argument& capture) {
  const auto* view = std::get_if<ArrayView>(&capture);
  return view != nullptr && view->device == whole.device && view->data == whole.data;
}

// The table's axis for each of its view's. A bool mask drops those of size 1.
std::vector<int> axes_of_view(const ArrayView& whole, const ArrayView& view) {
  std::vector<int> axes;
  for (int axis = 0; axis < whole.rank; ++axis)
    if (view.rank == whole.rank || whole.shape[axis] != 1) axes.push_back(axis);
  return axes;
}

// One shard's view of the functions.
struct Shard {
  const std::vector<Array>& tables;
  const std::vector<Array>& parts;
  const Array& place;
  int64_t last_sample, last_head;  // at which any shard starts

  // `arguments[b]` is the shard's own sample, and the next its own head.
  lang::Expr call(const lang::Function& function, const std::vector<lang::Expr>& arguments, int b) const {
    std::vector<lang::Expr> whole = arguments;
    if (function.reads(b)) whole[b] = from(arguments[b], PlaceWord::FirstSample, last_sample);
    if (function.reads(b + 1)) whole[b + 1] = from(arguments[b + 1], PlaceWord::FirstHead, last_head);
    std::vector<Array> read(function.captures().size());
    for (int i = 0; i < read.size(); ++i)
      if (const std::optional<Array> table = function.table_at(i)) read[i] = part_of(*table);
    return analysis::inline_over_parts(function, read, whole, arguments);
  }

  lang::Expr from(const lang::Expr& index, PlaceWord word, int64_t last) const {
    return last == 0 ? index : index + start_in(place, word, last);
  }

  Array part_of(const Array& table) const {
    for (size_t i = 0; i < tables.size(); ++i) {
      if (!is_view_of(tables[i], ArrayView(table))) continue;
      const Array& part = parts.at(i);
      std::vector<int64_t> shape, strides;
      for (const int axis : axes_of_view(tables[i], table)) {
        shape.push_back(part.shape[axis]);
        strides.push_back(part.strides[axis]);
      }
      return {{part.data, part.dtype, shape, strides, part.device}, part.owner()};
    }
    return table;
  }
};

}  // namespace

std::string axes_read(const AttentionOptions& options, const ArrayView& table) {
  std::vector<std::pair<lang::Function, int>> functions;
  if (const auto* mask = masking::MaskData::of(options.mask))
    for (const lang::Function& function : mask->functions()) functions.emplace_back(function, masking::kBatch);
  if (options.score) functions.emplace_back(options.score->function(), kScoresBatch);
  std::string letters(table.rank, '?');
  for (const auto& [function, b] : functions) {
    for (int place = 0; place < function.captures().size(); ++place) {
      if (!is_view_of(table, function.captures()[place])) continue;
      const std::vector<int> indices = analysis::direct_indices(function, place),
                             axes = axes_of_view(table, std::get<ArrayView>(function.captures()[place]));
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

AttentionOptions on_shard(AttentionOptions options, const std::vector<Array>& tables, const std::vector<Array>& parts,
                          const Array& place, int64_t last_sample, int64_t last_head) {
  using lang::Expr;
  using masking::MaskData;
  const Shard shard{tables, parts, place, last_sample, last_head};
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
  options.seed = ArrayView(place);
  return options;
}

}  // namespace zellige
