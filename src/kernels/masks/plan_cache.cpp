#include "masks/plan_cache.h"

#include <algorithm>

#include "zellige/memory.h"

namespace zellige::masking {
namespace {

// Without a plan, only visits this few are kept.
constexpr int64_t kMaxUnplannedWords = 4 << 20;

template <class T>
void add_bytes(std::string& key, const T& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace

std::optional<std::string> cache_key(const MaskData& mask, const Extents& extents, const Offset& offset) {
  if (offset.array) return {};
  std::string key;
  add_bytes(key, offset.number);
  if (mask.plan) return key;
  for (const lang::Function& function : mask.functions()) {
    if (count_tables(function) > 0) return {};
    const Planes planes = planes_of(function, extents, offset);
    add_bytes(key, std::array{planes.batch, planes.heads, extents.q_len, extents.kv_len});
    key += function.text();
    for (const Argument& capture : function.captures()) {
      if (const auto* integer = std::get_if<int64_t>(&capture)) add_bytes(key, *integer);
      if (const auto* real = std::get_if<double>(&capture)) add_bytes(key, *real);
    }
  }
  return key;
}

std::shared_ptr<const Visits> visits_for(const MaskData& mask, const Request& given, const Stream& stream) {
  Request request = given;
  if (!mask.function.reads(kQuery)) request.offset = {};
  const auto plan = [&](bool outlasts_call) {
    const Reading reading(mask.buffers, stream);
    return std::make_shared<const Visits>(plan_visits(mask.function, request, stream, outlasts_call));
  };
  if (request.sequence_blocks) return plan(false);
  if (request.device.kind == Device::Kind::Abstract) {
    // What is on that device belongs to one recording, so only the host's tables can be kept.
    if (reads_device(mask.function, request.offset)) return plan(false);
    Request on_host = request;
    on_host.device = Device::cpu();
    return std::make_shared<const Visits>(
        upload_visits(*visits_for(mask, on_host, {}), mask.function, request, stream));
  }
  std::optional<std::string> key = cache_key(mask, request.extents, request.offset);
  if (!key) return plan(false);
  add_bytes(*key, std::array<int, 3>{request.shape.queries, request.shape.keys, request.shape.by_keys});
  // A user's kernel needs the bit tiles that attention may have gone without.
  if (request.device.is_cuda()) add_bytes(*key, request.query_bytes.has_value() && reads_device(mask.function));

  static auto& unplanned = *new LruCache<const Visits>(kDerivationsKept);
  LruCache<const Visits>& cache = mask.plan ? mask.plan->visits : unplanned;
  if (std::shared_ptr<const Visits> found = find_on(request.device, stream, cache, *key)) return found;
  std::shared_ptr<const Visits> visits = plan(true);
  const bool is_small = 2 * visits->starts.size() + visits->bits.size() <= kMaxUnplannedWords;
  return mask.plan || is_small ? cache.insert(*key, visits) : visits;
}

Array snapshot(const Array& table, Device device, Buffers& buffers, const Stream& stream) {
  if (device.is_cpu()) return scratch_copy(table, device, stream);
  const size_t bytes = std::max<size_t>(span_of(table).bytes, 1);
  const KeptBuffer& buffer = buffers.emplace_back(device, bytes, stream);
  const ArrayView copy = copy_span(table, buffer.data(), device, stream);
  buffer.mark_filled();
  return {copy, buffer.owner()};
}

}  // namespace zellige::masking
