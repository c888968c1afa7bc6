#include "shared_memory.h"

#include <algorithm>
#include <cstring>

#include "block.h"

namespace emulator {

void Clock::advance(int agent, int time) {
  if (time >= 1 << 21) fault("too many synchronisations in one block for the emulator");
  int& known = times_[threads_ + agent];
  known = std::max(known, time);
}

void Clock::join(const Clock& other) {
  const size_t count = times_.size();
  for (size_t i = 0; i < count; ++i) times_[i] = std::max(times_[i], other.times_[i]);
}

void Clock::fence() { std::copy_n(times_.begin() + threads_, threads_, times_.begin()); }

SharedMemory::History* SharedMemory::locate(Address at, unsigned bytes, const Access& access) {
  if (at < kSharedBase || size_t{at} - kSharedBase + bytes > bytes_.size()) {
    fault("%s at offset %d is outside the %zu bytes of shared memory", access.what, int(at - kSharedBase),
          bytes_.size());
  }
  if (at & (bytes - 1)) fault("%s of %u bytes at offset %u is misaligned", access.what, bytes, at - kSharedBase);
  return &history_[at - kSharedBase];
}

inline void SharedMemory::check_order(Address at, Stamp earlier, bool wrote, const Access& access) {
  if (!access.clock.has_seen(earlier)) [[unlikely]] {
    fault("race on shared memory at offset %u: %s does not wait for a %s by %s", at - kSharedBase, access.what,
          wrote ? "write" : "read", block().agent_name(earlier.agent));
  }
  if (wrote && access.asynchronous && !access.clock.has_fenced(earlier)) [[unlikely]] {
    fault("no proxy fence between a write by thread %d and %s, at offset %u of shared memory", int(earlier.agent),
          access.what, at - kSharedBase);
  }
}

const uint8_t* SharedMemory::read(Address at, unsigned bytes, const Access& access) {
  History* history = locate(at, bytes, access);
  const bool sample = (++reads_ * 0x9E3779B9u) >> 30 == 0;
  const Stamp stamp = access.stamp;
  Stamp checked;
  for (unsigned i = 0; i < bytes; ++i) {
    History& byte = history[i];
    if (byte.write != checked) check_order(at + i, checked = byte.write, true, access);
    if (byte.last_read.agent != stamp.agent && (sample || !byte.sampled_read.time)) byte.sampled_read = byte.last_read;
    byte.last_read = stamp;
  }
  return raw(at);
}

void SharedMemory::write(Address at, const void* data, unsigned bytes, const Access& access) {
  History* history = locate(at, bytes, access);
  // Threads that hold copies of one value may all store it.
  const bool repeats = data && std::memcmp(raw(at), data, bytes) == 0;
  for (unsigned i = 0; i < bytes; ++i) {
    History& byte = history[i];
    const bool may_collide =
        (repeats && byte.write.agent < block().threads.size()) || (access.unordered && byte.unordered);
    if (!may_collide) check_order(at + i, byte.write, true, access);
    check_order(at + i, byte.last_read, false, access);
    check_order(at + i, byte.sampled_read, false, access);
    byte = {.write = access.stamp, .unordered = access.unordered};
  }
  if (data) std::memcpy(raw(at), data, bytes);
}

void SharedMemory::restamp(Address at, unsigned bytes, Stamp stamp) {
  for (unsigned i = 0; i < bytes; ++i) history_[at - kSharedBase + i].write = stamp;
}

void read_shared(Address at, void* to, unsigned bytes) {
  std::memcpy(to, block().shared.read(at, bytes, self().access("a load")), bytes);
}

void write_shared(Address at, const void* from, unsigned bytes) {
  block().shared.write(at, from, bytes, self().access("a store"));
}

void* update_shared(Address at, unsigned bytes) {
  Access access = self().access("an update");
  access.unordered = true;
  block().shared.write(at, nullptr, bytes, access);
  return block().shared.raw(at);
}

void fence_proxy_async() {
  self().clock.fence();
  self().tick();
}

}  // namespace emulator
