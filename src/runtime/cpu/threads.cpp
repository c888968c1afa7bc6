#include "runtime/cpu/threads.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <memory>
#include <new>
#include <utility>

#include "runtime/cpu/thread_count.h"
#include "runtime/cpu/thread_threshold.h"
#include "runtime/executable.h"
#include "runtime/rehearsal.h"
#include "support/interrupt.h"

namespace zellige::runtime {
namespace {

constinit ThreadThreshold threshold;

// OpenMP's threads do not survive a fork, and its next parallel region would wait for them for ever.
constinit std::atomic<bool> is_forked_child = false;

constinit thread_local const BorrowedThreads* borrowed = nullptr;

// Linux remembers a fork that came before this library was loaded.
bool forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::FILE* file = std::fopen("/proc/self/stat", "re");
  if (!file) return false;
  char line[512] = {};
  const char* after_name = std::fgets(line, sizeof line, file) ? std::strrchr(line, ')') : nullptr;
  std::fclose(file);
  unsigned flags = 0;
  return after_name && std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkedWithoutExec) != 0;
}

[[gnu::constructor]] void watch_for_forks() {
  is_forked_child = forked_before_loading();
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
}

// A thread's arena grows to the most that any grid has needed, and lasts as long as the thread.
struct Arena {
  struct alignas(cpu::kArenaAlignment) Line {
    char bytes[cpu::kArenaAlignment];
  };
  std::unique_ptr<Line[]> lines;
  int64_t capacity = 0;
};

thread_local Arena own_arena;

void* arena_of_this_thread(int64_t bytes) noexcept {
  Arena& arena = own_arena;
  if (bytes > arena.capacity) {
    arena.lines.reset();
    arena.lines.reset(new (std::nothrow) Arena::Line[bytes / sizeof(Arena::Line) + 1]());
    arena.capacity = arena.lines ? bytes : 0;
  }
  return arena.lines.get();
}

bool goes_on() { return !may_be_interrupted() || grid_must_stop() == 0; }

// A release alone does not order the stores that went past the caches.
void publish_stores() { std::atomic_thread_fence(std::memory_order_seq_cst); }

class Stopwatch {
 public:
  static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  double seconds() const { return now() - start; }

  const double start = now();
};

// One thread's turns at indices that are handed out in order. It takes brief ones several at a time, so that they share
// the cost of that, and so that it can tell what to prefetch.
class Stretches {
 public:
  Stretches(std::atomic<int64_t>& next, int64_t end, int threads) : next_(next), end_(end), threads_(threads) {}

  int64_t take() {
    if (index_ < last_) return index_++;
    const double now = Stopwatch::now();
    const auto by_time = static_cast<int64_t>(std::min(kSeconds / (now - started_ + 1e-9), 4.0) * length_);
    length_ = std::max<int64_t>(std::min(by_time, (end_ - next_) / (kLeastTurnsLeft * threads_)), 1);
    started_ = now;
    index_ = next_.fetch_add(length_);
    last_ = index_ + length_;
    return index_++;
  }

  // Returns how many that was.
  int64_t take_the_rest() {
    return std::min(last_, end_) - index_ + std::max<int64_t>(end_ - next_.fetch_add(end_), 0);
  }

 private:
  static constexpr double kSeconds = 200e-6;
  static constexpr int kLeastTurnsLeft = 4;

  std::atomic<int64_t>& next_;
  int64_t end_, threads_, index_ = 0, last_ = 0, length_ = 0;
  double started_ = 0;
};

// A borrowed pool is never waited for, so it costs nothing if its threads come late.
double seconds_worth_threads() {
  return borrowed != nullptr ? ThreadThreshold::kToWake : threshold.at(Stopwatch::now());
}

// The end of the other threads' work. A thread with a Watch must go on checking it while it waits for that.
class Finish {
 public:
  Finish() { sem_init(&semaphore_, 0, 0); }
  ~Finish() { sem_destroy(&semaphore_); }
  Finish(const Finish&) = delete;
  Finish& operator=(const Finish&) = delete;

  void announce() { sem_post(&semaphore_); }

