#include "masks/plan_launcher.h"

#include "zellige/memory.h"
#include "zellige/target.h"

namespace zellige::masking {
namespace {

constexpr int64_t kMaxRows = 1 << 26;
constexpr int64_t kMaxBriefPairs = 1 << 25;  // planning these takes less time than optimising the planner would
// Summaries of the tables repay their own kernels from this size on, in blocks.
constexpr int64_t kShortestSummarisedRow = 257, kFewestSummarisedRows = 16;

// The blocks of all packed sequences are the rows of one sample.
Planes planes_of(const lang::Function& mask, const Request& request) {
  const Planes planes = planes_of(mask, request.extents, request.offset);
  return {request.sequence_blocks ? 1 : planes.batch, planes.heads};
}

}  // namespace

PlanLauncher::PlanLauncher(const lang::Function& mask, const Request& request, const Stream& stream)
    : mask(mask),
      request(request),
      stream(stream),
      planes(planes_of(mask, request)),
      outer_len(request.shape.by_keys ? request.extents.kv_len : request.extents.q_len),
      inner_len(request.shape.by_keys ? request.extents.q_len : request.extents.kv_len),
      outer_blocks(request.sequence_blocks ? request.sequence_blocks->shape[0]
                                           : ceil_div(outer_len, request.shape.outer())),
      inner_blocks(ceil_div(inner_len, request.shape.inner())) {
  if (planes.batch * planes.heads > kMaxRows / std::max<int64_t>(outer_blocks, 1))
    fail("a plan may have at most 2^26 rows of blocks over all its samples and heads; split the call");
}

Visits PlanLauncher::allocate(int64_t rows, int64_t visits, int64_t tiles, Device device, bool outlasts_call) const {
  const std::vector<int64_t> shapes[] = {
      {rows, kRowFields}, {visits}, {visits}, {tiles, request.shape.words(), request.shape.outer()}};
  const auto padded = [](int64_t words) { return ceil_div(words, 64) * 64; };
  const int64_t words = padded(rows * kRowFields) + 2 * padded(visits) + tiles * tile_size();
  Visits result;
  Array memory;
  if (outlasts_call) {
    const KeptBuffer& buffer = result.buffer.emplace(device, (words + 1) * sizeof(int32_t), stream);
    memory = {{buffer.data(), DType::I32, {words}, device}, buffer.owner()};
  } else {
    memory = scratch_array(DType::I32, {words}, device, stream);
  }
  const int32_t* next = static_cast<const int32_t*>(memory.data);
  const std::vector<int64_t>* shape = shapes;
  for (Array* table : {&result.rows, &result.starts, &result.tiles, &result.bits}) {
    *table = {{next, DType::I32, *shape++, device}, memory.owner()};
    next += table == &result.bits ? 0 : padded(table->size());
  }
  return result;
}

Visits PlanLauncher::finish(Visits visits) const {
  visits.rows = {{visits.rows.data, DType::I32, rows_shape(), visits.rows.device}, visits.rows.owner()};
  if (visits.buffer) visits.buffer->mark_filled();
  return visits;
}

Array PlanLauncher::allocate_places(int64_t rows, Device device) const {
  return scratch_array(DType::I32, {rows + 1, kPlaceFields}, device, stream);
}

PlanLauncher::Summaries PlanLauncher::summarise(Device device) const {
  return LongArguments{summarise_tables(mask, request.shape, device, stream), allocate_places(0, device)};
}

void PlanLauncher::prepare(Device device, bool counts_rows) {
  const bool is_long = inner_blocks >= kShortestSummarisedRow && outer_blocks >= kFewestSummarisedRows;
  if (counts_rows || (is_long && count_tables(mask) > 0)) summaries_ = summarise(device);
}

void PlanLauncher::launch(const Visits& into, const PlanLaunch& what) const {
  if (what.rows == 0) return;
  const Device device = into.rows.device;
  const int64_t max_brief_rows = kMaxBriefPairs / request.shape.outer() / std::max<int64_t>(inner_len, 1);
  const bool brief = device.is_cpu() && (what.span > what.rows ? what.rows : row_count()) <= max_brief_rows;
  const bool is_packed = request.sequence_blocks.has_value();  // and so planned in every call
  const Effort effort = summaries_ ? Effort::Long : brief && !is_packed ? Effort::Brief : Effort::Optimised;
  NamedArguments arguments = arguments_for(into, what, summaries_);
  const Kernel kernel = planner_kernel(mask, request.shape, request.offset.dtype(), effort, is_packed);
  kernel(arguments.line_up(kernel), stream);
  if (!is_precompiling()) return;
  // The other machine may plan at other lengths, or on its GPU.
  const Summaries summaries = summarise(device);
  for (const Effort each : {Effort::Brief, Effort::Optimised, Effort::Long}) {
    const Kernel other = planner_kernel(mask, request.shape, request.offset.dtype(), each, is_packed);
    other.precompile(arguments_for(into, what, each == Effort::Long ? summaries : std::nullopt).line_up(other));
  }
}

NamedArguments PlanLauncher::arguments_for(const Visits& into, const PlanLaunch& what,
                                           const Summaries& summaries) const {
  ArrayView these_rows = into.rows;
  these_rows.shape[0] = what.rows;
  NamedArguments arguments(11 + mask.captures().size());
  arguments.add("rows", these_rows).add("starts", into.starts).add("tiles", into.tiles).add("bits", into.bits);
  arguments.add("first_row", what.first_row).add("span", what.span).add("widest", widest_step(inner_blocks));
  arguments.add("heads", planes.heads).add("outer_len", outer_len).add("inner_len", inner_len);
  arguments.add("sequences", request.sequence_blocks);
  arguments.add("q_offset", request.offset.argument()).add_unnamed(mask.captures());
  if (!summaries) return arguments;
  arguments.add("places", what.places.value_or(summaries->no_places)).add("job", static_cast<int64_t>(what.job));
  arguments.add("is_counted", int64_t{what.places.has_value()}).add("every_block", what.every_block);
  for (const Array& summary : summaries->arrays) arguments.add("", summary);
  return arguments;
}

}  // namespace zellige::masking
