// cp.async. Its bytes count as written, at a time that no thread ever sees, from its start until its own thread has
// waited for it. They are then that thread's ordinary write, which the others see after a barrier.
#include <algorithm>
#include <cstring>

#include "block.h"
#include "control.h"

namespace emulator {

void copy_async(Address to, const void* from, unsigned bytes, int line) {
  Thread& thread = self();
  thread.line = line;
  Copy copy{to, thread.committed_copies + 1};
  if (bytes > copy.data.size()) fault("a cp.async cannot read %u bytes", bytes);
  if (reinterpret_cast<uintptr_t>(from) % copy.data.size()) fault("a cp.async from %p is misaligned", from);
  if (bytes == copy.data.size()) {
    std::memcpy(copy.data.data(), global(from, bytes), bytes);
  } else {
    for (unsigned i = 0; i < bytes; ++i)
      copy.data[i] = *static_cast<uint8_t*>(global(static_cast<const uint8_t*>(from) + i, 1));
  }
  if (block().copy_agent < 0)
    block().copy_agent = block().add_agent("a cp.async in flight in block", int(block().index));
  block().shared.write(to, nullptr, copy.data.size(), {"a cp.async", thread.clock, {uint32_t(block().copy_agent), 1}});
  thread.copies.push_back(copy);
  ++counters().async_copies;
}

void copy_commit() { ++self().committed_copies; }

void copy_wait(int pending, int line) {
  Thread& thread = self();
  thread.line = line;
  std::erase_if(thread.copies, [&](const Copy& copy) {
    if (copy.group > thread.committed_copies - pending) return false;
    std::ranges::copy(copy.data, block().shared.raw(copy.to));
    block().shared.restamp(copy.to, copy.data.size(), thread.clock.now(thread.index));
    return true;
  });
}

}  // namespace emulator