  // Being woken takes longer than most waits do, so it first spins, as OpenMP's own barrier would.
  void wait() {
    constexpr double kSpinning = 50e-6, kYielding = 2e-3;
    constexpr int64_t kSecond = 1'000'000'000, kSleep = kSecond / 20;
    if (sem_trywait(&semaphore_) == 0) return;
    for (const Stopwatch stopwatch; sem_trywait(&semaphore_) != 0;) {
      const double waited = stopwatch.seconds();
      if (waited < kSpinning) continue;
      if (waited < kYielding) {
        sched_yield();
        continue;
      }
      goes_on();  // if not, the other threads hear of it, and finish
      timespec until{};
      clock_gettime(CLOCK_REALTIME, &until);  // waiting by the monotonic clock needs glibc 2.30
      until = {until.tv_sec + (until.tv_nsec + kSleep) / kSecond, (until.tv_nsec + kSleep) % kSecond};
      if (sem_timedwait(&semaphore_, &until) == 0) return;
    }
  }

 private:
  sem_t semaphore_;
};

// A pool's task may start after the launch has returned. It then finds no index left, and touches nothing but this.
struct SharedGrid {
  cpu::GridFunction* function;
  const int64_t* arguments;
  int32_t* locks;
  const Watch* watch;
  int64_t arena_bytes, end;
  int threads;
  std::atomic<int64_t> next;
  std::atomic<int32_t> unfinished;
  Finish finish;

  // Returns how many indices this thread took.
  int64_t work() noexcept {
    void* const arena = next < end ? arena_of_this_thread(arena_bytes) : nullptr;
    const Helping helping(watch);
    int64_t taken = 0;
    if (arena != nullptr) {
      Stretches stretches(next, end, threads);
      int64_t index = stretches.take();
      for (; index < end && goes_on(); index = stretches.take(), ++taken) function(arguments, arena, locks, index);
      if (index < end) taken += 1 + stretches.take_the_rest();  // which go undone
    }
    publish_stores();
    if (taken > 0 && (unfinished -= static_cast<int32_t>(taken)) == 0) finish.announce();
    return taken;
  }
};

int threads_here() {
  if (is_forked_child) return 1;
  return borrowed != nullptr ? within_cpu_quota(borrowed->count) : openmp_threads();
}

}  // namespace

BorrowedThreads::BorrowedThreads(int count, Spawn spawn)
    : count(std::max(count, 1)), spawn(std::move(spawn)), outer_(std::exchange(borrowed, this)) {}

BorrowedThreads::~BorrowedThreads() { borrowed = outer_; }

int32_t grid_must_stop() noexcept {
  Arena in_use = std::exchange(own_arena, {});
  const bool stops = must_stop();
  own_arena = std::move(in_use);
  return stops ? 1 : 0;
}

GridRunner::GridRunner(cpu::GridFunction* function, int64_t arena_bytes, const ir::Op& grid)
    : function_(function), arena_bytes_(arena_bytes), dynamic_(grid.attributes.schedule.dynamic) {
  ir::walk(grid.blocks[0], [&](const ir::Op& op) {
    if (op.kind == ir::OpKind::For) seconds_per_index_ = ThreadThreshold::kToWake;  // one index may take any time
  });
}

void GridRunner::run(const int64_t* arguments, int32_t count) const {
  const int threads = count == 1 ? 1 : threads_here();
  int32_t locks[cpu::kLocks] = {};
  int32_t done = 0;
  if (threads == 1 || count * seconds_per_index_.load(std::memory_order_relaxed) < seconds_worth_threads()) {
    done = run_alone(arguments, locks, count, threads > 1);
  }
  publish_stores();
  check_interrupt();
  if (done == count) return;
  if (borrowed != nullptr) {
    run_on_borrowed(arguments, locks, done, count, threads);
  } else {
    run_on_threads(arguments, locks, done, count, threads);
  }
  check_interrupt();
}

