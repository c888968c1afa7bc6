// The sorted mask is the user's, with each position looked up in its order. Its keys are looked up too, in tables of
// their sorted values, whose minima and maxima then settle most blocks. All orders, the first one too, differ only in
// those tables, so one compiled planner judges them all, on a few rows of blocks.
#include "masks/sorting.h"

#include <algorithm>
#include <numeric>

#include "masks/plan_cache.h"
#include "zellige/memory.h"

namespace zellige::masking {
namespace {

using lang::Expr;

constexpr int kMostKeys = 6;
constexpr int kTablesAdded = 3;  // to a mask, besides those of its keys: the two orders and the offsets
// Keys are not sought among fewer tokens than these.
constexpr int64_t kFewestTokens = 128, kFewestPairs = 1 << 18;
constexpr int64_t kManyTokens = 1 << 17;
constexpr double kFewOpenBlocks = 6;
constexpr double kLeastShareSaved = 0.1;
constexpr double kMaxUnplannedPairs = 0x1p34;  // past which a sorting's visits are too many to keep without a plan

double cost_of(const Orders& orders, const Extents& extents, const SortingCosts& costs) {
  return (orders[kQueries].moves ? costs.query * static_cast<double>(extents.q_len) : 0) +
         (orders[kKeys].moves ? costs.key * static_cast<double>(extents.kv_len) : 0);
}

bool moves_any(const Orders& orders) { return orders[kQueries].moves || orders[kKeys].moves; }

Expr read_token(const Array& table, const std::vector<Expr>& at, Side side) {
  std::vector<int64_t> shape;
  std::vector<Expr> indices;
  for (const Parameter axis : {kBatch, kHead}) {
    if (table.shape[axis] == 1) continue;
    shape.push_back(table.shape[axis]);
    indices.push_back(at[axis]);
  }
  shape.push_back(table.shape[2]);
  indices.push_back(at[side == kQueries ? kRow : kKey]);
  return lang::Table(Array({table.data, table.dtype, shape, table.device}, table.owner())).gather(indices);
}

// The clamp changes nothing, but lets arithmetic on it take 32 bits.
Expr read_position(const Orders& orders, const std::vector<Expr>& at, Side side) {
  const Expr position = read_token(orders[side].positions, at, side);
  return cast(clamp(position, lang::constant(0, DType::I32), lang::constant(kMaxLength, DType::I32)), DType::I64);
}

int64_t heads_sharing(const Array& positions) {
  const int64_t heads = positions.shape[1], length = positions.shape[2];
  if (heads == 1) return 0;
  if (!positions.device.is_cpu()) return 1;
  int64_t run = heads;
  for (int64_t plane = 1; plane < positions.shape[0] * heads; ++plane) {
    const int32_t* own = static_cast<const int32_t*>(positions.data) + plane * length;
    if (!std::equal(own, own + length, own - length)) run = std::gcd(run, plane % heads);
  }
  return run;
}

// All is done on the tokens' device.
class Sorter {
 public:
  Sorter(const MaskData& mask, const Tokens& tokens, const Stream& stream)
      : mask_(mask),
        tokens_(tokens),
        stream_(stream),
        found_(analysis::find_sort_keys(
            mask.function, {{{kQuery, kRow}, {kKey}}},
            std::min(kMostKeys, lang::kMaxTables - kTablesAdded - count_tables(mask.function)))),
        values_(evaluate_keys(found_.keys, tokens, stream)) {}

  std::shared_ptr<Sorting> by_named_keys() const {
    const std::vector<TokenKey> keys{{kQueries, mask_.sort_keys[kQueries]}, {kKeys, mask_.sort_keys[kKeys]}};
    const std::vector<Array> values = evaluate_keys(keys, tokens_, stream_);
    const Orders orders = tokens_.device.is_cpu() ? sort(keys, values, {kQueries, kKeys})
                                                  : Orders{sort_on_device(values[kQueries], stream_),
                                                           sort_on_device(values[kKeys], stream_)};
    std::shared_ptr<Sorting> sorting = make(orders);
    sorting->description = "the given key";
    if (!mask_.sort_keys[kKeys].reads(kHead)) sorting->heads_sharing_keys = 0;
    return sorting;
  }

  std::shared_ptr<Sorting> by_choice(const KeyChoice& choice) const { return make(sort(found_.keys, values_, choice)); }

