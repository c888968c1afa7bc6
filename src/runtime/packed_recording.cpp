#include <bit>
#include <cstring>
#include <utility>

#include "support/check.h"
#include "zellige/recording.h"
#include "zellige/support.h"

namespace zellige {
namespace {

constexpr int64_t kPackedAlignment = 256;

// Small sizes go by factors of 4. Large ones waste at most a quarter.
int64_t standard_size(int64_t bytes) {
  for (int64_t size = 1 << 16; size <= 1 << 20; size *= 4)
    if (bytes <= size) return size;
  return round_up(bytes, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 4));
}

}  // namespace

Recorded pack(Recording recording, const std::vector<Array>& constants, int outputs) {
  const std::vector<int64_t> bytes = std::exchange(recording.bytes, {});
  const int buffers = static_cast<int>(bytes.size()), read_only = recording.read_only;
  const int inputs = read_only - static_cast<int>(constants.size());
  ZL_ASSERT(inputs >= 0 && outputs >= 0 && read_only + outputs <= buffers);

  struct Place {
    int buffer;
    int64_t offset;
  };
  std::vector<Place> places;
  const auto keep_until = [&](int end) {
    while (std::ssize(places) < end) {
      places.push_back({static_cast<int>(recording.bytes.size()), 0});
      recording.bytes.push_back(bytes[places.size() - 1]);
    }
  };
  const auto join_until = [&](int end) {
    if (std::ssize(places) == end) return;
    int64_t offset = 0;
    while (std::ssize(places) < end) {
      places.push_back({static_cast<int>(recording.bytes.size()), offset});
      offset += round_up(bytes[places.size() - 1], kPackedAlignment);
    }
    recording.bytes.push_back(standard_size(offset));
  };
  keep_until(inputs);
  join_until(read_only);
  recording.read_only = static_cast<int>(recording.bytes.size());
  keep_until(read_only + outputs);
  join_until(buffers);

  for (Recording::Launch& launch : recording.launches) {
    for (auto& argument : launch.arguments) {
      auto* slice = std::get_if<Recording::Slice>(&argument);
      if (slice == nullptr || slice->buffer < 0) continue;
      slice->offset += places[slice->buffer].offset;
      slice->buffer = places[slice->buffer].buffer;
    }
  }
  if (constants.empty()) return {std::move(recording), constants};
  const Array joined = Array::empty(DType::U8, {recording.bytes[inputs]});
  for (int n = inputs; n < read_only; ++n)
    if (bytes[n] > 0)
      std::memcpy(static_cast<char*>(joined.data) + places[n].offset, constants[n - inputs].data, bytes[n]);
  return {std::move(recording), std::vector{joined}};
}

}  // namespace zellige
