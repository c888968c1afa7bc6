#include "masks/sequences.h"

#include <bit>
#include <cmath>

#include "masks/positions.h"
#include "zellige/cache.h"
#include "zellige/named_arguments.h"
#include "zellige/support.h"

namespace zellige::masking {
namespace {

using namespace lang;

enum EntryField : uint8_t { kSequence, kFirstEntry, kEntryCount, kQueryOrigin, kQueryCount, kKeyOrigin, kKeyCount };
constexpr int kEntryFields = kKeyCount + 1;
// How many of the last queries and of the last keys are spoilt, and whether anything is.
enum FaultField : uint8_t { kSpoiltQueries, kSpoiltKeys, kHasFault, kFaultFields };
constexpr int kEntriesAtOnce = 32, kSpoilingWorkers = 64;

struct BoundsTypes {
  DType cumulative;
  std::optional<DType> used;

  bool operator==(const BoundsTypes&) const = default;
};

std::optional<Ref> vector_if(const std::string& name, std::optional<DType> dtype) {
  return dtype ? std::optional(input(name, *dtype, {kAnySize})) : std::nullopt;
}

// Sequences::Bounds, inside a kernel. `b` may be a tile.
struct TracedBounds {
  TracedBounds(const std::string& side, const BoundsTypes& types)
      : cumulative(input(side + "_bounds", types.cumulative, {kAnySize})),
        used(vector_if(side + "_used", types.used)),
        total(parameter(side + "_total", DType::I64)) {}

  Expr count() const { return cumulative.size(0) - 1; }
  Expr origin(const Expr& b) const { return cast(cumulative.at({b}), DType::I64); }
  Expr length(const Expr& b) const { return used ? cast(used->at({b}), DType::I64) : origin(b + 1) - origin(b); }

  Expr is_faulty(const Expr& b) const {
    const Expr begin = origin(b), end = origin(minimum(b + 1, count()));
    const Expr strays = (begin < 0) | (end < begin) | (end > total);
    return used ? strays | (length(b) < 0) | (length(b) > end - begin) : strays;
  }

  // Run 2b + 1 is sequence b, and run 2b is the tokens between it and the one before.
  SequenceBlocks::Tokens run(const Expr& number) const {
    const Expr b = number >> 1, is_sequence = (number & 1) == 1;
    const Expr gap = where(b == 0, 0, origin(b - 1) + length(b - 1));
    return {where(is_sequence, origin(b), gap),
            where(is_sequence, length(b), where(b == count(), total, origin(b)) - gap)};
  }

  Ref cumulative;
  std::optional<Ref> used;
  Expr total;
};

// The least that `value` gives from `begin` up to `end`, or `most`.
Expr least_over(const Expr& begin, const Expr& end, const Expr& most, const std::function<Expr(const Expr&)>& value) {
  Var least(full(1, kEntriesAtOnce, most));
  loop(0, ceil_div(end - begin, kEntriesAtOnce), [&](const Expr& step) {
    const Expr n = begin + step * kEntriesAtOnce + col_indices(kEntriesAtOnce);
    least = minimum(least, where(n < end, value(n), most));
  });
  return to_scalar(min(least, 1));
}

struct Cutter {
  Cutter(const BoundsTypes& of_queries, const BoundsTypes& of_keys, std::optional<DType> offset_dtype)
      : queries("q", of_queries), keys("kv", of_keys), offsets(vector_if("q_offset", offset_dtype)) {}

  // Gives how many runs lie before the first fault.
  Expr find_faults() const {
    const Expr bounds = queries.count() + 1;
    const Expr first = least_over(0, bounds, bounds, [&](const Expr& b) {
      Expr is_faulty = queries.is_faulty(b) | keys.is_faulty(b);
      if (offsets) {
        const Expr offset = cast(offsets->at({b}), DType::I64);
        is_faulty = is_faulty | (offset < -kMaxOffset) | (offset > kMaxOffset);
      }
      return where(is_faulty, b, bounds);
    });
    // A later bound may reach back into a sequence that is sound.
    for (const auto& [field, side] : {std::pair(kSpoiltQueries, &queries), std::pair(kSpoiltKeys, &keys)}) {
      const auto origin = [side = side](const Expr& b) { return where(b == 0, 0, maximum(side->origin(b), 0)); };
      faults.set({+field}, side->total - least_over(first, bounds, side->total, origin));
    }
    faults.set({+kHasFault}, cast(first < bounds, DType::I32));
    return where(first == 0, 0, minimum(2 * first + 1, runs));
  }