  // The best candidate, and then the best second one to break its ties.
  std::shared_ptr<Sorting> by_best_keys() const {
    if (std::ranges::all_of(values_, is_ascending)) return std::make_shared<Sorting>();
    const Workload unsorted = sample(*make(sort(found_.keys, values_, {})));
    const auto queries = static_cast<double>(tokens_.extents.q_len);
    std::shared_ptr<Sorting> best = std::make_shared<Sorting>();
    double least_cost = (1 - kLeastShareSaved) * unsorted.visited * queries;
    for (int round = 0; round < 2 && (round == 0 || !best->choice.empty()); ++round) {
      const KeyChoice first = best->choice;
      for (const KeyChoice& candidate : found_.candidates) {
        if (candidate == first || unsorted.visible * queries >= least_cost) continue;
        KeyChoice choice = first;
        choice.insert(choice.end(), candidate.begin(), candidate.end());
        const Orders orders = sort(found_.keys, values_, choice);
        const double moving = cost_of(orders, tokens_.extents, {});
        if (!moves_any(orders) || unsorted.visible * queries + moving >= least_cost) continue;
        const std::shared_ptr<Sorting> trial = make(orders);
        const double visited = sample(*trial).visited;
        if (visited * queries + moving >= least_cost) continue;
        least_cost = visited * queries + moving;
        best = trial;
        best->choice = choice;
        best->pairs_saved = (unsorted.visited - visited) * queries;
      }
    }
    best->description = describe(best->choice);
    return best;
  }

 private:
  static bool is_ascending(const Array& values) {
    const int64_t* all = static_cast<const int64_t*>(values.data);
    for (int64_t first = 0; first < values.size(); first += values.shape[2])
      if (!std::is_sorted(all + first, all + first + values.shape[2])) return false;
    return true;
  }

  Workload sample(const Sorting& sorting) const {
    return sample_workload(MaskData::of(sorting.mask)->function, tokens_.extents);
  }

  Orders sort(const std::vector<TokenKey>& keys, const std::vector<Array>& values, const KeyChoice& choice) const {
    std::array<std::vector<ArrayView>, 2> by_side;
    for (const int number : choice) by_side[keys[number].side].push_back(values[number]);
    const Planes planes{values[0].shape[0], values[0].shape[1]};
    return {sort_on_host(by_side[kQueries], planes, tokens_.extents.q_len),
            sort_on_host(by_side[kKeys], planes, tokens_.extents.kv_len)};
  }

  std::string describe(const KeyChoice& choice) const {
    std::string text;
    for (const int number : choice) {
      const std::string& description = found_.keys[number].description;
      if (!text.ends_with(description)) text += (text.empty() ? "" : ", then ") + description;
    }
    return text;
  }

  Expr offset_of(const Expr& b) const {
    const std::optional<ArrayView>& array = tokens_.offset.array;
    return array ? clamp(cast(lang::Table(*array)(b), DType::I64), -kMaxOffset, kMaxOffset) : tokens_.offset.number;
  }

  std::shared_ptr<Sorting> make(const Orders& orders) const {
    std::vector<Array> sorted_values(values_.size());
    for (size_t number = 0; number < values_.size(); ++number) {
      const TokenKey& key = found_.keys[number];
      if (key.term) sorted_values[number] = in_order(values_[number], orders[key.side], stream_);
    }
    const auto visible = [&](const std::vector<Expr>& at) {
      std::map<analysis::Term, Expr> known;
      for (size_t number = 0; number < values_.size(); ++number) {
        const TokenKey& key = found_.keys[number];
        if (!key.term) continue;
        const Expr value = read_token(sorted_values[number], at, static_cast<Side>(key.side));
        known.emplace(*key.term, cast(value, key.term_dtype));
      }
      const Expr row = read_position(orders, at, kQueries), j = read_position(orders, at, kKeys);
      return analysis::inline_knowing(mask_.function, {at[kBatch], at[kHead], row + offset_of(at[kBatch]), j, row},
                                      known);
    };
    auto sorting = std::make_shared<Sorting>();
    sorting->orders = orders;
    sorting->mask = MaskData::wrap({.function = MaskData::trace(visible), .buffers = mask_.buffers});
    sorting->heads_sharing_keys = heads_sharing(orders[kKeys].positions);
    return sorting;
  }

