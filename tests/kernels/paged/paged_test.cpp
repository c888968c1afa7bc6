#include <gmock/gmock.h>

#include "kernels/paged/example.h"
#include "paged/attend.h"
#include "zellige/stats.h"

namespace zellige::test::paged_test {
namespace {

using enum DType;
using paged::Model;

// A decode that is split, a prefill that starts within a block, an idle sequence, a few queries, and a lone key.
const std::vector<Lengths> kMixed = {{1, 1100}, {70, 200}, {0, 9}, {3, 130}, {1, 1}};

class Paged : public ::testing::TestWithParam<std::string> {
 protected:
  // On a GPU, the call must stay on its stream, and neither wait nor upload.
  Part attend(const PagedExample& example) {
    PagedOptions options = example.options;
    options.return_lse = true;
    options.stream = machine_.stream();
    if (options.sinks) options.sinks = machine_.put(*options.sinks);
    const ArrayView q = put(example.q), cache = put(example.cache);
    const PagedBatch batch = example.batch_on(machine_);
    emulator::counters() = {};
    const Part result = paged_attention(q, cache, batch, options);
    EXPECT_EQ(emulator::counters().host_waits + emulator::counters().pinned_allocations, 0);
    EXPECT_THAT(emulator::counters().streams, ::testing::Each(options.stream.handle));
    return {machine_.fetch(result.out), machine_.fetch(result.lse)};
  }

  ::testing::AssertionResult check(const PagedExample& example) {
    const Part result = attend(example);
    return example.is_matched_by(result.out, result.lse);
  }

  ArrayView put(const Array& host) { return machine_.put(ArrayView(kept_.emplace_back(host))); }
  Numbers fetch(const ArrayView& dense) const { return values_of(machine_.fetch(Array(dense, nullptr))); }

