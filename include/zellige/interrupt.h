// Stopping a long call on the host, as Ctrl-C must.
#pragma once

#include <atomic>
#include <exception>

namespace zellige {

// While one lives, this thread calls `check` now and then, from the middle of its work. If that throws, the work stops
// and the call throws the same. Only one thread of a process may make them.
class Watch {
 public:
  explicit Watch(void (*check)());
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  // Null if there is none.
  static const Watch* of_this_thread();

 private:
  friend bool must_stop() noexcept;
  friend void throw_interruption();

  void (*check_)();
  Watch* outer_;
  std::exception_ptr thrown_;
  std::atomic<bool> stopped_ = false;
};

// Throws if the call is to stop. Kernels ask by themselves; an op's own long loops on the host should call this.
void check_interrupt();

// For the end of the process: the work of every thread stops, now and from now on.
void interrupt_all();

}  // namespace zellige
