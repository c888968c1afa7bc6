#include <gmock/gmock.h>
#include <omp.h>
#include <sys/wait.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "backend/cpu/harness.h"
#include "runtime/cpu/jit.h"
#include "zellige/machine.h"

namespace zellige::testing::launch_test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Each index adds `amount` to its own element of `counts` and to the last one, `steps` times.
Kernel counting_kernel(int64_t amount, const std::string& schedule = "") {
  return Kernel(ir::parse(fill_in(R"(
    program count(%counts: array<int32, ?, writable>, %n: int32, %steps: int32) {
      grid %n $schedule (%i: int32) {
        %zero: int32 = constant {value=0}
        %amount: int32 = constant {value=$amount}
        %yes: bool = constant {value=1}
        for %zero, %steps (%step: int32) {
          scatter_add %counts, %i, %amount, %yes
          scatter_add %counts, %n, %amount, %yes
        }
      }
    })",
                                  {{"amount", concat(amount)}, {"schedule", schedule}})));
}

bool counts_rightly(const Kernel& kernel, int amount, int64_t n, int64_t steps) {
  std::vector<int32_t> counts(n + 1), expected(n, amount * steps);
  expected.push_back(amount * steps * n);
  const Argument arguments[] = {ArrayView(counts.data(), DType::I32, {n + 1}), n, steps};
  kernel(arguments);
  return counts == expected;
}

int64_t threads_in_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), std::filesystem::directory_iterator());
}

// OpenMP keeps its settings and its team for each calling thread, so a fresh one starts with neither.
void on_fresh_thread(int omp_threads, const std::function<void()>& body) {
  std::thread([&] {
    omp_set_num_threads(omp_threads);
    body();
  }).join();
}

TEST(CpuLaunch, RunsEachIndexOnceHoweverTheWorkIsShared) {
  for (const std::string schedule : {"", "{dynamic}"}) {
    const Kernel kernel = counting_kernel(3, schedule);
    for (const int threads : {1, 2, 5}) {
      on_fresh_thread(threads, [&] {
        // Small launches between large ones, so that some begin alone and call in the threads half way.
        for (const int64_t n : {1, 2, 3, 7, 1000}) {
          for (const int64_t steps : {1, 1, 300, 300}) EXPECT_TRUE(counts_rightly(kernel, 3, n, steps)) << n;
        }
      });
    }
  }
}

TEST(CpuLaunch, OverlappingAtomicAddsLoseNothing) {
  // With a scatter_add beside them, they take atomic instructions in place of locks.
  for (const std::string other : {"", "scatter_add %sums, %zero, %column, %unit, %yes"}) {
    const Kernel kernel(ir::parse(fill_in(R"(
      program add(%sums: array<float32, ?x?, writable>, %n: int32) {
        grid %n (%i: int32) {
          %zero: int32 = constant {value=0}
          %seven: int32 = constant {value=7}
          %yes: bool = constant {value=1}
          %unit: float32 = constant {value=1}
          %column: int32 = mod %i, %seven
          %ones: float32[2x37] = broadcast %unit
          atomic_add %sums, %zero, %column, %n, %n, %ones {row_axis=0, col_axis=1}
          $other
        }
      })",
                                          {{"other", other}})));
    const Array pages = guarded(DType::F32, {2048});
    const ArrayView across_a_page(address_of(pages, 1000), DType::F32, {2, 40});
    constexpr int kRounds = 30'000;
    const std::vector<Argument> arguments = {across_a_page, 7 * kRounds};
    for (const std::string& target : runtime::cpu_targets_to_test()) {
      std::memset(pages.data, 0, pages.size() * sizeof(float));
      on_fresh_thread(2, [&] { kernel.run_on(target, arguments); });
      for (int i = 0; i < 80; ++i) {
        const int col = i % 40, tiles_over_it = std::min(col, 6) - std::max(col - 36, 0) + 1;
        ASSERT_EQ(number_at(across_a_page, i), kRounds * (tiles_over_it + (!other.empty() && i < 7))) << i << target;
      }
    }
  }
}

TEST(CpuLaunch, ALargeLaunchUsesAsManyThreadsAsOpenMpAllows) {
  on_fresh_thread(33, [] {
    // Launches stay on one thread for a while if threads came late to an earlier one.
    const Kernel kernel = counting_kernel(1);
    for (int i = 0; i < 1000 && threads_in_process() <= 33; ++i) EXPECT_TRUE(counts_rightly(kernel, 1, 64, 10'000));
    EXPECT_GT(threads_in_process(), 33);
  });
}

TEST(CpuLaunch, ManyThreadsCompileAndCallAtOnce) {
  const Kernel shared = counting_kernel(1);
  std::vector<std::jthread> threads(4);
  for (int i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([&, i] {
      const Kernel own = counting_kernel(10 + i);
      for (int round = 0; round < 10; ++round) {
        EXPECT_TRUE(counts_rightly(shared, 1, 50, 100));
        EXPECT_TRUE(counts_rightly(own, 10 + i, 50, 100));
      }
    });
  }
}

TEST(CpuLaunch, AForkedChildRunsAndCompiles) {
  const Kernel kernel = counting_kernel(1);
  const Array counts = guarded(DType::I32, {2});
  const std::vector<Argument> arguments = {counts, 1, 1};
  std::atomic<bool> done = false;
  const std::jthread inside_llvm([&] {
    while (!done) {
      kernel.source(arguments, "baseline");
      std::this_thread::yield();
    }
  });
  on_fresh_thread(3, [&] {
    EXPECT_TRUE(counts_rightly(kernel, 1, 100, 1000));
    for (int amount = 20; amount < 23; ++amount) {
      const pid_t child = fork();
      if (child == 0) {
        alarm(60);  // turns a deadlock into a failure
        _exit(counts_rightly(kernel, 1, 100, 1000) && counts_rightly(counting_kernel(amount), amount, 100, 1000) ? 0
                                                                                                                 : 1);
      }
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  });
  done = true;
}

TEST(CpuLaunch, AnUnknownTargetIsRefusedWithTheChoices) {
  const Array counts = guarded(DType::I32, {2});
  const std::vector<Argument> arguments = {counts, 1, 1};
  const auto names_the_choices =
      ThrowsMessage<std::invalid_argument>(AllOf(HasSubstr("'sse9'"), HasSubstr("baseline")));
  EXPECT_THAT([&] { counting_kernel(1).run_on("sse9", arguments); }, names_the_choices);
  EXPECT_THAT([&] { counting_kernel(1).source(arguments, "sse9"); }, names_the_choices);
  EXPECT_EQ(cpu_targets().back(), "baseline");
}

TEST(CpuLaunch, AnErrorOfLlvmIsAnException) {
  EXPECT_THAT([] { runtime::LoadedObject("not an object file").find("main"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("could not load generated code")));
}

}  // namespace
}  // namespace zellige::testing::launch_test
