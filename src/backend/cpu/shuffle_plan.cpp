#include "backend/cpu/shuffle_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "zellige/support.h"

namespace zellige::cpu {
namespace {

constexpr int kMaxPeriod = 8, kMaxCases = 16;
constexpr int kMaxSharingVectors = 4;  // those of one trip of a loop
constexpr int kMaxPermutedVectors = 2;

ShuffleCase case_at(const ShufflePlan& plan, int col) {
  ShuffleCase made{.picks = std::vector(plan.lanes, ShuffleCase::kPadding)};
  for (int lane = 0; lane < plan.lanes && col + lane < plan.indices->size(); ++lane) {
    const auto place = plan.operands.place_of((*plan.indices)[col + lane]);
    made.picks[lane] = ShuffleCase::kZero;
    if (!place) continue;
    const int start = place->position / plan.lanes * plan.lanes;
    const auto holds_it = [&](const ShuffleCase::Source& source) {
      return source.tile == place->tile && source.col == start;
    };
    const int number = static_cast<int>(std::ranges::find_if(made.sources, holds_it) - made.sources.begin());
    if (number == made.sources.size()) made.sources.push_back({place->tile, start});
    made.picks[lane] = number * plan.lanes + place->position - start;
  }
  return made;
}

bool try_to_extend(ShuffleCase& run, const ShuffleCase& next) {
  const auto agree = [](int pick, int other) { return pick == other || other == ShuffleCase::kPadding; };
  const auto follows = [&](const ShuffleCase::Source& source, const ShuffleCase::Source& other) {
    return source.tile == other.tile && (run.count == 1 || other.col == source.col + run.count * source.step);
  };
  if (!std::ranges::equal(run.picks, next.picks, agree) || !std::ranges::equal(run.sources, next.sources, follows))
    return false;
  for (size_t i = 0; run.count == 1 && i < run.sources.size(); ++i)
    run.sources[i].step = next.sources[i].col - run.sources[i].col;
  ++run.count;
  return true;
}

int vectors_in(const ShufflePlan& plan) { return static_cast<int>(ceil_div(std::ssize(*plan.indices), plan.lanes)); }

std::vector<ShuffleCase> cases_of_all_phases(const ShufflePlan& plan, int period) {
  std::vector<ShuffleCase> all;
  for (int phase = 0; phase < std::min(period, vectors_in(plan)); ++phase) {
    const int count = ceil_div(vectors_in(plan) - phase, period);
    for (ShuffleCase& each : plan.cases(phase * plan.lanes, period * plan.lanes, count)) all.push_back(std::move(each));
  }
  return all;
}

// Otherwise a fused tile would be computed again for another trip.
bool shares_sources_only_within_periods(const ShufflePlan& plan) {
  std::map<std::pair<int, int>, int> periods;
  for (int vector = 0; vector < vectors_in(plan); ++vector) {
    for (const ShuffleCase::Source& source : case_at(plan, vector * plan.lanes).sources) {
      const int period = vector / plan.period;
      if (periods.try_emplace({source.tile, source.col}, period).first->second != period) return false;
    }
  }
  return plan.period <= kMaxSharingVectors;
}

bool try_shuffles(ShufflePlan& plan) {
  std::vector<ShuffleCase> fewest = cases_of_all_phases(plan, 1);
  // Two vectors with different lanes are two cases either way, but may share their sources.
  for (int period = 2; period <= std::min(kMaxPeriod, vectors_in(plan)) && fewest.size() > plan.period; ++period) {
    std::vector<ShuffleCase> cases = cases_of_all_phases(plan, period);
    if (cases.size() > fewest.size() || (cases.size() == fewest.size() && cases.size() > period)) continue;
    fewest = std::move(cases);
    plan.period = period;
  }
  if (fewest.size() > kMaxCases) return false;
  if (shares_sources_only_within_periods(plan))
    for (const ShuffleCase& each : fewest) plan.copies += static_cast<int>(each.sources.size());
  return true;
}

bool is_uniform_in_vectors(const ShufflePlan& plan) {
  const std::vector<int64_t>& indices = *plan.indices;
  for (size_t i = 0; i < indices.size(); ++i)
    if (indices[i] != indices[i / plan.lanes * plan.lanes]) return false;
  return true;
}

}  // namespace

ShufflePlan::ShufflePlan(const ir::Program& program, const ir::Definitions& definition, const ir::Op& op,
                         const Target& target)
    : operands(program, op), lanes(target.lanes), indices(ir::known_indices(program, definition, op)) {
  const bool indices_fill_lanes = program.type(operands.indices).cols() > 1;
  const ir::Type& first = program.type(operands.tiles[0]);
  if (operands.axis == 0) {
    if (indices_fill_lanes) return;
    path = Path::Rows;
    if (indices && std::set(indices->begin(), indices->end()).size() == indices->size())
      copies = static_cast<int>(operands.tiles.size());
  } else if (!indices_fill_lanes || (indices && is_uniform_in_vectors(*this))) {
    path = Path::Elements;
  } else if (indices && try_shuffles(*this)) {
    path = Path::Shuffles;
  } else {
    period = 1;
    const bool is_short = first.cols() > 1 && first.cols() <= kMaxPermutedVectors * lanes;
    if (has_x86_vectors(target) && operands.tiles.size() == 1 && bytes_of(first.dtype) <= 4 && is_short)
      path = Path::Permutes;
  }
}

std::vector<ShuffleCase> ShufflePlan::cases(int col, int step, int count) const {
  std::vector<ShuffleCase> all;
  for (int i = 0; i < count; ++i) {
    ShuffleCase next = case_at(*this, col + i * step);
    if (all.empty() || !try_to_extend(all.back(), next)) all.push_back(std::move(next));
  }
  return all;
}

}  // namespace zellige::cpu
