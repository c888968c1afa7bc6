#include "masks/token_order.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "zellige/cache.h"
#include "zellige/interrupt.h"
#include "zellige/memory.h"
#include "zellige/support.h"

namespace zellige::masking {
namespace {

using namespace lang;
using enum DType;

constexpr int kStretch = 128;         // of tokens, where each has one number
constexpr int kElementsTaken = 4096;  // on a GPU 32 for each thread, all in flight at once
constexpr int kWayBits = 3;           // a pass of the sort merges eight runs

std::vector<int64_t> by_token() { return {kAnySize, kAnySize, kAnySize}; }

// Cuts the tokens of each sample and head of `array` into stretches.
void for_each_stretch(const Ref& array, const Expr& length, int stretch,
                      const std::function<void(const Expr& b, const Expr& h, const Expr& first)>& body,
                      const lang::Schedule& schedule = {}) {
  const Expr stretches = cast(ceil_div(length, stretch), I32), heads = cast(array.size(1), I32);
  const auto one_stretch = [&](const Expr& index) {
    const Expr plane = trunc_div(cast(index, I32), stretches);
    body(trunc_div(plane, heads), trunc_rem(plane, heads),
         as_position(trunc_rem(cast(index, I32), stretches)) * stretch);
  };
  grid(array.size(0) * array.size(1) * stretches, one_stretch, schedule);
}

struct KeyCode {
  int side;
  FunctionCode code;
  bool operator==(const KeyCode&) const = default;
};

void trace_keys(std::optional<DType> offsets, std::optional<DType> lengths, const std::vector<KeyCode>& keys) {
  const OffsetParameter offset(offsets);
  const std::optional<Ref> kv_lens = lengths ? std::optional(input(*lengths, {kAnySize})) : std::nullopt;
  const Expr longest = as_length(parameter(I32));
  std::vector<Ref> values;
  std::vector<Captures> functions;
  for (const KeyCode& key : keys) {
    values.push_back(output(I64, by_token()));
    functions.emplace_back(key.code);
  }
  const auto evaluate = [&](const Expr& b, const Expr& h, const Expr& first) {
    const Expr at = first + col_indices(kStretch);
    for (size_t number = 0; number < keys.size(); ++number) {
      Expr value = functions[number]({b, h, at + offset.of(b), at, at});
      if (kv_lens && keys[number].side == kKeys) value = where(at < kv_lens->at({b}), value, INT64_MAX);
      values[number].store({b, h, cols(first, kStretch)}, value);
    }
  };
  for_each_stretch(values[0], longest, kStretch, evaluate, {.brief = true});
}

// One pass of a merge sort, over sorted runs of 2^shift tokens. Each token counts those that go before it in each run
// of its group, by binary search, and so finds its place with no help from the others.
void trace_merge() {
  const Expr shift = clamp(parameter(I32), 0, std::bit_width(uint64_t{kMaxLength}));
  const Ref values = input(I64, by_token()), positions = input(I32, by_token());  // empty in the first pass
  const Ref merged_values = output(I64, by_token()), merged_positions = output(I32, by_token());
  const Ref places = output(I32, by_token());
  const Expr length = cast(values.size(2), I32), run = 1 << shift;
  for_each_stretch(values, length, kStretch, [&](const Expr& b, const Expr& h, const Expr& first) {
    const Expr own = cast(first + col_indices(kStretch), I32), value = values.at({b, h, own});
    const Expr group = own & -(run << kWayBits), begin = group + cast(row_indices(1 << kWayBits), I32) * run;
    const Expr count = minimum(length - begin, run);
    Var before(full(1 << kWayBits, kStretch, constant(0, I32)));
    loop(0, shift + 1, [&](const Expr& step) {
      const Expr more = before + (run >> cast(step, I32)), other = begin + more - 1, theirs = values.at({b, h, other});
      before = where((more <= count) & ((theirs < value) | ((theirs == value) & (other < own))), more, before);
    });
    const Expr place = group + sum(before, 0), position = where(shift == 0, own, positions.at({b, h, own}));
    merged_values.set({b, h, place}, value, own < length);
    merged_positions.set({b, h, place}, position, own < length);
    places.set({b, h, position}, place, own < length);
  });
}

// Each token is a page of one slot, so its row is looked up once and copied whole.
void trace_take_rows(DType dtype, int width) {
  const Ref from = input(dtype, {kAnySize, 1, kAnySize, kAnySize, width});
  const Ref indices = input(I32, by_token());
  const Ref to = output(dtype, {kAnySize, kAnySize, kAnySize, width});
  const int count = std::min<int>(kElementsTaken / std::bit_ceil<uint32_t>(width), kStretch);
  for_each_stretch(to, to.size(2), count, [&](const Expr& b, const Expr& h, const Expr& first) {
    const Expr tile = from.load_pages(indices.pick(0, b).pick(0, h), rows(first, count), {b, h, cols(0, width)});
    to.store({b, h, rows(first, count), cols(0, width)}, whole(tile));
  });
}

void trace_take_numbers(DType dtype) {
  const Ref from = input(dtype, by_token()), indices = input(I32, by_token()), to = output(dtype, by_token());
  for_each_stretch(to, to.size(2), kStretch, [&](const Expr& b, const Expr& h, const Expr& first) {
    to.store({b, h, cols(first, kStretch)}, from.at({b, h, indices.load({b, h, cols(first, kStretch)})}));
  });
}

// A stable sort of 0, 1, 2, ... that moves each run of equal tokens as one.
void sort_by_runs(std::span<int32_t> positions, const auto& goes_before) {
  std::vector<std::pair<int32_t, int32_t>> runs;
  for (const int32_t token : positions) {
    if (token == 0 || goes_before(token - 1, token) || goes_before(token, token - 1)) runs.emplace_back(token, token);
    ++runs.back().second;
  }
  std::ranges::stable_sort(runs, goes_before, &std::pair<int32_t, int32_t>::first);
  for (auto next = positions.begin(); const auto& [begin, end] : runs) {
    std::iota(next, next + (end - begin), begin);
    next += end - begin;
  }
}

// An axis of size 1 is repeated.
ArrayView spread(ArrayView array, Planes planes) {
  for (const int axis : {0, 1}) array.strides[axis] *= array.shape[axis] > 1;
  array.shape[0] = planes.batch;
  array.shape[1] = planes.heads;
  return array;
}

}  // namespace

std::vector<Array> evaluate_keys(std::span<const TokenKey> keys, const Tokens& tokens, const Stream& stream) {
  if (keys.empty()) return {};
  const Extents& extents = tokens.extents;
  Planes planes{tokens.kv_lens ? tokens.kv_lens->shape[0] : 1, 1};
  for (const TokenKey& key : keys) {
    const Planes own = planes_of(key.function, extents, tokens.offset);
    planes = {std::max(planes.batch, own.batch), std::max(planes.heads, own.heads)};
  }

  std::vector<Argument> arguments{tokens.offset.argument()};
  if (tokens.kv_lens) arguments.emplace_back(*tokens.kv_lens);
  arguments.emplace_back(std::max(extents.q_len, extents.kv_len));
  std::vector<KeyCode> codes;
  std::vector<Array> values;
  std::vector<Function> moved;
  for (const TokenKey& key : keys) {
    const std::vector shape{planes.batch, planes.heads, key.side == kQueries ? extents.q_len : extents.kv_len};
    arguments.emplace_back(values.emplace_back(scratch_array(I64, shape, tokens.device, stream)));
    const std::vector<Argument>& captures =
        moved.emplace_back(moved_to(tokens.device, key.function, stream)).captures();
    arguments.insert(arguments.end(), captures.begin(), captures.end());
    codes.push_back({key.side, key.function});
  }
  cached_kernel("evaluate_keys", trace_keys, tokens.offset.dtype(), dtype_of(tokens.kv_lens), codes)(arguments, stream);
  return values;
}

Order sort_on_host(const std::vector<ArrayView>& values, Planes planes, int64_t length) {
  const std::vector shape{planes.batch, planes.heads, length};
  Order order{Array::empty(I32, shape), Array::empty(I32, shape), false};
  for (int64_t first = 0; first < order.positions.size(); first += length) {
    check_interrupt();
    const std::span positions(static_cast<int32_t*>(order.positions.data) + first, length);
    std::iota(positions.begin(), positions.end(), 0);
    const auto goes_before = [&](int32_t a, int32_t b) {
      for (const ArrayView& key : values) {
        const int64_t* of = static_cast<const int64_t*>(key.data) + first;
        if (of[a] != of[b]) return of[a] < of[b];
      }
      return false;
    };
    if (!std::ranges::is_sorted(positions, goes_before)) {
      sort_by_runs(positions, goes_before);
      order.moves = true;
    }
    for (int32_t place = 0; place < length; ++place)
      static_cast<int32_t*>(order.places.data)[first + positions[place]] = place;
  }
  return order;
}

// The passes take turns with two sets of arrays, of which `values` is one.
Order sort_on_device(const Array& values, const Stream& stream) {
  const auto allocate = [&](DType dtype) {
    return scratch_array(dtype, {values.shape[0], values.shape[1], values.shape[2]}, values.device, stream);
  };
  const Kernel merge = cached_kernel("merge_tokens", trace_merge);
  Order order{allocate(I32), allocate(I32)};
  Array sorted = values, spare_values = allocate(I64), spare_positions = allocate(I32);
  for (int64_t shift = 0; shift == 0 || int64_t{1} << shift < values.shape[2]; shift += kWayBits) {
    const ArrayView positions = shift == 0 ? ArrayView(nullptr, I32, {0, 0, 0}, values.device) : order.positions;
    merge(std::vector<Argument>{shift, sorted, positions, spare_values, spare_positions, order.places}, stream);
    std::swap(sorted, spare_values);
    std::swap(order.positions, spare_positions);
  }
  return order;
}

Array in_order(const Array& values, const Order& order, const Stream& stream) {
  if (!order.moves) return values;
  const Planes planes{std::max(values.shape[0], order.positions.shape[0]),
                      std::max(values.shape[1], order.positions.shape[1])};
  const ArrayView from = spread(values, planes), positions = spread(order.positions, planes);
  const int64_t length = values.shape[2];
  Array sorted = scratch_array(I64, {planes.batch, planes.heads, length}, values.device, stream);
  if (!values.device.is_cpu()) {
    take_tokens(from, positions, sorted, stream);
    return sorted;
  }
  // On the host, a kernel would take longer to compile than this takes to run.
  for (int64_t plane = 0; plane < planes.batch * planes.heads; ++plane) {
    const auto start = [&](const ArrayView& array) {
      return plane / planes.heads * array.strides[0] + plane % planes.heads * array.strides[1];
    };
    const int64_t* of = static_cast<const int64_t*>(from.data) + start(from);
    std::ranges::transform(std::span(static_cast<const int32_t*>(positions.data) + start(positions), length),
                           static_cast<int64_t*>(sorted.data) + start(sorted),
                           [&](int32_t position) { return of[position]; });
  }
  return sorted;
}

void take_tokens(const ArrayView& from, const ArrayView& indices, const ArrayView& to, const Stream& stream) {
  const DType dtype = from.dtype;
  if (from.rank == 3) {
    const Kernel take = cached_kernel("take_numbers", trace_take_numbers, dtype);
    return take(std::vector<Argument>{from, indices, to}, stream);
  }
  const int width = static_cast<int>(from.shape[3]);
  const Kernel take = cached_kernel("take_rows", trace_take_rows, dtype, width);
  const ArrayView pages = from.swap_axes(1, 2).swap_axes(0, 1).insert_axis(1);
  take(std::vector<Argument>{pages, indices, to}, stream);
}

}  // namespace zellige::masking
