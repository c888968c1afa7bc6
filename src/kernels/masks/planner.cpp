// One kernel plans everywhere. Where all that the mask reads is on the host, it runs there a strip of rows at a time,
// and the strips are packed, sorted and stripped of equal tiles. Where the mask reads a GPU's arrays it runs on that
// GPU over all rows at once, and its output is used as it stands, since packing it would mean waiting for it.
//
// Short rows each get room for every block. Long ones are counted first, so that memory follows the visits.
#include "masks/planner.h"

#include <algorithm>
#include <bit>

#include "masks/planner_kernel.h"
#include "masks/tile_set.h"
#include "zellige/analysis.h"
#include "zellige/memory.h"
#include "zellige/named_arguments.h"
#include "zellige/stats.h"
#include "zellige/target.h"

namespace zellige::masking {
namespace {

constexpr int64_t kBlocksPerStrip = 1 << 16;
constexpr int64_t kLongestUncountedRow = 512;  // in blocks
constexpr int64_t kRowsCountedAtOnce = 1 << 12, kVisitsPerStrip = 1 << 18, kTilesPerStrip = 1 << 13;
// Summaries of the tables repay their own kernels from this size on, in blocks.
constexpr int64_t kShortestSummarisedRow = 257, kFewestSummarisedRows = 16;
constexpr int64_t kSmallestBitPool = 4 << 20;
// A device's pool of visits.
constexpr int64_t kSmallestPool = 1 << 19, kLargestPool = 1 << 29, kPooledPerRow = 256, kPooledPerEntry = 4;
constexpr int64_t kQueryBytesPerVisit = 64;
constexpr int64_t kMaxRows = 1 << 26;
constexpr int64_t kMaxBriefPairs = 1 << 25;  // planning these takes less time than optimising the planner would
constexpr int64_t kFewestRowsSampled = 3, kMostRowsSampled = 13;  // a prime, so as not to keep step with the heads

bool any_table(const lang::Function& function, const std::function<bool(const ArrayView&)>& test) {
  return std::ranges::any_of(function.captures(), [&](const Argument& capture) {
    return std::holds_alternative<ArrayView>(capture) && test(std::get<ArrayView>(capture));
  });
}

class Planner {
 public:
  Planner(const lang::Function& mask, const Request& request, const Stream& stream)
      : mask_(mask),
        request_(request),
        stream_(stream),
        planes_(planes_of(mask, request.extents, request.offset)),
        outer_len_(request.shape.by_keys ? request.extents.kv_len : request.extents.q_len),
        inner_len_(request.shape.by_keys ? request.extents.q_len : request.extents.kv_len),
        outer_blocks_(ceil_div(outer_len_, request.shape.outer())),
        inner_blocks_(ceil_div(inner_len_, request.shape.inner())) {
    if (planes_.batch * planes_.heads > kMaxRows / std::max<int64_t>(outer_blocks_, 1))
      fail("a plan may have at most 2^26 rows of blocks over all its samples and heads; split the call");
  }

  Visits run(bool outlasts_call) {
    count_plan();
    const Device device = request_.device;
    if (device.is_cpu() || !reads_device(mask_, request_.offset)) {
      mask_ = moved_to(Device::cpu(), mask_, stream_);
      summarise_if_long(Device::cpu());
      const Visits visits = plan_on_host();
      return device.is_cpu() ? visits : upload(visits, outlasts_call);
    }
    mask_ = moved_to(device, mask_, stream_);
    summarise_if_long(device);
    return plan_on_device(outlasts_call);
  }

  Visits upload(const Visits& host, bool outlasts_call) const {
    const Visits visits = allocate(row_count(), host.starts.size(), host.bits.shape[0], request_.device, outlasts_call);
    for (const auto table : {&Visits::rows, &Visits::starts, &Visits::tiles, &Visits::bits})
      copy_span(host.*table, (visits.*table).data, request_.device, stream_);
    return finish(visits);
  }

