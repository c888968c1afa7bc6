#include <gtest/gtest.h>

#include <system_error>

#include "masks/plan_cache.h"
#include "refusal.h"
#include "test_arrays.h"
#include "zellige/zellige.h"

namespace zellige::test::plan_test {
namespace {

using enum DType;
using testing::ElementsAre;

constexpr auto kModulo = [](auto, auto, auto i, auto j) { return i % 48 <= j % 48; };

std::shared_ptr<const masking::Visits> visits_of(const Mask& mask, int64_t length) {
  return masking::visits_for(*masking::MaskData::of(mask), {{1, 1, length, length}, {}, {64, 64}, Device::cpu()}, {});
}

void expect_dense(const Plan& plan, const std::function<bool(int64_t, int64_t, int64_t, int64_t)>& visible) {
  const Array dense = plan.to_dense();
  const auto* next = static_cast<const uint8_t*>(dense.data);
  int64_t wrong = 0;
  for_each_position(dense, [&](const auto& at) { wrong += (*next++ != 0) != visible(at[0], at[1], at[2], at[3]); });
  EXPECT_EQ(wrong, 0) << plan.picture();
}

TEST(Planner, ListsTheLongestRowsFirstAndSharesTiles) {
  const auto visits = visits_of(masks::causal(), 192);
  EXPECT_THAT(values_of(visits->rows), ElementsAre(128, 0, 3, 64, 3, 2, 0, 5, 1));
  EXPECT_THAT(values_of(visits->starts), ElementsAre(0, 64, 128, 0, 64, 0));
  EXPECT_THAT(values_of(visits->tiles), ElementsAre(-1, -1, 0, -1, 0, 0));
  EXPECT_EQ(visits_of(kModulo, 1536)->bits.shape[0], 9);
}

TEST(Planner, PlansALongWindowWithoutLookingAtEveryPair) {
  constexpr int64_t kLength = 1 << 19;  // 2^38 pairs, which would take minutes
  const auto visits = visits_of(masks::window(256), kLength);
  EXPECT_EQ(visits->starts.size(), 5 * (kLength / 64) - 10);
  EXPECT_EQ(visits->bits.shape[0], 2);
}

TEST(Planner, DropsBlocksThatOnlyEvaluationSettles) {
  const Plan plan([](auto, auto, auto i, auto j) { return (i * 1.0 >= j * 1.0) & ((i - j) * (i - j) >= 0); }, 256, 256);
  EXPECT_EQ(plan.density(), 10.0 / 16);
  EXPECT_EQ(visits_of(plan, 256)->bits.shape[0], 1);
}

TEST(Plan, EqualsItsMask) {
  const auto mixed = [](auto b, auto h, auto i, auto j) {
    return ((i + b * 70 - j + 400) % (50 << h) < 20) ^ (j > 250);
  };
  expect_dense(Plan(mixed, 131, 333, 2, 3), mixed);
  expect_dense(Plan({}, 3, 70), [](auto...) { return true; });
  expect_dense(Plan(masks::chunked(100) & masks::causal(-3), 301, 257),
               [](auto, auto, auto i, auto j) { return i / 100 == j / 100 && j <= i - 3; });
  const Array ids = array_of(I64, {2, 400}, [](const auto& at) { return (at[1] / (90 + 100 * at[0]) % 3 - 1) * 1e15; });
  const Array lengths = listed_array(I32, {2}, {0, 77});
  expect_dense(Plan(masks::documents(lang::Table(ids)) | masks::prefix(lang::Table(lengths)), 400, 390, 2),
               [&](auto b, auto, auto i, auto j) {
                 return get(ids, {b, i}) == get(ids, {b, j}) || j < 77 * b;
               });
}

TEST(Plan, KeepsItsOwnCopyOfTablesAndOfHostAnswers) {
  const Array positions = listed_array(I32, {4}, {3, 0, 2, 1});
  const lang::Table table(positions);
  const Mask traced = [&](auto, auto, auto, auto j) { return table(j) <= 1; };
  const Mask on_host = Mask::on_host({[&](const HostMask::Strip& strip) {
                                        for (int j = 0; j < 4; ++j) strip.visible[j] = get(positions, {j}) <= 1;
                                      },
                                      false, false});
  const Plan plans[] = {{traced, 1, 4}, {on_host, 1, 4}};
  for (int j = 0; j < 4; ++j) set(positions, {j}, j);
  for (const Plan& plan : plans) EXPECT_THAT(values_of(plan.to_dense()), ElementsAre(0, 1, 0, 1));
  for (const Mask& mask : {traced, on_host})
    EXPECT_THAT(values_of(Plan(mask, 1, 4).to_dense()), ElementsAre(1, 1, 0, 0));
}

TEST(Plan, DrawsItself) {
  EXPECT_EQ(Plan(masks::window(1), 3, 4).picture(),
            "Plan(q_len=3, kv_len=4, density=100.0%)\n██······\n████····\n··████··");
  EXPECT_EQ(Plan(masks::causal(), 0, 4, 2).picture(), "Plan(q_len=0, kv_len=4, batch=2, density=0.0%)");
  EXPECT_THAT(values_of(Plan(masks::causal(), 200, 200).coverage(2, 2)), ElementsAre(0.505f, 0, 1, 0.505f));
}

TEST(Plan, RefusesBadInput) {
  using Invalid = std::invalid_argument;
  EXPECT_REFUSED(Invalid, "needs `batch`", Plan([](auto b, auto, auto i, auto) { return b < i; }, 4, 4));
  EXPECT_REFUSED(Invalid, "needs `heads`", Plan([](auto, auto h, auto i, auto) { return h < i; }, 4, 4, 1));
  EXPECT_REFUSED(Invalid, "q_len must be from 0 to 16777216, not -1", Plan(kModulo, -1, 4));
  EXPECT_REFUSED(Invalid, "at most 2^33", Plan(kModulo, 1 << 20, 1 << 20).to_dense());
  EXPECT_REFUSED(Invalid, "at most 2^29 visits", Plan({}, kMaxLength, kMaxLength).density());
  EXPECT_REFUSED(Invalid, "no sample 2", Plan(kModulo, 4, 4, 2).coverage(1, 1, 2));
  EXPECT_REFUSED(Invalid, "size must be from 1", masks::chunked(0));
  EXPECT_REFUSED(std::system_error, "cannot write", Plan(kModulo, 4, 4).save_image("/no/such/folder/plan.png"));
}

}  // namespace
}  // namespace zellige::test::plan_test
