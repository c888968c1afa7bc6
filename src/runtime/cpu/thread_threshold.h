// How long a launch must be for threads to pay. That depends on how soon they come, which only trying shows.
#pragma once

#include <algorithm>
#include <atomic>

namespace zellige::runtime {

// All times are in seconds. Callers on several threads may lose each other's updates, which costs only speed.
class ThreadThreshold {
 public:
  static constexpr double kToWake = 50e-6, kIfSpinning = 12e-6;

  // Threads spin for a while after their work, so in a run of launches only the first has to wake them.
  double at(double now) const {
    const double least = now - last_end_ < kSpinTime && now >= brief_again_ ? kIfSpinning : kToWake;
    return now - woken_ < kSpinTime ? least : std::max<double>(least, to_stay_alone_);
  }

  void ran_alone(double start, double end) {
    if (to_stay_alone_ > 0) to_stay_alone_ = to_stay_alone_ - (end - start);
    last_end_ = end;
  }

  // `delay` is how late the last thread came. On a busy machine that may be milliseconds, and the launch must wait.
  void ran_on_threads(double start, double end, double delay) {
    const bool should_have_spun = start - last_threaded_end_ < kSpinTime;
    if (should_have_spun && delay > kIfSpinning / 2) brief_again_ = end + kPauseAfterDelay * delay;
    woken_ = should_have_spun ? 0 : end;
    // One late start says little, and would halve the speed of all the launches in twice its time.
    to_stay_alone_ = 2 * std::min(delay, std::max<double>(recent_delay_, kToWake));
    recent_delay_ = std::max(delay, recent_delay_ / 2);
    last_threaded_end_ = end;
    last_end_ = end;
  }

 private:
  static constexpr double kSpinTime = 1e-3;
  static constexpr double kPauseAfterDelay = 32;  // so threads that sleep at once cost brief launches only 3%

  struct Seconds {
    operator double() const { return value.load(std::memory_order_relaxed); }
    Seconds& operator=(double seconds) {
      value.store(seconds, std::memory_order_relaxed);
      return *this;
    }
    std::atomic<double> value = 0;
  };

  Seconds last_end_, last_threaded_end_;
  Seconds woken_;          // the end of the last launch on threads, if it had to wake them
  Seconds brief_again_;    // from when brief launches may use threads
  Seconds recent_delay_;   // the longest, halved at each launch
  Seconds to_stay_alone_;  // of work, before threads are tried again
};

}  // namespace zellige::runtime
