#include "support/interrupt.h"

#include <pthread.h>

#include <chrono>
#include <csignal>
#include <stdexcept>
#include <thread>
#include <utility>

namespace zellige {

constinit std::atomic<int32_t> interrupt_word = 0;

namespace {

// The word is kCheckDue, plus kStopping for each call that is being stopped.
constexpr int32_t kCheckDue = 1, kStopping = 2;
// A check may have to wait some milliseconds for Python's lock.
constexpr std::chrono::milliseconds kTick(200);
constexpr int kIdleTicksBeforeSleep = 50;

constinit thread_local Watch* own_watch = nullptr;
constinit thread_local const Watch* helped_watch = nullptr;
constinit std::atomic<bool> all_interrupted = false;

constinit std::atomic<uint32_t> watches_made = 0;
constinit std::atomic<bool> is_watching = false;
constinit bool has_timer = false;

void* run_timer(void*) {
  uint32_t seen = 0;
  for (int idle_ticks = 0;;) {
    std::this_thread::sleep_for(kTick);
    const uint32_t before = std::exchange(seen, watches_made);
    const bool watching = is_watching;
    watching ? interrupt_word |= kCheckDue : interrupt_word &= ~kCheckDue;
    idle_ticks = watching || seen != before ? 0 : idle_ticks + 1;
    if (idle_ticks >= kIdleTicksBeforeSleep) watches_made.wait(seen);
  }
}

// If the system has no thread to spare, calls still run, and the next one tries again.
void start_timer() {
  [[maybe_unused]] static const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { has_timer = false; });
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // the new thread inherits this, and so takes none of the signals
  pthread_t timer;
  has_timer = pthread_create(&timer, nullptr, run_timer, nullptr) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (has_timer) pthread_detach(timer);
}

}  // namespace

Watch::Watch(void (*check)()) : check_(check), outer_(std::exchange(own_watch, this)) {
  if (!has_timer) start_timer();
  is_watching.store(true, std::memory_order_relaxed);
  ++watches_made;
  watches_made.notify_one();
}

Watch::~Watch() {
  own_watch = outer_;
  is_watching.store(outer_ != nullptr, std::memory_order_relaxed);
  if (stopped_) interrupt_word -= kStopping;
}

const Watch* Watch::of_this_thread() { return own_watch; }

Helping::Helping(const Watch* watch) : outer_(std::exchange(helped_watch, watch == own_watch ? nullptr : watch)) {}

Helping::~Helping() { helped_watch = outer_; }

bool must_stop() noexcept {
  if (all_interrupted) return true;
  if (helped_watch != nullptr) return helped_watch->stopped_;
  Watch* const watch = own_watch;
  if (watch == nullptr) return false;
  if (!watch->stopped_ && (interrupt_word.fetch_and(~kCheckDue) & kCheckDue) != 0) {
    try {
      watch->check_();
    } catch (...) {
      watch->thrown_ = std::current_exception();
      interrupt_word += kStopping;
      watch->stopped_ = true;
    }
  }
  return watch->stopped_;
}

void throw_interruption() {
  if (own_watch != nullptr && own_watch->stopped_) std::rethrow_exception(own_watch->thrown_);
  throw std::runtime_error("the call was stopped, since the process is exiting");
}

void check_interrupt() {
  if (may_be_interrupted() && must_stop()) throw_interruption();
}

void interrupt_all() {
  interrupt_word += kStopping;
  all_interrupted = true;
}

}  // namespace zellige
