// Shared memory that reports data races, whatever order the threads happen to run in.
//
// Whatever touches shared memory is an agent with a time of its own: a thread, whose time moves on at each
// synchronisation; a warp's wgmmas and a thread's TMA stores, which count committed groups; and the TMA loads of an
// mbarrier, which count its phases. Each byte remembers the agent and time of its last write and of recent reads. Each
// thread has a Clock: for every agent, the latest time that is known to lie before the thread's present. Barriers pass
// clocks on, and an access is a race if a conflicting one lies beyond the thread's clock.
//
// Say thread 0 starts a TMA load on an mbarrier in its third phase: the bytes are stamped (mbarrier, 3). Thread 200
// waits with the wrong parity and returns at once, knowing only (mbarrier, 2). Its first read is reported, even if the
// load has landed by then.
//
// TMA and wgmma see a thread's ordinary write only after a proxy fence, so a clock also holds each thread's latest time
// that lies before such a fence.
#pragma once

#include <cstdint>
#include <vector>

#include "machine.h"

namespace emulator {

struct Stamp {
  uint32_t agent : 11 = 0;
  uint32_t time : 21 = 0;  // 0: never
  bool operator==(const Stamp&) const = default;
};

class Clock {
 public:
  // Agents 0 to threads - 1 are the threads.
  static constexpr int kOtherAgents = 192;

  explicit Clock(int threads) : threads_(threads), times_(2 * threads + kOtherAgents) {}

  Stamp now(int agent) const { return {uint32_t(agent), uint32_t(times_[threads_ + agent])}; }
  void advance(int agent, int time);
  void tick(int agent) { advance(agent, times_[threads_ + agent] + 1); }
  void join(const Clock& other);
  void fence();

  bool has_seen(Stamp stamp) const { return times_[threads_ + stamp.agent] >= int(stamp.time); }
  bool has_fenced(Stamp stamp) const { return stamp.agent >= threads_ || times_[stamp.agent] >= int(stamp.time); }

 private:
  int threads_;
  std::vector<int> times_;  // each thread's fenced time, and then each agent's time
};

// Who makes an access.
struct Access {
  const char* what;
  const Clock& clock;
  Stamp stamp;
  bool asynchronous = false;
  bool unordered = false;  // an atomic add, or a scatter's write
};

class SharedMemory {
 public:
  explicit SharedMemory(unsigned bytes) : bytes_(bytes, 0xFF), history_(bytes) {}  // NaN in every float dtype

  // These check an access that is aligned to its size, and record it.
  const uint8_t* read(Address at, unsigned bytes, const Access& access);
  // Without `data`, the bytes arrive later, through `raw`.
  void write(Address at, const void* data, unsigned bytes, const Access& access);

  // Gives a write that has been checked another stamp.
  void restamp(Address at, unsigned bytes, Stamp stamp);

  uint8_t* raw(Address at) { return &bytes_[at - kSharedBase]; }

 private:
  struct History {
    Stamp write;
    Stamp last_read;
    Stamp sampled_read;      // some earlier one, since keeping every reader would cost too much
    bool unordered = false;  // the write was
  };

  History* locate(Address at, unsigned bytes, const Access& access);
  static void check_order(Address at, Stamp earlier, bool wrote, const Access& access);

  std::vector<uint8_t> bytes_;
  std::vector<History> history_;
  unsigned reads_ = 0;
};

// The XOR acts on the absolute address. `width` is 16 (none), 32, 64 or 128.
inline Address swizzle(Address address, unsigned width) { return address ^ ((address >> 7 & (width / 16 - 1)) << 4); }

}  // namespace emulator
