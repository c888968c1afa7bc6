// One kernel plans everywhere. Where all that the mask reads is on the host, it runs there a strip of rows at a time,
// and the strips are packed, sorted and stripped of equal tiles. Where the mask reads a GPU's arrays it runs on that
// GPU in one launch, and its output is used as it stands, since packing it would mean waiting for it.
#include "masks/planner.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "masks/planner_kernel.h"
#include "masks/tile_set.h"
#include "zellige/memory.h"
#include "zellige/named_arguments.h"
#include "zellige/stats.h"
#include "zellige/target.h"

namespace zellige::masking {
namespace {

constexpr int64_t kBlocksPerStrip = 1 << 16;
constexpr int64_t kMaxBlocksOnDevice = 1 << 28;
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
      const Visits visits = plan_on_host();
      return device.is_cpu() ? visits : upload(visits, outlasts_call);
    }
    mask_ = moved_to(device, mask_, stream_);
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
    launch(strip, row_count() / rows / 2, rows, row_count());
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

  // Plans `rows` rows, spread evenly over `span` of them.
  void launch(const Visits& into, int64_t first_row, int64_t rows, int64_t span) const {
    if (rows == 0) return;
    ArrayView these_rows = into.rows;
    these_rows.shape[0] = rows;
    const auto group_size = static_cast<int64_t>(std::sqrt(inner_blocks_)) + 1;
    NamedArguments arguments(11 + mask_.captures().size());
    arguments.add("rows", these_rows).add("starts", into.starts).add("tiles", into.tiles).add("bits", into.bits);
    arguments.add("first_row", first_row).add("span", span).add("heads", planes_.heads);
    arguments.add("outer_len", outer_len_).add("inner_len", inner_len_).add("group_size", group_size);
    arguments.add("q_offset", request_.offset.argument()).add_unnamed(mask_.captures());
    const int64_t max_brief_rows = kMaxBriefPairs / request_.shape.outer() / std::max<int64_t>(inner_len_, 1);
    const bool brief = into.rows.device.is_cpu() && (span > rows ? rows : row_count()) <= max_brief_rows;
    const Kernel kernel = planner_kernel(mask_, request_.shape, request_.offset.dtype(), brief);
    kernel(arguments.line_up(kernel), stream_);
    // The other machine may plan at other lengths, or on its GPU.
    if (is_precompiling())
      planner_kernel(mask_, request_.shape, request_.offset.dtype(), !brief).precompile(arguments.values());
  }

  Visits plan_on_device(bool outlasts_call) const {
    const int64_t blocks = row_count() * inner_blocks_;
    if (blocks > kMaxBlocksOnDevice)
      fail("a mask that reads traced arrays, or arrays on a GPU, may have at most 2^28 blocks, not ", blocks,
           "; split the call");
    const bool has_bits = blocks * tile_size() * static_cast<int64_t>(sizeof(int32_t)) <= request_.bit_pool_bytes;
    Visits visits = allocate(row_count(), blocks, has_bits ? blocks : 0, request_.device, outlasts_call);
    visits.has_bits = has_bits;
    launch(visits, 0, row_count(), row_count());
    return finish(visits);
  }

  static int32_t* words_of(const Array& table) { return static_cast<int32_t*>(table.data); }

  int64_t count_bits(const Visits& visits, int64_t tile) const {
    int64_t bits = 0;
    for (const int32_t word : std::span(words_of(visits.bits) + tile * tile_size(), tile_size()))
      bits += std::popcount(static_cast<uint32_t>(word));
    return bits;
  }

  // So that a plan with too many is refused before it has taken gigabytes.
  void count_visits(const Visits& strip) const {
    int64_t visits = 0;
    for (int64_t first = 0; first < row_count(); first += strip.rows.shape[0]) {
      const int64_t count = std::min(strip.rows.shape[0], row_count() - first);
      launch(strip, first, count, count);
      for (int64_t i = 0; i < count; ++i) visits += words_of(strip.rows)[i * kRowFields + kVisitCount];
      Words::require_fits(visits);
    }
  }

  Visits plan_on_host() const {
    const int64_t strip_rows = std::min(row_count(), kBlocksPerStrip / std::max<int64_t>(inner_blocks_, 1) + 1);
    const Visits strip =
        allocate(strip_rows, strip_rows * inner_blocks_, strip_rows * inner_blocks_, Device::cpu(), false);
    if (row_count() * inner_blocks_ > Words::kMaxSize) count_visits(strip);
    using Row = std::array<int32_t, kRowFields>;
    const Array all_rows = Array::empty(DType::I32, rows_shape());
    Row* const rows = static_cast<Row*>(all_rows.data);
    Words starts, tiles;
    TileSet bits(request_.shape.words(), request_.shape.outer());

    for (int64_t first = 0; first < row_count(); first += strip_rows) {
      const int64_t count = std::min(strip_rows, row_count() - first);
      launch(strip, first, count, count);
      for (int64_t i = 0; i < count; ++i) {
        const int32_t* row = words_of(strip.rows) + i * kRowFields;
        rows[first + i] = {row[kRowStart], static_cast<int32_t>(starts.size()), row[kVisitCount]};
        const std::span numbers(words_of(strip.tiles) + row[kFirstVisit], row[kVisitCount]);
        for (int32_t& tile : numbers)
          if (tile != kWholeBlock) tile = bits.insert(words_of(strip.bits) + tile * tile_size());
        starts.append({words_of(strip.starts) + row[kFirstVisit], numbers.size()});
        tiles.append(numbers);
      }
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
