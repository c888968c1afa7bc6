// Planning on the host, a strip of rows at a time. The strips are packed, sorted and stripped of equal tiles.
//
// Short rows each get room for every block. Long ones are counted first, so that memory follows the visits.
#include <algorithm>
#include <bit>

#include "masks/plan_launcher.h"
#include "masks/tile_set.h"

namespace zellige::masking {
namespace {

constexpr int64_t kBlocksPerStrip = 1 << 16;
constexpr int64_t kLongestUncountedRow = 512;  // in blocks
constexpr int64_t kRowsCountedAtOnce = 1 << 12;
// A strip of counted rows has enough of them for many threads, within these bounds on its visits and its tiles.
constexpr int32_t kRowsPerStrip = 64;
constexpr std::array<int32_t, kPlaceFields> kSmallestStrip{1 << 14, 1 << 11}, kLargestStrip{1 << 20, 1 << 16};
constexpr int64_t kFewestRowsSampled = 3, kMostRowsSampled = 13;  // a prime, so as not to keep step with the heads
constexpr int64_t kRowsBounded = 61;

void require_as_counted(bool fits) {
  if (!fits) fail("an array that the mask reads was written while the mask was being planned");
}

int32_t* words_of(const Array& table) { return static_cast<int32_t*>(table.data); }

int64_t count_bits(const PlanLauncher& planner, const Visits& visits, int64_t tile) {
  int64_t bits = 0;
  for (const int32_t word : std::span(words_of(visits.bits) + tile * planner.tile_size(), planner.tile_size()))
    bits += std::popcount(static_cast<uint32_t>(word));
  return bits;
}

using Place = std::array<int32_t, kPlaceFields>;

// The room that each row needs. None if that is too much for one plan, which so takes no gigabytes to refuse.
std::optional<std::vector<Place>> count_rows(const PlanLauncher& planner, Job job) {
  const int64_t most_rows = std::min(planner.row_count(), kRowsCountedAtOnce);
  const Visits unused = planner.allocate(most_rows, 1, 1, Device::cpu(), false);
  const Array places = planner.allocate_places(most_rows, Device::cpu());
  std::vector<Place> rooms;
  rooms.reserve(planner.row_count());
  for (int64_t visits = 0; std::ssize(rooms) < planner.row_count();) {
    const int64_t first = std::ssize(rooms), rows = std::min(most_rows, planner.row_count() - first);
    planner.launch(unused, {.first_row = first, .rows = rows, .places = places, .job = job});
    for (const Place& room : std::span(static_cast<const Place*>(places.data) + 1, rows))
      visits += rooms.emplace_back(room)[kPlaceOfVisits];
    if (job == Job::Count) Words::require_fits(visits);
    if (visits > Words::kMaxSize) return {};
  }
  return rooms;
}

// Each of these calls `take` with the strips in turn, and how many rows each has.
using Taker = std::function<void(const Visits& strip, int64_t rows)>;

void list_short_rows(const PlanLauncher& planner, const Taker& take) {
  const int64_t most_rows =
      std::min(planner.row_count(), kBlocksPerStrip / std::max<int64_t>(planner.inner_blocks, 1) + 1);
  const Visits strip = planner.allocate(most_rows, most_rows * planner.inner_blocks, most_rows * planner.inner_blocks,
                                        Device::cpu(), false);
  for (int64_t first = 0; first < planner.row_count(); first += most_rows) {
    const int64_t rows = std::min(most_rows, planner.row_count() - first);
    planner.launch(strip, {first, rows});
    take(strip, rows);
  }
}

void list_counted_rows(const PlanLauncher& planner, std::span<const Place> rooms, const Taker& take) {
  // A strip ends with the row that fills it.
  Place largest{};
  for (const Place& room : rooms)
    for (int field = 0; field < kPlaceFields; ++field) largest[field] = std::max(largest[field], room[field]);
  Place full{};
  for (int field = 0; field < kPlaceFields; ++field)
    full[field] = std::clamp(kRowsPerStrip * largest[field], kSmallestStrip[field], kLargestStrip[field]);
  const Visits strip = planner.allocate(kRowsCountedAtOnce, full[kPlaceOfVisits] + largest[kPlaceOfVisits],
                                        full[kPlaceOfTiles] + largest[kPlaceOfTiles], Device::cpu(), false);
  const Array places = planner.allocate_places(kRowsCountedAtOnce, Device::cpu());
  const auto starts = static_cast<Place*>(places.data);
  starts[0] = {};
  for (int64_t first = 0, rows = 0; first < planner.row_count(); first += rows) {
    for (rows = 0;
         rows < std::min(kRowsCountedAtOnce, planner.row_count() - first) &&
         starts[rows][kPlaceOfVisits] < full[kPlaceOfVisits] && starts[rows][kPlaceOfTiles] < full[kPlaceOfTiles];
         ++rows) {
      for (int field = 0; field < kPlaceFields; ++field)
        starts[rows + 1][field] = starts[rows][field] + rooms[first + rows][field];
    }
    planner.launch(strip, {.first_row = first, .rows = rows, .places = places});
    take(strip, rows);
  }
}

}  // namespace

Visits plan_on_host(PlanLauncher planner) {
  using Row = std::array<int32_t, kRowFields>;
  const Array all_rows = Array::empty(DType::I32, planner.rows_shape());
  Row* const rows = static_cast<Row*>(all_rows.data);
  Words starts, tiles;
  TileSet bits(planner.request.shape.words(), planner.request.shape.outer());
  const auto pack = [&, next = rows](const Visits& strip, int64_t count) mutable {
    for (const Row& row : std::span(static_cast<const Row*>(strip.rows.data), count)) {
      *next++ = {row[kRowStart], static_cast<int32_t>(starts.size()), row[kVisitCount]};
      require_as_counted(row[kFirstVisit] + row[kVisitCount] <= strip.tiles.shape[0]);
      const std::span numbers(words_of(strip.tiles) + row[kFirstVisit], row[kVisitCount]);
      for (int32_t& tile : numbers) {
        if (tile == kWholeBlock) continue;
        require_as_counted(tile >= 0 && tile < strip.bits.shape[0]);
        tile = bits.insert(words_of(strip.bits) + tile * planner.tile_size());
      }
      starts.append({words_of(strip.starts) + row[kFirstVisit], numbers.size()});
      tiles.append(numbers);
    }
  };

  const int64_t blocks = planner.row_count() * planner.inner_blocks;
  const bool is_counted = blocks > (planner.inner_blocks > kLongestUncountedRow ? kBlocksPerStrip : Words::kMaxSize);
  planner.prepare(Device::cpu(), is_counted);
  if (!is_counted) {
    list_short_rows(planner, pack);
  } else {
    std::optional<std::vector<Place>> rooms = count_rows(planner, Job::Bound);
    if (!rooms) rooms = count_rows(planner, Job::Count);
    int64_t visits = 0;
    for (const Place& room : rooms.value()) visits += room[kPlaceOfVisits];
    for (Words* table : {&starts, &tiles}) table->set_capacity(visits);
    list_counted_rows(planner, rooms.value(), pack);
  }
  const bool may_sort =
      !planner.request.sequence_blocks && (!planner.request.shape.by_keys || planner.planes.heads == 1);
  for (Row* plane = rows; may_sort && plane != rows + planner.row_count(); plane += planner.outer_blocks)
    std::stable_sort(plane, plane + planner.outer_blocks,
                     [](const Row& a, const Row& b) { return a[kVisitCount] > b[kVisitCount]; });
  return {all_rows, starts.as_array({starts.size()}), tiles.as_array({tiles.size()}), bits.as_array()};
}

Workload sample_workload(const lang::Function& mask, const Extents& extents) {
  const Request request{extents, {}, {}, Device::cpu()};
  const Stream stream;
  const PlanLauncher planner(mask, request, stream);
  const int64_t rows = std::min(
      planner.row_count(), std::clamp(kBlocksPerStrip / planner.inner_blocks, kFewestRowsSampled, kMostRowsSampled));
  const Visits strip =
      planner.allocate(rows, rows * planner.inner_blocks, rows * planner.inner_blocks, Device::cpu(), false);
  planner.launch(strip, {planner.row_count() / rows / 2, rows, planner.row_count()});
  int64_t queries = 0, visited = 0, visible = 0;
  for (int64_t i = 0; i < rows; ++i) {
    const int32_t* row = words_of(strip.rows) + i * kRowFields;
    const int64_t height = std::min<int64_t>(request.shape.outer(), planner.outer_len - row[kRowStart]);
    queries += height;
    visited += height * request.shape.inner() * row[kVisitCount];
    for (const int32_t tile : std::span(words_of(strip.tiles) + row[kFirstVisit], row[kVisitCount]))
      visible += tile == kWholeBlock ? height * request.shape.inner() : count_bits(planner, strip, tile);
  }
  return {static_cast<double>(visited) / static_cast<double>(queries),
          static_cast<double>(visible) / static_cast<double>(queries)};
}

double sample_open_blocks(const lang::Function& mask, const Extents& extents, const Offset& offset) {
  const Request request{extents, offset, {}, Device::cpu()};
  const Stream stream;
  PlanLauncher planner(mask, request, stream);
  planner.prepare(Device::cpu(), true);
  const int64_t rows = std::min(planner.row_count(), kRowsBounded);
  const Array places = planner.allocate_places(rows, Device::cpu());
  planner.launch(planner.allocate(rows, 1, 1, Device::cpu(), false),
                 {planner.row_count() / rows / 2, rows, planner.row_count(), places, Job::Bound});
  int64_t open = 0;
  for (int64_t row = 1; row <= rows; ++row) open += words_of(places)[row * kPlaceFields + kPlaceOfTiles];
  return static_cast<double>(open) / static_cast<double>(rows);
}

}  // namespace zellige::masking