  void place_runs() const {
    const Expr sound = find_faults();
    Var before(0);
    loop(tiled(firsts.size(0), kEntriesAtOnce), [&](const TileRange& r) {
      const Expr number = r.start + col_indices(kEntriesAtOnce);
      const Expr length = where(by_keys, keys.run(number).length, queries.run(number).length);
      const Expr padded = where(number < sound, length + size - 1, 0);
      const Expr blocks = trunc_div(cast(padded, DType::I32), cast(size, DType::I32));
      firsts.store({cols(r)}, before + cumsum(blocks, 1) - blocks);
      before += to_scalar(sum(blocks, 1));
    });
  }

  void write_entries(const Expr& start) const {
    const Expr entry = start + col_indices(kEntriesAtOnce);
    Var number(full(1, kEntriesAtOnce, constant(0, DType::I64)));  // of the last run that starts at or before it
    loop(0, search_steps, [&](const Expr& step) {
      const Expr later = number + (constant(1, DType::I64) << (search_steps - 1 - step));
      number = where((later <= runs) & (firsts.at({later}) <= entry), later, number);
    });
    const Expr is_live = number < runs, is_sequence = (number & 1) == 1, first = firsts.at({number});
    const auto put = [&](EntryField field, const Expr& value) {
      table.store({+field, cols(start, kEntriesAtOnce)}, value);
    };
    put(kSequence, number >> 1);
    put(kFirstEntry, where(is_live, first, entry));
    put(kEntryCount, where(is_live, firsts.at({number + 1}) - first, 1));
    const auto put_tokens = [&](EntryField origin, EntryField count, const TracedBounds& side, const Expr& is_outer) {
      const Expr has_tokens = is_live & (is_sequence | is_outer);
      const SequenceBlocks::Tokens tokens = side.run(number);
      put(origin, where(has_tokens, tokens.origin, 0));
      put(count, where(has_tokens, tokens.length, 0));
    };
    put_tokens(kQueryOrigin, kQueryCount, queries, ~by_keys);
    put_tokens(kKeyOrigin, kKeyCount, keys, by_keys);
  }

