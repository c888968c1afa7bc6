#include "attention/sorted_problem.h"

#include <algorithm>

#include "zellige/memory.h"
#include "zellige/target.h"

namespace zellige::attend {
namespace {

using masking::kKeys;
using masking::kQueries;
using masking::Side;

// A token's rows take as long to move as this many pairs take on tensor cores, going by an H200's bandwidth.
constexpr double kPairsPerTokenOnTensorCores = 448, kPairsPerTokenOnGpu = 64;
// Multiply-adds that a call must save, to repay its further launches and their one compile.
constexpr double kLeastWork = 0x1p26, kLeastWorkOnTensorCores = 0x1p32;
// A mask that reads tables is judged anew in each call unless it is a plan, so its call must be this much larger.
constexpr double kLeastWorkToJudge = 0x1p29;

masking::SortingCosts costs_of(const Problem& problem, const Target& target) {
  const ArrayView &q = problem.q, &k = problem.k;
  const bool has_tensor_cores = target.is_gpu() && q.dtype != DType::F32;
  masking::SortingCosts costs;
  if (target.is_gpu()) costs.query = costs.key = has_tensor_cores ? kPairsPerTokenOnTensorCores : kPairsPerTokenOnGpu;
  costs.key *= static_cast<double>(k.shape[1]) / static_cast<double>(q.shape[1]);
  costs.head = (has_tensor_cores ? kLeastWorkOnTensorCores : kLeastWork) /
               static_cast<double>(q.shape[0] * q.shape[1] * (q.shape[3] + problem.v.shape[3]));
  return costs;
}

bool is_worth_judging(const Problem& problem, const masking::MaskData& mask, const masking::SortingCosts& costs) {
  const int64_t pairs = problem.q.shape[2] * problem.k.shape[2];
  if (static_cast<double>(pairs) < costs.head) return false;
  const double work =
      static_cast<double>(problem.q.shape[0] * problem.q.shape[1] * (problem.q.shape[3] + problem.v.shape[3])) *
      static_cast<double>(pairs);
  const bool is_kept = (mask.plan || masking::count_tables(mask.function) == 0) && !problem.offset.array;
  if (!is_kept && work < kLeastWorkToJudge) return false;
  // Out of order, a bias with an entry for each pair would be read one cache line for each entry.
  const auto is_dense = [&](const Argument& capture) {
    return std::holds_alternative<ArrayView>(capture) && std::get<ArrayView>(capture).size() >= pairs;
  };
  return !problem.options.score || std::ranges::none_of(problem.options.score->function().captures(), is_dense);
}

}  // namespace

std::unique_ptr<SortedProblem> SortedProblem::if_it_pays(const Problem& given, Pass pass, const Target& target) {
  const masking::MaskData* mask = masking::MaskData::of(given.mask);
  if (mask == nullptr || given.q.size() == 0 || given.sequences != nullptr) return nullptr;
  const masking::SortingCosts costs = costs_of(given, target);
  if (mask->sort_keys.empty() && !is_worth_judging(given, *mask, costs)) return nullptr;
  std::shared_ptr<const masking::Sorting> sorting = masking::sorting_for(
      *mask, {given.extents(), given.offset, given.kv_lens, given.q.device}, given.options.stream, costs);
  // The heads of a group share their keys, and so must share one order of them.
  if (!sorting || sorting->heads_sharing_keys % (given.q.shape[1] / given.k.shape[1]) != 0) return nullptr;
  return std::make_unique<SortedProblem>(given, std::move(sorting), pass, target);
}

SortedProblem::SortedProblem(const Problem& given, std::shared_ptr<const masking::Sorting> sorting, Pass pass,
                             const Target& target)
    : given_(given),
      sorting_(std::move(sorting)),
      upload_(masking::orders_on(given.q.device, *sorting_, given.options.stream)),
      reading_(upload_.buffers, given.options.stream),
      problem_(given) {
  problem_.has_batch = true;
  problem_.layout = Layout::BHSD;
  problem_.mask = sorting_->mask;
  problem_.positions = {for_each_head(kQueries, upload_.orders[kQueries].positions),
                        for_each_head(kKeys, upload_.orders[kKeys].positions)};
  // A GPU's fast transfers take whole tiles. A few queries are packed, and the deterministic grid visits keys.
  LeftInPlace& stay = problem_.left_in_place;
  if (!target.is_gpu()) {
    stay.queries = upload_.orders[kQueries].moves && given.q.shape[2] > kFewQueries;
    stay.keys = upload_.orders[kKeys].moves && pass == Pass::Backward && !given.options.deterministic;
  }
  problem_.q = copy_of(kQueries, given.q, stay.queries && pass == Pass::Forward);
  problem_.k = copy_of(kKeys, given.k, stay.keys);
  problem_.v = copy_of(kKeys, given.v, stay.keys);
}

AttentionOutputs SortedProblem::copy_of(const AttentionOutputs& outputs) {
  const bool stay = problem_.left_in_place.queries;
  AttentionOutputs sorted{copy_of(kQueries, given_.canonical(outputs.out), stay)};
  for (const auto rows : {&AttentionOutputs::lse, &AttentionOutputs::lse_remainder})
    if (const std::optional<ArrayView>& array = outputs.*rows)
      sorted.*rows = copy_of(kQueries, given_.canonical(*array), stay);
  return sorted;
}

AttentionCotangents SortedProblem::copy_of(const AttentionCotangents& cotangents) {
  AttentionCotangents sorted{copy_of(kQueries, given_.canonical(cotangents.out), false)};
  if (cotangents.lse) sorted.lse = copy_of(kQueries, given_.canonical(*cotangents.lse), problem_.left_in_place.queries);
  return sorted;
}

AttentionOutputs SortedProblem::room_for(const AttentionOutputs& outputs) {
  const bool stay = problem_.left_in_place.queries;
  AttentionOutputs sorted{room_for(kQueries, given_.canonical(outputs.out), stay)};
  if (outputs.lse) sorted.lse = room_for(kQueries, given_.canonical(*outputs.lse), stay);
  if (outputs.lse_remainder && given_.options.score)
    sorted.lse_remainder = room_for(kQueries, given_.canonical(*outputs.lse_remainder), stay);
  return sorted;
}

AttentionGradientViews SortedProblem::room_for(const AttentionGradientViews& gradients) {
  const LeftInPlace stay = problem_.left_in_place;
  return {room_for(kQueries, given_.canonical(gradients.q), stay.queries),
          room_for(kKeys, given_.canonical(gradients.k), stay.keys),
          room_for(kKeys, given_.canonical(gradients.v), stay.keys), gradients.sinks, gradients.tables};
}

// As gathers too, so that the stores are whole tiles.
void SortedProblem::unsort_results() const {
  for (const auto& [side, sorted, unsorted] : results_)
    masking::take_tokens(sorted, for_each_head(side, upload_.orders[side].places), unsorted, given_.options.stream);
}

ArrayView SortedProblem::copy_of(Side side, const ArrayView& array, bool stays) {
  const masking::Order& order = upload_.orders[side];
  if (stays || !order.moves) return array;
  const ArrayView sorted = allocate_like(array);
  masking::take_tokens(array, for_each_head(side, order.positions), sorted, given_.options.stream);
  return sorted;
}

ArrayView SortedProblem::room_for(Side side, const ArrayView& array, bool stays) {
  if (stays || !upload_.orders[side].moves) return array;
  return results_.emplace_back(Result{side, allocate_like(array), array}).sorted;
}

ArrayView SortedProblem::allocate_like(const ArrayView& array) {
  const std::vector<int64_t> shape(array.shape.begin(), array.shape.begin() + array.rank);
  return scratch_.emplace_back(scratch_array(array.dtype, shape, array.device, given_.options.stream));
}

ArrayView SortedProblem::for_each_head(Side side, const ArrayView& table) const {
  const ArrayView& tokens = side == kQueries ? given_.q : given_.k;
  ArrayView view = table;
  for (const int axis : {0, 1}) {
    view.strides[axis] *= table.shape[axis] == 1 ? 0 : table.shape[axis] / tokens.shape[axis];
    view.shape[axis] = tokens.shape[axis];
  }
  return view;
}

}  // namespace zellige::attend