  Machine machine_{GetParam()};
  std::vector<Array> kept_;
};

INSTANTIATE_TEST_SUITE_P(Machines, Paged, ::testing::Values("cpu", "sm_90a", "sm_80"),
                         [](const auto& machine) { return machine.param; });

constexpr Model kModel{BF16, BF16, 2, 2, 16, 16};

TEST_P(Paged, ServesAMixedBatch) { EXPECT_TRUE(check({kModel, kMixed})); }

TEST_P(Paged, TakesEveryOptionAtOnce) {
  const Array sinks = normal_array(F32, {3}, 1, 2);
  const PagedOptions options{.scale = -0.2, .sliding_window = 75, .soft_cap = 3, .sinks = sinks, .scales = {0.5, 3}};
  EXPECT_TRUE(check({{F16, F8E4M3, 1, 3, 24, 5}, kMixed, options}));
}

TEST_P(Paged, ASequenceHasTheSameBitsInAnyBatchAndCompilesNothing) {
  const PagedExample mixed(kModel, kMixed);
  const Numbers together = values_of(attend(mixed).out);
  const int64_t compiles = stats().compiles, row = int64_t{kModel.heads()} * kModel.head_size;
  for (const int s : {0, 1, 3}) {
    const Numbers alone = values_of(attend({kModel, {kMixed[s]}}).out);
    EXPECT_TRUE(std::equal(alone.begin(), alone.end() - 2 * row, together.begin() + mixed.first_row(s) * row)) << s;
  }
  EXPECT_EQ(stats().compiles, compiles);
}

// The emulator, and ASan, catch an access outside an array.
TEST_P(Paged, NoTableLeadsOutsideTheArrays) {
  std::mt19937 random(1);
  const std::vector<double> values = {INT32_MIN, -1, 0, 1, 2, 3, 19, 22, 23, 40, 1 << 24, INT32_MAX};
  for (int round = 0; round < 12; ++round) {
    PagedExample example(kModel, {{18, 40}, {1, 33}, {1, 5}});
    example.q = filled_array(BF16, shape_of(example.q), 1);
    example.cache = filled_array(BF16, shape_of(example.cache), 1);
    for (const Array* table : {&example.kv_lens, &example.table, &example.rows, &example.live}) {
      for_each_position(*table, [&](const auto& at) {
        if (random() % 4 == 0) set(*table, at, values[random() % values.size()]);
      });
    }
    const ArrayView ones = put(filled_array(BF16, {22, 2, 16}, 1)), cache = put(example.cache);
    try {
      append_kv(ones, ones, cache, example.batch_on(machine_), {}, machine_.stream());
      using namespace ::testing;
      EXPECT_THAT(values_of(attend(example).out), Each(AnyOf(0.0, DoubleNear(1, 0.01), IsNan())));
    } catch (const std::invalid_argument&) {
      EXPECT_EQ(GetParam(), "cpu");
    }
    EXPECT_THAT(fetch(cache), ::testing::Each(1));
  }
}

TEST_P(Paged, AFaultIsRefusedOrSpoilsItsSequences) {
  const std::vector<Lengths> lengths = {{2, 40}, {18, 33}, {1, 5}};
  // The rows from the first number up to the second are spoilt.
  const std::tuple<Array PagedExample::*, std::vector<int64_t>, double, int, int> faults[] = {
      {&PagedExample::table, {1, 2}, -1, 2, 20},
      {&PagedExample::kv_lens, {0}, 49, 0, 2},
      {&PagedExample::rows, {2}, 1, 0, 23},
      {&PagedExample::live, {0}, 5, 0, 23}};
  for (const auto& [table, entry, value, first_spoilt, end_spoilt] : faults) {
    const auto begin = first_spoilt, end = end_spoilt;  // a lambda cannot capture a binding in Clang 14
    const PagedExample example(kModel, lengths);
    set(example.*table, entry, value);
    const ArrayView ones = put(filled_array(BF16, {23, 2, 16}, 1));
    const ArrayView cache = put(filled_array(BF16, shape_of(example.cache), 0));
    const auto append = [&] { append_kv(ones, ones, cache, example.batch_on(machine_), {}, machine_.stream()); };
    if (GetParam() == "cpu") {
      EXPECT_THROW(append(), std::invalid_argument);
      EXPECT_THAT(fetch(cache), ::testing::Each(0));
      EXPECT_THROW(attend(example), std::invalid_argument);
      continue;
    }
    append();
    EXPECT_EQ(std::ranges::count(fetch(cache), 1), std::max(21 - (end - begin), 0) * 4 * 16);
    const Part result = attend(example);
    for (const Array& array : {result.out, result.lse}) {
      for_each_position(array, [&](const auto& at) {
        EXPECT_EQ(std::isnan(get(array, at)), at[0] >= begin && at[0] < end) << at[0];
      });
    }
  }
}

TEST_P(Paged, AppendsOnlyTheNewTokensAndSaturates) {
  const PagedExample example({F32, F8E4M3, 2, 1, 16, 4}, {{1, 13}, {0, 3}, {6, 9}});
  const Array k = array_of(F32, {9, 2, 16}, [](const auto& at) { return 2 * at[0] + at[1]; });
  const Array v = filled_array(BF16, {9, 2, 16}, -1e9);
  const ArrayView cache = put(filled_array(F8E4M3, shape_of(example.cache), 64));
  append_kv(put(k), put(v), cache, example.batch_on(machine_), {.k = 0.5}, machine_.stream());
  const Array expected = filled_array(F8E4M3, shape_of(example.cache), 64);
  for_each_position(ArrayView(nullptr, F32, {7, 2, 16}), [&](const auto& at) {
    const int64_t j = at[0] == 0 ? 12 : at[0] + 2;
    const auto page = static_cast<int64_t>(get(example.table, {at[0] == 0 ? 0 : 2, j / 4}));
    set(expected, {page, j % 4, 2 * at[1], at[2]}, 2 * get(k, at));
    set(expected, {page, j % 4, 2 * at[1] + 1, at[2]}, -448);
  });
  EXPECT_EQ(fetch(cache), values_of(expected));
}

TEST_P(Paged, MergesPartsAndTheirGradients) {
  const auto part = [&](const Numbers& out, const Numbers& lse) {
    return PartView{put(listed_array(F32, {2, 2}, out)), put(listed_array(F32, {2}, lse))};
  };
  const std::vector<PartView> parts{part({4, 8, 1, 2}, {std::log(3), 5}), part({0, 4, NAN, NAN}, {0, -INFINITY})};
  const Part merged = merge_attention(parts, machine_.stream());
  EXPECT_TRUE(is_near(machine_.fetch(merged.out), {3, 7, 1, 2}, 1e-6));
  EXPECT_TRUE(is_near(machine_.fetch(merged.lse), {std::log(4), 5}, 1e-6));
  const std::vector<Part> gradients = merge_attention_backward(part({1, 1, 1, 1}, {2, 2}), parts, machine_.stream());
  EXPECT_TRUE(is_near(machine_.fetch(gradients[0].lse), {3, 2}, 1e-6));
  EXPECT_TRUE(is_near(machine_.fetch(gradients[1].lse), {-1, 0}, 1e-6));
  EXPECT_TRUE(is_near(machine_.fetch(gradients[1].out), {0.25, 0.25, 0, 0}, 1e-6));
}

TEST_P(Paged, TheValidatorNamesANeededPage) {
  const PagedExample example(kModel, {{1, 5}, {2, 40}});
  const auto validate = [&] {
    validate_pages(example.q, example.cache, example.batch_on(machine_), {.stream = machine_.stream()});
  };
  EXPECT_NO_THROW(validate());
  set(example.table, {1, 2}, 77);
  EXPECT_THAT(validate, ::testing::ThrowsMessage<std::invalid_argument>(::testing::HasSubstr("[1, 2], which is 77")));
}

// With few workers and small tiles, every loop of the plan and of the turns goes round.
TEST(PagedSchedules, AnyScheduleGivesTheSameResult) {
  const PagedExample example({F32, F32, 1, 5, 4, 3}, {{2, 50}, {9, 9}, {1, 70}, {0, 0}, {13, 30}, {3, 3}, {1, 20}},
                             {.sliding_window = 41});
  const paged::Schedule schedule{3, {4, 8}, 1, 4, 3, {8, 4}, 2, 3, 5, 2};
  const Array out = Array::empty(F32, shape_of(example.q)), lse = Array::empty(F32, {example.q.shape[0], 5});
  Machine host;
  linear::Site site(Device::cpu(), {});
  site.launch = [](const Kernel& kernel, Arguments arguments) { kernel.interpret(arguments); };
  run(site, {example.q, example.cache, example.batch_on(host), example.options}, schedule, out, lse);
  EXPECT_TRUE(example.is_matched_by(out, lse));
}

}  // namespace
}  // namespace zellige::test::paged_test
