#include "runtime/cuda/work_counters.h"

#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/cuda/capture.h"
#include "runtime/cuda/memory.h"

namespace zellige::runtime::cuda {
namespace {

constexpr size_t kCountersAtOnce = 4096;

class WorkCounters {
 public:
  // The caller holds a ContextScope, which has checked the device's index.
  static WorkCounters& of(Device device) {
    static auto* const devices = new std::deque<WorkCounters>(device_count());
    return (*devices)[device.index];
  }

  void* take(Device device) {
    drop_released_objects();
    std::unique_lock lock(mutex_);
    if (spare_.empty()) {
      lock.unlock();  // allocating may give counters back
      auto* fresh = static_cast<uint32_t*>(allocate_lasting_zeros(device, kCountersAtOnce));
      lock.lock();
      for (size_t i = 0; i < kCountersAtOnce; ++i) spare_.push_back(fresh + i);
    }
    void* counter = spare_.back();
    spare_.pop_back();
    return counter;
  }

  void give_back(void* counter) {
    const std::lock_guard lock(mutex_);
    spare_.push_back(counter);
  }

  void* of_stream(const ContextScope& context, Device device, void* stream) {
    const StreamKey key = key_of(context, stream);
    std::unique_lock lock(mutex_);
    if (const auto found = by_stream_.find(key); found != by_stream_.end()) return found->second;
    lock.unlock();
    void* counter = take(device);
    lock.lock();
    const auto [entry, is_new] = by_stream_.try_emplace(key, counter);
    if (!is_new) spare_.push_back(counter);
    return entry->second;
  }

 private:
  std::mutex mutex_;
  std::vector<void*> spare_;
  std::map<StreamKey, void*> by_stream_;
};

}  // namespace

void reserve_work_counter(Device device) {
  const ContextScope context(device);
  WorkCounters& counters = WorkCounters::of(device);
  counters.give_back(counters.take(device));
}

void* work_counter_for(const ContextScope& context, Device device, void* stream) {
  WorkCounters& counters = WorkCounters::of(device);
  const std::optional<Capture> capture = Capture::of(context, stream);
  if (!capture) return counters.of_stream(context, device, stream);
  const std::shared_ptr<void> counter(counters.take(device), [&counters](void* done) { counters.give_back(done); });
  capture->keep(context, counter);
  return counter.get();
}

}  // namespace zellige::runtime::cuda
