#include "runtime/cpu/thread_threshold.h"

#include <gtest/gtest.h>

namespace zellige::runtime::thread_threshold_test {
namespace {

constexpr double kStart = 100, kMicrosecond = 1e-6, kMillisecond = 1e-3;

TEST(ThreadThreshold, FallsOnlyWithinARunOfLaunches) {
  ThreadThreshold threshold;
  EXPECT_EQ(threshold.at(kStart), ThreadThreshold::kToWake);
  threshold.ran_alone(kStart, kStart + 20 * kMicrosecond);
  EXPECT_EQ(threshold.at(kStart + 30 * kMicrosecond), ThreadThreshold::kIfSpinning);
  EXPECT_EQ(threshold.at(kStart + 1), ThreadThreshold::kToWake);
}

TEST(ThreadThreshold, OneSlowWakeKeepsNoLongLaunchFromThreads) {
  ThreadThreshold threshold;
  threshold.ran_on_threads(kStart, kStart + 30 * kMillisecond, 20 * kMillisecond);
  EXPECT_DOUBLE_EQ(threshold.at(kStart + 1), 2 * ThreadThreshold::kToWake);
}

TEST(ThreadThreshold, ASecondSlowWakeCountsOnlyAgainstTheNextWake) {
  ThreadThreshold threshold;
  threshold.ran_on_threads(kStart - 1, kStart - 0.5, 3 * kMillisecond);
  const double end = kStart + 4 * kMillisecond;
  threshold.ran_on_threads(kStart, end, 3 * kMillisecond);
  EXPECT_EQ(threshold.at(end + kMicrosecond), ThreadThreshold::kIfSpinning);
  EXPECT_DOUBLE_EQ(threshold.at(end + 1), 6 * kMillisecond);
  threshold.ran_alone(end + 1, end + 2);
  EXPECT_EQ(threshold.at(end + 3), ThreadThreshold::kToWake);
}

TEST(ThreadThreshold, ThreadsThatDoNotSpinAreLeftAloneForAWhile) {
  ThreadThreshold threshold;
  const double delay = 40 * kMicrosecond, end = kStart + 4 * delay;
  threshold.ran_on_threads(kStart, kStart + 2 * delay, delay);
  threshold.ran_on_threads(kStart + 2 * delay, end, delay);
  EXPECT_DOUBLE_EQ(threshold.at(end), 2 * delay);
  threshold.ran_alone(end, end + 3 * delay);
  EXPECT_EQ(threshold.at(end + 3 * delay), ThreadThreshold::kToWake);
  threshold.ran_alone(end + 3 * delay, end + 40 * delay);
  EXPECT_EQ(threshold.at(end + 40 * delay), ThreadThreshold::kIfSpinning);
}

}  // namespace
}  // namespace zellige::runtime::thread_threshold_test