  TracedBounds queries, keys;
  std::optional<Ref> offsets;
  Expr size = maximum(parameter("size", DType::I64), 1), by_keys = parameter("by_keys", DType::Bool);
  Expr search_steps = parameter("search_steps", DType::I64), runs = 2 * queries.count() + 1;
  Ref table = output("table", DType::I32, {kAnySize, kEntryFields}).transpose({1, 0});
  Ref faults = output("faults", DType::I32, {kFaultFields});
  Ref firsts = scratch(DType::I32, {runs + 1});  // each run's first entry, and then the count of all
};

void trace_cutting(const BoundsTypes& of_queries, const BoundsTypes& of_keys, std::optional<DType> offset_dtype) {
  const Cutter cutter(of_queries, of_keys, offset_dtype);
  grid(1, [&](const Expr&) { cutter.place_runs(); }, {.brief = true});
  // So few entries would not repay waking a CPU's threads.
  constexpr int kEntriesOfWorker = 1024;
  const auto write = [&](const TileRange& share) {
    const Expr count = minimum(cutter.table.size(1) - share.start, kEntriesOfWorker);
    loop(0, ceil_div(count, kEntriesAtOnce),
         [&](const Expr& step) { cutter.write_entries(share.start + step * kEntriesAtOnce); });
  };
  grid(tiled(cutter.table.size(1), kEntriesOfWorker), write, {.brief = true});
}

void trace_spoiling(const std::vector<std::pair<FaultField, DType>>& arrays) {
  const Ref faults = input(DType::I32, {kFaultFields});
  std::vector<Ref> outputs;
  outputs.reserve(arrays.size());
  for (const auto& [field, dtype] : arrays) outputs.push_back(output(dtype, {kAnySize, kAnySize, kAnySize}));
  const auto spoil_share = [&](const Expr& worker) {
    for (size_t place = 0; place < arrays.size(); ++place) {
      const Ref& array = outputs[place];
      const Expr count = faults.at({+arrays[place].first});
      loop(0, ceil_div(count - worker, kSpoilingWorkers), [&](const Expr& step) {
        const Expr token = array.size(0) - 1 - worker - step * kSpoilingWorkers;
        loop(0, array.size(1), [&](const Expr& h) {
          loop(tiled(array.size(2), kEntriesAtOnce), [&](const TileRange& r) {
            array.store({token, h, cols(r)}, NAN);
          });
        });
      });
    }
  };
  grid(kSpoilingWorkers, spoil_share, {.brief = true, .rare = true});
}

int64_t longest_of(const Sequences::Bounds& side) {
  if (!side.cumulative.device.is_cpu()) return side.total;
  int64_t longest = 0;
  for (int64_t b = 0; b + 1 < side.cumulative.shape[0]; ++b) longest = std::max(longest, side.length(b));
  return longest;
}

}  // namespace

SequenceBlocks::SequenceBlocks(const std::string& name) : table_(input(name, DType::I32, {kAnySize, kEntryFields})) {}

SequenceBlocks::Entry SequenceBlocks::operator[](const Expr& number) const {
  const auto field = [&](EntryField which) { return table_.at({number, +which}); };
  return {field(kSequence) & INT32_MAX,
          as_position(field(kFirstEntry)),
          clamp(cast(field(kEntryCount), DType::I64), 1, kMaxLength),
          {as_position(field(kQueryOrigin)), as_length(field(kQueryCount))},
          {as_position(field(kKeyOrigin)), as_length(field(kKeyCount))}};
}

Expr SequenceBlocks::most_keys() const {
  const auto negated = [&](const Expr& number) { return -cast(table_.at({number, +kKeyCount}), DType::I64); };
  return -least_over(0, size(), constant(0, DType::I64), negated);
}

int64_t Sequences::Bounds::length(int64_t sequence) const {
  return used ? integer_at(*used, {sequence}) : origin(sequence + 1) - origin(sequence);
}

Sequences::Sequences(const Bounds& queries, const Bounds& keys, const Stream& stream)
    : queries(queries),
      keys(keys),
      stream_(stream),
      longest_queries_(longest_of(queries)),
      longest_keys_(longest_of(keys)),
      faults_(scratch_array(DType::I32, {kFaultFields}, queries.cumulative.device, stream)) {}

int64_t Sequences::count_blocks(const Bounds& side, int size) const {
  if (!is_on_host()) {
    const int64_t runs = side.used ? 2 * count() + 1 : count() + 2;  // that can have tokens
    return std::min(side.total, (side.total + runs * (size - 1)) / size);
  }
  int64_t blocks = 0, end = 0;
  for (int64_t b = 0; b < count(); ++b) {
    const int64_t origin = side.origin(b), length = side.length(b);
    blocks += ceil_div(origin - end, size) + ceil_div(length, size);
    end = origin + length;
  }
  return blocks + ceil_div(side.total - end, size);
}

Array Sequences::blocks(BlockShape shape) const {
  const int64_t entries = count_blocks(shape.by_keys ? keys : queries, shape.outer());
  Array table = scratch_array(DType::I32, {entries, kEntryFields}, faults_.device, stream_);
  NamedArguments arguments(12);
  arguments.add("q_bounds", queries.cumulative).add("q_used", queries.used).add("q_total", queries.total);
  arguments.add("kv_bounds", keys.cumulative).add("kv_used", keys.used).add("kv_total", keys.total);
  arguments.add("q_offset", offsets).add("size", int64_t{shape.outer()}).add("by_keys", int64_t{shape.by_keys});
  arguments.add("search_steps", static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(2 * count() + 1))));
  arguments.add("table", table).add("faults", faults_);
  const auto types_of = [](const Bounds& side) { return BoundsTypes{side.cumulative.dtype, dtype_of(side.used)}; };
  const Kernel kernel =
      cached_kernel("cut_sequences", trace_cutting, types_of(queries), types_of(keys), dtype_of(offsets));
  kernel(arguments.line_up(kernel), stream_);
  return table;
}

void Sequences::spoil(const std::vector<ArrayView>& by_query, const std::vector<ArrayView>& by_key,
                      const std::vector<ArrayView>& sums) const {
  std::vector<std::pair<FaultField, DType>> kinds;
  std::vector<Argument> arguments{faults_};
  const auto add = [&](FaultField field, const std::vector<ArrayView>& arrays) {
    for (const ArrayView& array : arrays) {
      kinds.emplace_back(field, array.dtype);
      arguments.emplace_back(array);
    }
  };
  add(kSpoiltQueries, by_query);
  add(kSpoiltKeys, by_key);
  add(kHasFault, sums);
  cached_kernel("spoil_sequences", trace_spoiling, kinds)(arguments, stream_);
}

}  // namespace zellige::masking