  Workload sample() const {
    const int64_t rows =
        std::min(row_count(), std::clamp(kBlocksPerStrip / inner_blocks_, kFewestRowsSampled, kMostRowsSampled));
    const Visits strip = allocate(rows, rows * inner_blocks_, rows * inner_blocks_, Device::cpu(), false);
    launch(strip, allocate_places(0, Device::cpu()),
           {.first_row = row_count() / rows / 2, .rows = rows, .span = row_count(), .room = inner_blocks_});
    int64_t queries = 0, visited = 0, visible = 0;
    for (int64_t i = 0; i < rows; ++i) {
      const int32_t* row = words_of(strip.rows) + i * kRowFields;
      const int64_t height = std::min<int64_t>(request_.shape.outer(), outer_len_ - row[kRowStart]);
      queries += height;
      visited += height * request_.shape.inner() * row[kVisitCount];
      for (const int32_t tile : std::span(words_of(strip.tiles) + row[kFirstVisit], row[kVisitCount]))
        visible += tile == kWholeBlock ? height * request_.shape.inner() : count_bits(strip, tile);
    }
    return {static_cast<double>(visited) / static_cast<double>(queries),
            static_cast<double>(visible) / static_cast<double>(queries)};
  }

 private:
  int64_t row_count() const { return planes_.batch * planes_.heads * outer_blocks_; }
  std::vector<int64_t> rows_shape() const { return {planes_.batch, planes_.heads, outer_blocks_, kRowFields}; }
  int64_t tile_size() const { return request_.shape.words() * request_.shape.outer(); }

  // The four tables in one block of memory.
  Visits allocate(int64_t rows, int64_t visits, int64_t tiles, Device device, bool outlasts_call) const {
    const std::vector<int64_t> shapes[] = {
        {rows, kRowFields}, {visits}, {visits}, {tiles, request_.shape.words(), request_.shape.outer()}};
    const auto padded = [](int64_t words) { return ceil_div(words, 64) * 64; };
    const int64_t words = padded(rows * kRowFields) + 2 * padded(visits) + tiles * tile_size();
    Visits result;
    Array memory;
    if (outlasts_call) {
      const KeptBuffer& buffer = result.buffer.emplace(device, (words + 1) * sizeof(int32_t), stream_);
      memory = {{buffer.data(), DType::I32, {words}, device}, buffer.owner()};
    } else {
      memory = scratch_array(DType::I32, {words}, device, stream_);
    }
    const int32_t* next = static_cast<const int32_t*>(memory.data);
    const std::vector<int64_t>* shape = shapes;
    for (Array* table : {&result.rows, &result.starts, &result.tiles, &result.bits}) {
      *table = {{next, DType::I32, *shape++, device}, memory.owner()};
      next += table == &result.bits ? 0 : padded(table->size());
    }
    return result;
  }

  Visits finish(Visits visits) const {
    visits.rows = {{visits.rows.data, DType::I32, rows_shape(), visits.rows.device}, visits.rows.owner()};
    if (visits.buffer) visits.buffer->mark_filled();
    return visits;
  }

  Array allocate_places(int64_t rows, Device device) const {
    return scratch_array(DType::I32, {rows + 1, kPlaceFields}, device, stream_);
  }

  // See planner_kernel.h.
  struct Launch {
    Job job = Job::List;
    int64_t first_row = 0, rows = 0, span = rows;
    int64_t room = 0;
    int64_t every_block = 0;
  };

