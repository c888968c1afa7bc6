#include <cmath>

#include "masks/plan_cache.h"
#include "masks/read_check.h"
#include "masks/visit_tables.h"
#include "zellige/support.h"
#include "zellige/target.h"
#include "zellige/visits.h"

namespace zellige {

using namespace masking;

namespace {

constexpr int kMaxBlockSide = 256;
constexpr int kAnyCount = -1;  // of samples or heads, where the plan was given none
// A row whose mask depends on a read beyond a table has one visit, which lies beyond all tables and gives NaN.
constexpr int kFaultyVisit = INT32_MAX >> 1;
constexpr int kFaultyTile = kWholeBlock - 1;

BlockShape checked_shape(int queries, int keys) {
  if (queries < 1 || queries > kMaxBlockSide || keys < 1 || keys > kMaxBlockSide || keys % kWordBits != 0)
    fail<CompileError>("a plan's blocks have 1 to ", kMaxBlockSide, " queries and a multiple of ", kWordBits,
                       " keys up to ", kMaxBlockSide, ", not ", queries, " x ", keys);
  return {queries, keys};
}

// Refuses such a read if the kernel runs on the host. True if only a device can tell.
bool needs_search(const MaskData& mask, Device device, const Stream& stream) {
  const Pairs pairs{mask.plan->extents};
  if (mask.plan->sound_offset != 0) {
    const Reading reading(mask.buffers, stream);
    const bool is_sound = device.is_cpu()
                              ? check_reads(moved_to(device, mask.function, stream), pairs, "[plan] the mask")
                              : is_known_sound(mask.function, pairs);
    if (!is_sound) return true;
    mask.plan->sound_offset = 0;
  }
  return is_precompiling() && !is_proven(mask.function, &mask.function, pairs);
}

void trace_clear_marks() {
  const lang::Ref marks = lang::output(DType::F32, {lang::kAnySize});
  lang::grid(lang::tiled(marks.size(0), kMaxBlockSide),
             [&](const lang::TileRange& r) { marks.store({lang::cols(r)}, 0); });
}

// `marks` is NaN for each faulty query.
void trace_mark_rows(int queries) {
  using namespace lang;
  const std::vector<int64_t> shape{kAnySize, kAnySize, kAnySize, kRowFields};
  const Ref marked = output(DType::I32, shape), listed = input(DType::I32, shape);
  const Ref marks = input(DType::F32, {kAnySize, kAnySize, kAnySize});
  grid({tiled(listed.size(0), 1), tiled(listed.size(1), 1), tiled(listed.size(2), 1)},
       [&](const std::vector<TileRange>& at) {
         const Expr b = at[0].start, h = at[1].start, rank = at[2].start;
         const Expr start = listed.at({b, h, rank, int{kRowStart}});
         const Expr is_faulty = to_scalar(sum(marks.load({b, h, cols(start, queries)}), 1)) != 0;
         marked.set({b, h, rank, int{kRowStart}}, start);
         for (const auto& [field, value] : {std::pair<int, int>(kFirstVisit, kFaultyVisit), {kVisitCount, 1}})
           marked.set({b, h, rank, field}, where(is_faulty, value, listed.at({b, h, rank, field})));
       });
}

// A copy of the table of rows, for one call, in which the faulty ones have kFaultyVisit.
Array with_faults_marked(const Array& rows, const MaskData& mask, int queries, const Stream& stream) {
  const Extents& extents = mask.plan->extents;
  const Array marks = scratch_array(DType::F32, {rows.shape[0], rows.shape[1], extents.q_len}, rows.device, stream);
  const ArrayView flat(marks.data, marks.dtype, {marks.size()}, marks.device);
  cached_kernel("clear_marks", trace_clear_marks)(std::vector<Argument>{flat}, stream);
  const Reading reading(mask.buffers, stream);
  fill_pairs_with_nan(strays_of(mask.function, extents), {extents}, {marks.insert_axis(3)}, {}, stream);
  Array marked =
      scratch_array(DType::I32, {rows.shape[0], rows.shape[1], rows.shape[2], kRowFields}, rows.device, stream);
  cached_kernel("mark_faulty_rows", trace_mark_rows, queries)(std::vector<Argument>{marked, rows, marks}, stream);
  return marked;
}

}  // namespace

namespace lang {

struct Visits::Data {
  VisitTables tables;
  Expr queries = parameter(DType::I32), batch = parameter(DType::I32), heads = parameter(DType::I32);
  Expr q_len = as_length(parameter(DType::I32)), kv_len = as_length(parameter(DType::I32));
  // The planner lists the longest rows first; this tells where each block's is.
  Ref ranks = scratch(DType::I32, {tables.rows.size(0), tables.rows.size(1), tables.rows.size(2)});
};

Visits::Visits(int queries, int keys) : data_(new Data{{checked_shape(queries, keys)}}) {
  require(data_->queries == queries, concat("it takes a plan in blocks of ", queries, " queries, not {}"),
          {data_->queries});
  const Ref& listed = data_->tables.rows;
  grid({tiled(listed.size(0), 1), tiled(listed.size(1), 1)}, [&](const std::vector<TileRange>& at) {
    const Expr b = at[0].start, h = at[1].start;
    loop(0, listed.size(2), [&](const Expr& rank) {
      data_->ranks.set({b, h, trunc_div(listed.at({b, h, rank, int{kRowStart}}), queries)}, rank);
    });
  });
}

Expr Visits::q_len() const { return data_->q_len; }
Expr Visits::kv_len() const { return data_->kv_len; }

Visits::Row Visits::row(const Expr& b, const Expr& h, const Expr& block) const {
  const Ref& ranks = data_->ranks;
  const auto is_within = [](const Expr& index, const Expr& count) {
    return (count == kAnyCount) | ((index >= 0) & (index < count));
  };
  // A mask that does not read b or h has one plane for all of them.
  const Expr sample = where(ranks.size(0) == 1, 0, b), head = where(ranks.size(1) == 1, 0, h);
  const VisitTables::Row found = data_->tables.row(sample, head, ranks.at({sample, head, block}));
  const Expr exists = is_within(b, data_->batch) & is_within(h, data_->heads) & is_within(block, ranks.size(2));
  return {where(exists, found.count, 0), found.first_visit};
}

Visits::Visit Visits::visit(const Row& row, const Expr& number) const {
  const Expr place = row.first_visit + number;
  return {as_position(data_->tables.starts.at({place})),
          where(place == kFaultyVisit, kFaultyTile, data_->tables.tiles.at({place}))};
}

Expr Visits::hide(const Visit& visit, const Expr& scores, const Expr& filler) const {
  const BlockShape shape = data_->tables.shape;
  if (scores.rows() != shape.queries || scores.cols() != shape.keys)
    fail<CompileError>("the plan's blocks are ", shape.queries, " x ", shape.keys, ", but this tile is ", scores.rows(),
                       " x ", scores.cols());
  Var hidden(whole(scores));
  when(visit.tile != kWholeBlock, [&] {
    const Expr own =
        is_float(scores.dtype()) ? where(visit.tile == kFaultyTile, NAN, cast(filler, scores.dtype())) : filler;
    hidden = where(unpack_bits(data_->tables.words_of(visit.tile), shape.keys), hidden, own);
  });
  const Expr keys = minimum(valid_count(scores, 1), kv_len() - visit.first_key);
  return limit(limit(hidden, 0, valid_count(scores, 0)), 1, keys);
}

}  // namespace lang

struct PlanArguments::Data {
  Plan plan;
  int queries;
  std::shared_ptr<const masking::Visits> visits;
  Reading reading;
  Array rows;
};

PlanArguments::PlanArguments(const Plan& plan, int queries, int keys, Device device, const Stream& stream) {
  const Mask mask = plan;
  const MaskData& data = *MaskData::of(mask);
  const auto visits = visits_for(data, {data.plan->extents, {}, checked_shape(queries, keys), device}, stream);
  if (!visits->has_bits)
    fail("[plan] its mask reads arrays on the device, and at ", plan.q_len(), " x ", plan.kv_len(),
         " its partly masked blocks might not fit in ", kBitPoolBytes >> 20, " MiB; plan it from arrays on the host");
  const Buffers buffers = visits->buffer ? Buffers{*visits->buffer} : Buffers{};
  const std::shared_ptr<Data> made(new Data{plan, queries, visits, {buffers, stream}, visits->rows});
  if (needs_search(data, device, stream)) made->rows = with_faults_marked(visits->rows, data, queries, stream);
  data_ = made;
}

void PlanArguments::append_to(std::vector<Argument>& arguments) const {
  const Plan& plan = data_->plan;
  const masking::Visits& visits = *data_->visits;
  arguments.insert(arguments.end(),
                   {data_->rows, visits.starts, visits.tiles, visits.flat_bits(), int64_t{data_->queries},
                    plan.batch().value_or(kAnyCount), plan.heads().value_or(kAnyCount), plan.q_len(), plan.kv_len()});
}

}  // namespace zellige