int32_t GridRunner::run_alone(const int64_t* arguments, int32_t* locks, int32_t count, bool may_stop) const {
  void* const arena = arena_of_this_thread(arena_bytes_);
  if (!arena) throw std::bad_alloc();
  if (!may_stop) {
    for (int32_t index = 0; index < count && goes_on(); ++index) function_(arguments, arena, locks, index);
    return count;
  }
  const Stopwatch stopwatch;
  int32_t done = 0;
  const double long_enough = seconds_worth_threads();
  double seconds = 0;
  do {
    const int64_t next_look = std::min<int64_t>(count, int64_t{done} + done / 2 + 1);
    for (; done < next_look; ++done) {
      if (!goes_on()) return done;
      function_(arguments, arena, locks, done);
    }
    seconds = stopwatch.seconds();
  } while (done < count && (seconds < long_enough || done == count - 1));
  seconds_per_index_.store(seconds / done, std::memory_order_relaxed);
  threshold.ran_alone(stopwatch.start, stopwatch.start + seconds);
  return done;
}

void GridRunner::run_on_threads(const int64_t* arguments, int32_t* locks, int32_t begin, int32_t end,
                                int threads) const {
  const int64_t count = end - begin;
  std::atomic<int64_t> next = begin;
  std::atomic<bool> out_of_memory = false;
  const Watch* const watch = Watch::of_this_thread();
  std::atomic<int> finished_helpers = 0;
  Finish finish;
  const Stopwatch since_the_call;
  double longest_delay = 0;
  // A team of another size would make OpenMP end and restart threads, so spare threads join it and find no work.
#pragma omp parallel num_threads(threads) reduction(max : longest_delay)
  {
    longest_delay = since_the_call.seconds();
    const int thread = omp_get_thread_num(), team = omp_get_num_threads();
    void* const arena = arena_of_this_thread(arena_bytes_);
    const Helping helping(watch);
    const Stopwatch stopwatch;
    int64_t done = 0;
    if (!arena) {
      out_of_memory = true;
    } else if (dynamic_) {
      Stretches stretches(next, end, team);
      for (int64_t index = stretches.take(); index < end && goes_on(); index = stretches.take(), ++done)
        function_(arguments, arena, locks, index);
    } else {
      const int64_t first = begin + (count * thread + team - 1) / team;
      const int64_t last = begin + (count * (thread + 1) + team - 1) / team;
      for (int64_t index = first; index < last && goes_on(); ++index, ++done) function_(arguments, arena, locks, index);
    }
    publish_stores();
    if (thread == 0 && done > 0) seconds_per_index_.store(stopwatch.seconds() / done, std::memory_order_relaxed);
    if (watch != nullptr && team > 1) {
      if (thread == 0) finish.wait();
      if (thread != 0 && ++finished_helpers == team - 1) finish.announce();
    }
  }
  threshold.ran_on_threads(since_the_call.start, Stopwatch::now(), longest_delay);
  if (out_of_memory) throw std::bad_alloc();
}

void GridRunner::run_on_borrowed(const int64_t* arguments, int32_t* locks, int32_t begin, int32_t end,
                                 int threads) const {
  // This thread must be able to do all the work, should no other come.
  if (!arena_of_this_thread(arena_bytes_)) throw std::bad_alloc();
  using Share = std::shared_ptr<SharedGrid>;
  const Share grid(new SharedGrid{function_, arguments, locks, Watch::of_this_thread(), arena_bytes_, end, threads,
                                  begin, end - begin});
  const auto task = [](void* share) { (*std::unique_ptr<Share>(static_cast<Share*>(share)))->work(); };
  for (int helper = 1; helper < std::min(threads, end - begin); ++helper) {
    auto* share = new (std::nothrow) Share(grid);
    if (share != nullptr && !borrowed->spawn(task, share)) delete share;
  }
  const Stopwatch stopwatch;
  if (const int64_t done = grid->work(); done > 0)
    seconds_per_index_.store(stopwatch.seconds() / done, std::memory_order_relaxed);
  grid->finish.wait();
}

}  // namespace zellige::runtime

int zellige::cpu_threads() {
  const runtime::Rehearsal* rehearsal = runtime::rehearsal();
  return rehearsal != nullptr && rehearsal->threads > 0 ? rehearsal->threads : runtime::threads_here();
}