  void launch(const Visits& into, const Array& places, const Launch& what) const {
    if (what.rows == 0) return;
    ArrayView these_rows = into.rows;
    these_rows.shape[0] = what.rows;
    NamedArguments arguments(15 + mask_.captures().size());
    arguments.add("rows", these_rows).add("starts", into.starts).add("tiles", into.tiles).add("bits", into.bits);
    arguments.add("places", places).add("job", static_cast<int64_t>(what.job)).add("room", what.room);
    arguments.add("every_block", what.every_block).add("first_row", what.first_row).add("span", what.span);
    arguments.add("heads", planes_.heads).add("outer_len", outer_len_).add("inner_len", inner_len_);
    arguments.add("widest", widest_step(inner_blocks_));
    arguments.add("q_offset", request_.offset.argument()).add_unnamed(mask_.captures());
    const int64_t max_brief_rows = kMaxBriefPairs / request_.shape.outer() / std::max<int64_t>(inner_len_, 1);
    const bool brief = places.device.is_cpu() && (what.span > what.rows ? what.rows : row_count()) <= max_brief_rows;
    const auto run = [&](Effort effort, const std::optional<std::vector<Array>>& summaries, bool only_compiles) {
      NamedArguments all = arguments;
      for (const Array& summary : summaries.value_or(std::vector<Array>())) all.add("", summary);
      const Kernel kernel = planner_kernel(mask_, request_.shape, request_.offset.dtype(), effort);
      only_compiles ? kernel.precompile(all.line_up(kernel)) : kernel(all.line_up(kernel), stream_);
    };
    run(summaries_ ? Effort::Summarised : brief ? Effort::Brief : Effort::Optimised, summaries_, false);
    if (!is_precompiling()) return;
    // The other machine may plan at other lengths, or on its GPU.
    for (const Effort effort : {Effort::Brief, Effort::Optimised}) run(effort, {}, true);
    if (count_tables(mask_) > 0)
      run(Effort::Summarised, summarise_tables(mask_, request_.shape, places.device, stream_), true);
  }

  void summarise_if_long(Device device) {
    if (inner_blocks_ >= kShortestSummarisedRow && outer_blocks_ >= kFewestSummarisedRows && count_tables(mask_) > 0)
      summaries_ = summarise_tables(mask_, request_.shape, device, stream_);
  }

  // It cannot wait for a count, so it goes by what is known: the sizes of the call, and of the mask's tables.
  int64_t pool_of_visits() const {
    int64_t visits =
        std::max({kSmallestPool, kPooledPerRow * row_count(), request_.query_bytes.value_or(0) / kQueryBytesPerVisit});
    for (const Argument& capture : mask_.captures()) {
      if (const auto* table = std::get_if<ArrayView>(&capture))
        visits = std::max(visits, kPooledPerEntry * std::min(table->size(), kLargestPool));
    }
    const BlockShape& shape = request_.shape;
    const int64_t query_blocks = shape.by_keys ? inner_blocks_ : outer_blocks_;
    double listed = 0;
    for (const auto& [table, size] : analysis::list_reads(mask_)) {
      const int64_t lists = table.rank > 1 ? table.shape[table.rank - 2] : 1, slots = table.shape[table.rank - 1];
      listed += static_cast<double>(planes_.batch * planes_.heads * (query_blocks + lists)) *
                static_cast<double>(slots * (ceil_div(size, shape.keys) + 1));
    }
    return static_cast<int64_t>(std::min<double>(static_cast<double>(visits) + listed, kLargestPool));
  }

  Visits plan_on_device(bool outlasts_call) const {
    const Device device = request_.device;
    const int64_t blocks = row_count() * inner_blocks_, pool = pool_of_visits();
    const int64_t bit_pool =
        std::min(request_.bit_pool_bytes, std::max(kSmallestBitPool, request_.query_bytes.value_or(INT64_MAX)));
    const bool has_bits = blocks * tile_size() * static_cast<int64_t>(sizeof(int32_t)) <= bit_pool;
    const bool is_counted = !has_bits && blocks > pool;
    Visits visits =
        allocate(row_count(), is_counted ? pool + inner_blocks_ : blocks, has_bits ? blocks : 0, device, outlasts_call);
    visits.has_bits = has_bits;
    const Array places = allocate_places(is_counted ? row_count() : 0, device);
    if (is_counted) launch(visits, places, {.job = Job::Count, .rows = row_count()});
    if (is_counted || is_precompiling()) {
      const Kernel kernel = placing_kernel(request_.shape.inner());
      const std::vector<Argument> arguments{places, visits.starts, visits.tiles, pool};
      is_counted ? kernel(arguments, stream_) : kernel.precompile(arguments);
    }
    launch(visits, places, {.rows = row_count(), .room = is_counted ? 0 : inner_blocks_, .every_block = pool});
    return finish(visits);
  }

