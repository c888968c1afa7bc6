// Rows of many blocks, which the planner counts, summarises and jumps through, against every pair.
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "emulator/gpu.h"
#include "masks/plan_cache.h"
#include "masks/planner_kernel.h"
#include "test_arrays.h"
#include "zellige/recording.h"
#include "zellige/support.h"
#include "zellige/zellige.h"

namespace zellige::test::long_rows_test {
namespace {

using enum DType;
using lang::Expr;
using lang::Table;
using masking::BlockShape;
using masking::Visits;
using Visible = std::function<bool(int64_t i, int64_t j)>;

// Thin blocks give long rows for few pairs.
constexpr int64_t kOuter = 263, kInner = 17'001;
constexpr BlockShape kByQueries{2, 32}, kByKeys{32, 2, true};

masking::Request request_for(BlockShape shape, Device device = Device::cpu(), int64_t offset = 0) {
  return {{1, 1, shape.by_keys ? kInner : kOuter, shape.by_keys ? kOuter : kInner}, {offset}, shape, device};
}

const int32_t* words_of(const Array& table) { return static_cast<const int32_t*>(table.data); }

// Each block that has a visible pair is visited once, in order, and with its bits. No other is.
void expect_visits(const Mask& mask, const Visible& visible, BlockShape shape, int64_t offset = 0) {
  const auto visits = visits_for(*masking::MaskData::of(mask), request_for(shape, Device::cpu(), offset), {});
  int64_t wrong = 0, seen = 0;
  for (int64_t number = 0; number < visits->rows.shape[2]; ++number) {
    const int32_t* row = words_of(visits->rows) + number * masking::kRowFields;
    int64_t next = row[masking::kFirstVisit];
    const int64_t end = next + row[masking::kVisitCount], first = row[masking::kRowStart];
    for (int64_t start = 0; start < kInner; start += 32) {
      const bool is_visited = next < end && words_of(visits->starts)[next] == start;
      const int32_t tile = is_visited ? words_of(visits->tiles)[next++] : 0;
      bool any = false;
      for (int64_t outer = first; outer < std::min(first + 2, kOuter); ++outer) {
        const int32_t word = !is_visited ? 0 : tile < 0 ? -1 : words_of(visits->bits)[2 * tile + outer - first];
        for (int64_t inner = start; inner < std::min(start + 32, kInner); ++inner) {
          const bool expected = shape.by_keys ? visible(inner, outer) : visible(outer, inner);
          wrong += expected != (word >> (inner - start) & 1);
          any |= expected;
        }
      }
      wrong += any != is_visited;
      seen += any;
    }
    wrong += next != end;
  }
  EXPECT_EQ(wrong, 0) << (shape.by_keys ? "by keys" : "by queries");
  EXPECT_GT(seen, 0);
}

void expect_both_ways(const Mask& mask, const Visible& visible, int64_t offset = 0) {
  for (const BlockShape shape : {kByQueries, kByKeys}) expect_visits(mask, visible, shape, offset);
}

std::vector<int64_t> random_runs(int64_t length, int longest, int ids, int seed) {
  std::mt19937 random(seed);
  std::vector<int64_t> all;
  while (all.size() < length) all.insert(all.end(), 1 + random() % longest, int64_t{1000} * (random() % ids) - 7000);
  all.resize(length);
  return all;
}

Table table_of(const std::vector<int64_t>& entries, const std::vector<int64_t>& shape) {
  return Table(ArrayView(entries.data(), I64, shape));
}

TEST(LongRows, FindRunsOfEqualIdsInAnyOrder) {
  for (const auto& [longest, kinds] : {std::pair(40, 500), {3, 9}, {1500, 12}}) {
    const std::vector<int64_t> ids = random_runs(kInner + 50, longest, kinds, longest);
    const Table table = table_of(ids, {kInner + 50});
    expect_both_ways(
        masks::documents(table), [&](int64_t i, int64_t j) { return ids[i + 41] == ids[j]; }, 41);
    expect_visits(
        [&](const Expr&, const Expr&, const Expr& i, const Expr& j) {
          return ~(table(i) != table(floor_div(j, 3) - 20)) | (table(j) < -6500);
        },
        [&](int64_t i, int64_t j) { return ids[i] == ids[(j / 3 - 20 + ids.size()) % ids.size()] || ids[j] < -6500; },
        kByQueries);
  }
}

TEST(LongRows, JumpThroughListsOfBlocks) {
  constexpr int kSlots = 19;
  for (const auto& size : {std::pair(32, 32), {1, 100}, {250, 7}}) {
    const int queries = size.first, keys = size.second;
    for (const BlockShape shape : {kByQueries, kByKeys}) {
      const masking::Extents extents = request_for(shape).extents;
      const int64_t lists = ceil_div(extents.q_len, queries), blocks = ceil_div(extents.kv_len, keys);
      std::mt19937 random(keys);
      std::vector<int64_t> entries(lists * kSlots);
      for (int64_t& entry : entries) entry = random() % (shape.by_keys ? 90 : 2) != 0 ? -1 : random() % blocks;
      std::vector<bool> is_listed(lists * blocks);
      for (size_t at = 0; at < entries.size(); ++at)
        if (entries[at] >= 0) is_listed[at / kSlots * blocks + entries[at]] = true;
      const auto listed = [&](int64_t i, int64_t j) -> bool { return is_listed[i / queries * blocks + j / keys]; };
      const Mask mask = masks::blocks(table_of(entries, {lists, kSlots}), queries, keys);
      expect_visits(mask, listed, shape);
      if (queries == 250) continue;
      expect_visits(
          (mask & masks::window(9000, 5000)) | masks::chunked(50),
          [&](int64_t i, int64_t j) { return (listed(i, j) && i - j <= 9000 && j - i <= 5000) || i / 50 == j / 50; },
          shape);
    }
  }
}

TEST(LongRows, BoundFloatsAndTablesReadThroughQuotients) {
  const std::vector<int64_t> keep = random_runs(400 * 400, 5, 40, 1);
  const Table table = table_of(keep, {400, 400});
  expect_both_ways(
      [&](const Expr&, const Expr&, const Expr& i, const Expr& j) {
        return (table(floor_div(i, 48), j >> 6) < -5000) | (abs(i - j) * 0.25 < 20.5);
      },
      [&](int64_t i, int64_t j) { return keep[i / 48 * 400 + j / 64] < -5000 || std::abs(i - j) < 82; });
}

// These have 2^41 pairs or more, which would take hours to evaluate.
TEST(LongRows, CostWhatTheirVisitsCost) {
  constexpr int64_t kLength = 1500 << 10, kBlocks = kLength / 64;
  std::vector<int64_t> ids(kLength), entries(kBlocks);
  for (int64_t token = 0; token < kLength; ++token) ids[token] = token / 96 * 7919 % 16'001;
  for (int64_t block = 0; block < kBlocks; ++block) entries[block] = block * 7919 % kBlocks;
  const auto count = [&](const Mask& mask, bool by_keys) {
    const masking::Request request{{1, 1, kLength, kLength}, {}, {64, 64, by_keys}, Device::cpu()};
    return visits_for(*masking::MaskData::of(mask), request, {})->starts.size();
  };
  EXPECT_EQ(count(masks::documents(table_of(ids, {kLength})), false), kBlocks / 3 * 7);
  EXPECT_EQ(count(masks::blocks(table_of(entries, {kBlocks, 1}), 64), true), kBlocks);
  EXPECT_EQ(count([](auto, auto, auto i, auto j) { return abs(i - j) < 64.5; }, false), 3 * kBlocks - 2);
}

// The emulator is too slow for a pool to fill, but what is recorded for a device runs on the host too.
TEST(LongRows, ThatOutgrowADevicesPoolVisitAllFromTheirFirstBlockToTheirLast) {
  constexpr int64_t kRows = 1400, kBlocks = 1000;
  const ArrayView unknown = abstract_array(I32, {1});
  const Table gap(unknown);
  const Mask mask = [&](const Expr&, const Expr&, const Expr& i, const Expr& j) {
    return (j >= 64) & (j < 32 * 900) & (floor_div(j, 32) % gap(0) != i % gap(0));
  };
  Visits visits;
  const Recorded recorded = record(Target::of(Device::cpu(), {}), {unknown}, {}, [&](const Stream& stream) {
    visits = *visits_for(*masking::MaskData::of(mask), {{1, 1, kRows, 32 * kBlocks}, {}, {1, 32}, unknown.device, 0},
                         stream);
  });
  int32_t period = 3;
  std::vector<std::vector<int32_t>> memory;
  std::vector<Recording::Buffer> buffers{{&period, sizeof period}};
  for (const int64_t bytes : std::span(recorded.recording.bytes).subspan(1))
    buffers.push_back({memory.emplace_back(bytes / 4, -7).data(), bytes});
  recorded.recording.run(buffers, Device::cpu(), {});

  const int32_t* rows = memory.front().data();  // the first scratch holds all four tables
  const int32_t *starts = rows + (words_of(visits.starts) - words_of(visits.rows)),
                *tiles = rows + (words_of(visits.tiles) - words_of(visits.rows));
  EXPECT_LT(visits.starts.size(), kRows * kBlocks / 2);
  int64_t exact = 0, wrong = 0;
  for (const int32_t* row = rows; row != rows + kRows * masking::kRowFields; row += masking::kRowFields) {
    std::vector<int32_t> expected;
    for (int block = 2; block < 900; ++block)
      if (block % period != row[masking::kRowStart] % period) expected.push_back(32 * block);
    const int32_t first = row[masking::kFirstVisit], count = row[masking::kVisitCount];
    const bool fits = count == expected.size();
    exact += fits;
    wrong += !fits && 32 * (count - 1) != expected.back() - expected.front();
    for (int visit = 0; visit < count; ++visit) {
      wrong += starts[first + visit] != (fits ? expected[visit] : expected.front() + 32 * visit);
      wrong += (tiles[first + visit] == masking::kWholeBlock) != fits;
    }
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_THAT(exact, testing::AllOf(testing::Gt(kRows / 2), testing::Lt(kRows)));
}

TEST(LongRows, ArePlannedOnAGpuAsOnTheHost) {
  const Gpu gpu;
  constexpr int64_t kRows = 16, kLength = 257 * 32;
  const Array ids = array_of(I32, {kLength}, [](const auto& at) { return at[0] / 90 * 37 % 61; });
  const Array lists = array_of(I32, {257, 2}, [](const auto& at) { return at[0] % (40 + at[1]) == 3 ? at[1] : -1; });
  const auto plan = [&](const Array& own_ids, const Array& own_lists) {
    const Mask mask = masks::documents(Table(own_ids)) | masks::blocks(Table(own_lists), 32, 8);
    return *visits_for(*masking::MaskData::of(mask), {{1, 1, kLength, kRows}, {}, {32, 1, true}, own_ids.device},
                       gpu.stream());
  };
  const Array ids_on_gpu = gpu.put(ids), lists_on_gpu = gpu.put(lists);
  emulator::counters() = {};
  Visits on_gpu = plan(ids_on_gpu, lists_on_gpu);
  EXPECT_EQ(emulator::counters().host_waits, 0);
  for (Array* table : {&on_gpu.rows, &on_gpu.starts}) *table = gpu.fetched(*table);
  const auto by_row = [](const Visits& visits) {
    std::map<int32_t, std::vector<int32_t>> rows;
    for (int number = 0; number < kRows; ++number) {
      const int32_t* row = words_of(visits.rows) + number * masking::kRowFields;
      const int32_t* first = words_of(visits.starts) + row[masking::kFirstVisit];
      rows[row[masking::kRowStart]].assign(first, first + row[masking::kVisitCount]);
    }
    return rows;
  };
  EXPECT_EQ(by_row(on_gpu), by_row(plan(ids, lists)));

  const Array places = gpu.put(array_of(I32, {300, 2}, [](const auto& at) { return at[0] % 2 * 4; }));
  const Array starts = gpu.put(filled_array(I32, {503}, -7)), tiles = gpu.put(filled_array(I32, {503}, -7));
  masking::placing_kernel(64)(std::vector<Argument>{places, starts, tiles, int64_t{500}}, gpu.stream());
  const Array placed = gpu.fetched(places);
  for (const int row : {0, 1, 2, 249, 299}) EXPECT_EQ(get(placed, {row, 0}), std::min((row + 1) / 2 * 4, 500));
  EXPECT_EQ(get(gpu.fetched(starts), {502}), 128);
}

}  // namespace
}  // namespace zellige::test::long_rows_test
