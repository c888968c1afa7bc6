#include "language/intervals/value_index.h"

#include "zellige/cache.h"
#include "zellige/memory.h"
#include "zellige/support.h"

namespace zellige::lang::intervals {
namespace {

constexpr int kPositionsPerStep = 512;
constexpr int kPositionsPerBucket = 16;  // if each has one entry
constexpr int kMostStartsRead = 512;     // which takes about as long as evaluating a block of pairs
enum BucketField : uint8_t { kBegin, kEnd };

// Values with a common factor then spread over all the buckets.
int64_t prime_from(int64_t least) {
  for (int64_t number = std::max<int64_t>(least, 3) | 1;; number += 2) {
    int64_t factor = 3;
    while (factor * factor <= number && number % factor != 0) factor += 2;
    if (factor * factor > number) return number;
  }
}

// Calls `body` with each entry at a position, and the entry in the same slot at the position before.
void for_each_entry(const Lines& lines, std::vector<Expr> place,
                    const std::function<void(const Expr& entry, const Expr& before)>& body) {
  const auto visit = [&] {
    std::vector<Expr> before = place;
    before[lines.axis] = place[lines.axis] - 1;
    body(wide(lines.table.at(place)), wide(lines.table.at(before)));
  };
  if (lines.rank == lines.table.rank()) return visit();
  loop(0, lines.table.size(lines.rank), [&](const Expr& slot) {
    place.push_back(slot);
    visit();
    place.pop_back();
  });
}

// A counting sort. The starts in one bucket come in any order.
void trace_indexing(DType dtype, int rank, int axis, bool has_lists) {
  const Lines lines{input(dtype, std::vector(rank, kAnySize)), axis, rank - has_lists};
  const Ref buckets = output(DType::I32, {kAnySize, kAnySize, 2}), starts = output(DType::I32, {kAnySize, kAnySize});
  const Ref used = scratch(DType::I32, {buckets.size(0)});
  const auto in_steps = [&](const Expr& count, const std::function<void(const Expr&, const TileRange&)>& body) {
    grid({tiled(buckets.size(0), 1), tiled(count, kPositionsPerStep)},
         [&](const std::vector<TileRange>& at) { body(at[0].start, at[1]); }, {.brief = true});
  };
  // Gives each start the next place of its bucket.
  const auto place_starts = [&](bool stores) {
    in_steps(lines.length(), [&](const Expr& line, const TileRange& positions) {
      std::vector<Expr> place = lines.place_of(line, 0);
      loop(positions.start, positions.stop(), [&](const Expr& position) {
        place[axis] = position;
        for_each_entry(lines, place, [&](const Expr& entry, const Expr& before) {
          when(entry != before, [&] {
            const Expr slot = buckets.fetch_and_update(Atomic::Add, {line, entry % buckets.size(1), +kEnd}, 1);
            if (stores) starts.set({line, slot}, position);
          });
        });
      });
    });
  };

  in_steps(buckets.size(1), [&](const Expr& line, const TileRange& some) {
    loop(some.start, some.stop(), [&](const Expr& bucket) { buckets.set({line, bucket, +kEnd}, 0); });
    used.set({line}, 0, some.start == 0);
  });
  place_starts(false);
  in_steps(buckets.size(1), [&](const Expr& line, const TileRange& some) {
    Var total(constant(0, DType::I32));
    loop(some.start, some.stop(), [&](const Expr& bucket) { total += buckets.at({line, bucket, +kEnd}); });
    Var next(used.fetch_and_update(Atomic::Add, {line}, total));
    loop(some.start, some.stop(), [&](const Expr& bucket) {
      const Expr count = buckets.at({line, bucket, +kEnd});
      for (const int field : {kBegin, kEnd}) buckets.set({line, bucket, field}, next);
      next += count;
    });
  });
  place_starts(true);
}

}  // namespace

ValueIndex::ValueIndex(const Lines& lines)
    : lines_(lines),
      buckets_(input(DType::I32, {kAnySize, kAnySize, 2})),
      starts_(input(DType::I32, {kAnySize, kAnySize})) {}

std::vector<Array> ValueIndex::compute(const ArrayView& table, int axis, bool has_lists, Device device,
                                       const Stream& stream) {
  const int64_t length = table.shape[axis], entries = length * (has_lists ? table.shape[table.rank - 1] : 1);
  const int64_t lines = table.size() / std::max<int64_t>(entries, 1);
  const int64_t buckets = prime_from(has_lists ? length : length / kPositionsPerBucket);
  std::vector<Array> arrays{scratch_array(DType::I32, {lines, buckets, 2}, device, stream),
                            scratch_array(DType::I32, {lines, entries}, device, stream)};
  const Kernel kernel = cached_kernel("index_values", trace_indexing, table.dtype, table.rank, axis, has_lists);
  kernel(std::vector<Argument>{table, arrays[0], arrays[1]}, stream);
  return arrays;
}

Expr ValueIndex::first_occurrence(const std::vector<Interval>& indices, const Values& values,
                                  const Expr& is_needed) const {
  const Expr line = lines_.number_of(indices), from = indices[lines_.axis].low;
  const Expr can_tell = is_needed & lines_.are_inside(indices);
  const std::vector<Expr> place = low_ends(indices);
  Var first(where(can_tell, wide(lines_.length()), from)), reads_left(constant(kMostStartsRead, DType::I64));
  const auto look_up = [&](const Expr& value) {
    for_each_entry(lines_, place, [&](const Expr& entry, const Expr&) { first = where(entry == value, from, first); });
    const Expr bucket = value % buckets_.size(1);
    const Expr begin = buckets_.at({line, bucket, +kBegin}), end = buckets_.at({line, bucket, +kEnd});
    reads_left = reads_left - (end - begin);
    first = where(reads_left < 0, from, first);
    loop(begin, where(first > from, end, begin), [&](const Expr& slot) {
      const Expr start = wide(starts_.at({line, slot}));
      first = where(start > from, minimum(first, start), first);
    });
  };
  when(can_tell, [&] { values(look_up); });
  return first;
}

}  // namespace zellige::lang::intervals