  static int32_t* words_of(const Array& table) { return static_cast<int32_t*>(table.data); }

  int64_t count_bits(const Visits& visits, int64_t tile) const {
    int64_t bits = 0;
    for (const int32_t word : std::span(words_of(visits.bits) + tile * tile_size(), tile_size()))
      bits += std::popcount(static_cast<uint32_t>(word));
    return bits;
  }

  using Place = std::array<int32_t, kPlaceFields>;

  // The room that each row needs. None if that is too much for one plan, which so takes no gigabytes to refuse.
  std::optional<std::vector<Place>> count_rows(Job job) const {
    const int64_t most_rows = std::min(row_count(), kRowsCountedAtOnce);
    const Visits unused = allocate(most_rows, 1, 1, Device::cpu(), false);
    const Array places = allocate_places(most_rows, Device::cpu());
    std::vector<Place> rooms;
    rooms.reserve(row_count());
    for (int64_t visits = 0; std::ssize(rooms) < row_count();) {
      const int64_t first = std::ssize(rooms), rows = std::min(most_rows, row_count() - first);
      launch(unused, places, {.job = job, .first_row = first, .rows = rows});
      for (const Place& room : std::span(static_cast<const Place*>(places.data) + 1, rows))
        visits += rooms.emplace_back(room)[kPlaceOfVisits];
      if (job == Job::Count) Words::require_fits(visits);
      if (visits > Words::kMaxSize) return {};
    }
    return rooms;
  }

  // Each of these calls `take` with the strips in turn, and how many rows each has.
  using Taker = std::function<void(const Visits& strip, int64_t rows)>;

  void list_short_rows(const Taker& take) const {
    const int64_t most_rows = std::min(row_count(), kBlocksPerStrip / std::max<int64_t>(inner_blocks_, 1) + 1);
    const Visits strip =
        allocate(most_rows, most_rows * inner_blocks_, most_rows * inner_blocks_, Device::cpu(), false);
    const Array places = allocate_places(0, Device::cpu());
    for (int64_t first = 0; first < row_count(); first += most_rows) {
      const int64_t rows = std::min(most_rows, row_count() - first);
      launch(strip, places, {.first_row = first, .rows = rows, .room = inner_blocks_});
      take(strip, rows);
    }
  }

  void list_counted_rows(std::span<const Place> rooms, const Taker& take) const {
    // A strip ends with the row that fills it.
    Place largest{};
    for (const Place& room : rooms)
      for (int field = 0; field < kPlaceFields; ++field) largest[field] = std::max(largest[field], room[field]);
    const Visits strip = allocate(kRowsCountedAtOnce, kVisitsPerStrip + largest[kPlaceOfVisits],
                                  kTilesPerStrip + largest[kPlaceOfTiles], Device::cpu(), false);
    const Array places = allocate_places(kRowsCountedAtOnce, Device::cpu());
    const auto starts = static_cast<Place*>(places.data);
    starts[0] = {};
    for (int64_t first = 0, rows = 0; first < row_count(); first += rows) {
      for (rows = 0; rows < std::min(kRowsCountedAtOnce, row_count() - first) &&
                     starts[rows][kPlaceOfVisits] < kVisitsPerStrip && starts[rows][kPlaceOfTiles] < kTilesPerStrip;
           ++rows) {
        for (int field = 0; field < kPlaceFields; ++field)
          starts[rows + 1][field] = starts[rows][field] + rooms[first + rows][field];
      }
      launch(strip, places, {.first_row = first, .rows = rows});
      take(strip, rows);
    }
  }