  const MaskData& mask_;
  const Tokens& tokens_;
  const Stream& stream_;
  analysis::FoundKeys found_;
  std::vector<Array> values_;  // of those keys
};

// Sorting saves only partly masked blocks, and runs of tokens leave about four of those in a row in any order. Judging
// the orders of so many tokens would take longer than planning them, and more memory.
bool is_long_and_in_runs(const MaskData& mask, const Tokens& tokens) {
  const Extents& extents = tokens.extents;
  if (std::min(extents.q_len, extents.kv_len) < kManyTokens || count_tables(mask.function) == 0) return false;
  return !analysis::find_sort_keys(mask.function, {{{kQuery, kRow}, {kKey}}}, 1).keys.empty() &&
         sample_open_blocks(mask.function, extents, tokens.offset) < kFewOpenBlocks;
}

// On the host, and kept if it can be. It has no mask if no order was worth having.
std::shared_ptr<const Sorting> kept_sorting(const MaskData& mask, const Tokens& tokens, const Stream& stream) {
  const auto make = [&] {
    const Reading reading(mask.buffers, stream);
    if (mask.sort_keys.empty() && is_long_and_in_runs(mask, tokens)) return std::make_shared<Sorting>();
    const Sorter sorter(mask, tokens, stream);
    return mask.sort_keys.empty() ? sorter.by_best_keys() : sorter.by_named_keys();
  };
  const Extents& extents = tokens.extents;
  const std::optional<std::string> key = cache_key(mask, extents, tokens.offset);
  if (!key || tokens.kv_lens || !tokens.device.is_cpu()) return make();
  static auto& unplanned = *new LruCache<const Sorting>(kDerivationsKept);
  LruCache<const Sorting>& cache = mask.plan ? mask.plan->sortings : unplanned;
  if (std::shared_ptr<const Sorting> found = cache.find(*key)) return found;

  const std::shared_ptr<Sorting> sorting = make();
  if (const MaskData* sorted = MaskData::of(sorting->mask)) {
    const double pairs =
        static_cast<double>(sorting->orders[kQueries].positions.size()) * static_cast<double>(extents.kv_len);
    if (!mask.plan && pairs > kMaxUnplannedPairs) return sorting;
    MaskData planned = *sorted;
    planned.plan = std::make_shared<PlanState>(extents);
    sorting->mask = MaskData::wrap(std::move(planned));
  }
  return cache.insert(*key, sorting);
}

double live_share(const ArrayView& kv_lens, int64_t kv_len) {
  int64_t live = 0;
  for (int64_t b = 0; b < kv_lens.shape[0]; ++b) live += std::clamp<int64_t>(integer_at(kv_lens, {b}), 0, kv_len);
  return static_cast<double>(live) / static_cast<double>(kv_lens.shape[0] * kv_len);
}

std::shared_ptr<const Sorting> chosen_sorting(const MaskData& mask, const Tokens& tokens, const SortingCosts& costs) {
  const Extents& extents = tokens.extents;
  if (std::min(extents.q_len, extents.kv_len) < kFewestTokens || extents.q_len * extents.kv_len < kFewestPairs)
    return nullptr;
  std::shared_ptr<const Sorting> sorting = kept_sorting(mask, {extents, tokens.offset}, {});
  if (sorting->choice.empty()) return nullptr;
  const double saved = sorting->pairs_saved * (tokens.kv_lens ? live_share(*tokens.kv_lens, extents.kv_len) : 1);
  if (saved < cost_of(sorting->orders, extents, costs) + costs.head) return nullptr;
  if (!tokens.kv_lens || !sorting->orders[kKeys].moves) return sorting;
  return Sorter(mask, tokens, {}).by_choice(sorting->choice);
}

}  // namespace

std::shared_ptr<const Sorting> sorting_for(const MaskData& mask, const Tokens& given, const Stream& stream,
                                           const SortingCosts& costs) {
  const Extents& extents = given.extents;
  const bool is_empty = extents.q_len == 0 || extents.kv_len == 0 || extents.batch == 0 || extents.heads == 0;
  if (is_empty || !mask.host_masks.empty() || count_tables(mask.function) + kTablesAdded > lang::kMaxTables)
    return nullptr;

  Tokens tokens = given;
  const std::vector<lang::Function> functions = mask.functions();
  if (std::ranges::none_of(functions, [](const lang::Function& each) { return each.reads(kQuery); }))
    tokens.offset = {};
  const bool needs_device =
      (tokens.kv_lens && !tokens.kv_lens->device.is_cpu()) ||
      std::ranges::any_of(functions, [&](const lang::Function& each) { return reads_device(each, tokens.offset); });
  if (!needs_device) tokens.device = Device::cpu();
  if (!mask.sort_keys.empty()) return kept_sorting(mask, tokens, stream);
  return mask.seeks_sort_keys && !needs_device ? chosen_sorting(mask, tokens, costs) : nullptr;
}

Sorting::Upload orders_on(Device device, const Sorting& sorting, const Stream& stream) {
  Sorting::Upload upload{sorting.orders};
  if (sorting.orders[kQueries].positions.device == device) return upload;
  const bool is_kept = device.is_cuda() && MaskData::of(sorting.mask)->plan;
  std::string key;
  if (const auto found = is_kept ? find_on(device, stream, sorting.uploads, key) : nullptr) return *found;
  for (Order& order : upload.orders) {
    for (Array* table : {&order.positions, &order.places})
      *table = is_kept ? snapshot(*table, device, upload.buffers, stream) : scratch_copy(*table, device, stream);
  }
  return is_kept ? *sorting.uploads.insert(key, std::make_shared<const Sorting::Upload>(upload)) : upload;
}

}  // namespace zellige::masking