  Visits plan_on_host() const {
    using Row = std::array<int32_t, kRowFields>;
    const Array all_rows = Array::empty(DType::I32, rows_shape());
    Row* const rows = static_cast<Row*>(all_rows.data);
    Words starts, tiles;
    TileSet bits(request_.shape.words(), request_.shape.outer());
    const auto pack = [&, next = rows](const Visits& strip, int64_t count) mutable {
      for (const Row& row : std::span(static_cast<const Row*>(strip.rows.data), count)) {
        *next++ = {row[kRowStart], static_cast<int32_t>(starts.size()), row[kVisitCount]};
        const std::span numbers(words_of(strip.tiles) + row[kFirstVisit], row[kVisitCount]);
        for (int32_t& tile : numbers)
          if (tile != kWholeBlock) tile = bits.insert(words_of(strip.bits) + tile * tile_size());
        starts.append({words_of(strip.starts) + row[kFirstVisit], numbers.size()});
        tiles.append(numbers);
      }
    };

    const int64_t blocks = row_count() * inner_blocks_;
    if (blocks <= kBlocksPerStrip || (inner_blocks_ <= kLongestUncountedRow && blocks <= Words::kMaxSize)) {
      list_short_rows(pack);
    } else {
      std::optional<std::vector<Place>> rooms = count_rows(Job::Bound);
      if (!rooms) rooms = count_rows(Job::Count);
      int64_t visits = 0;
      for (const Place& room : rooms.value()) visits += room[kPlaceOfVisits];
      for (Words* table : {&starts, &tiles}) table->set_capacity(visits);
      list_counted_rows(rooms.value(), pack);
    }
    const bool may_sort = !request_.shape.by_keys || planes_.heads == 1;
    for (Row* plane = rows; may_sort && plane != rows + row_count(); plane += outer_blocks_)
      std::stable_sort(plane, plane + outer_blocks_,
                       [](const Row& a, const Row& b) { return a[kVisitCount] > b[kVisitCount]; });
    return {all_rows, starts.as_array({starts.size()}), tiles.as_array({tiles.size()}), bits.as_array()};
  }

  lang::Function mask_;
  const Request& request_;
  const Stream& stream_;
  Planes planes_;
  int64_t outer_len_, inner_len_, outer_blocks_, inner_blocks_;
  std::optional<std::vector<Array>> summaries_;  // of the tables, if the rows are long
};

}  // namespace

Planes planes_of(const lang::Function& function, const Extents& extents, const Offset& offset) {
  const bool reads_batch = function.reads(kBatch) || (offset.array && function.reads(kQuery));
  return {reads_batch ? extents.batch.value_or(1) : 1, function.reads(kHead) ? extents.heads.value_or(1) : 1};
}

int count_tables(const lang::Function& function) {
  const auto is_table = [](const Argument& capture) { return std::holds_alternative<ArrayView>(capture); };
  return static_cast<int>(std::ranges::count_if(function.captures(), is_table));
}

bool reads_device(const lang::Function& function, const Offset& offset) {
  const auto is_there = [](const ArrayView& array) { return !array.device.is_cpu(); };
  return any_table(function, is_there) || (offset.array && is_there(*offset.array));
}

Visits plan_visits(const lang::Function& mask, const Request& request, const Stream& stream, bool outlasts_call) {
  return Planner(mask, request, stream).run(outlasts_call);
}

Visits upload_visits(const Visits& visits, const lang::Function& mask, const Request& request, const Stream& stream) {
  return Planner(mask, request, stream).upload(visits, false);
}

Workload sample_workload(const lang::Function& mask, const Extents& extents) {
  return Planner(mask, {extents, {}, {}, Device::cpu()}, {}).sample();
}

lang::Function moved_to(Device device, const lang::Function& function, const Stream& stream) {
  if (!any_table(function, [&](const ArrayView& table) { return table.device != device; })) return function;
  return function.with_tables(
      [&](const Array& table) { return table.device == device ? table : scratch_copy(table, device, stream); });
}

}  // namespace zellige::masking
