// Tokens that are appended to one slot, where the host cannot refuse them.
#include <gtest/gtest.h>

#include <random>

#include "kernels/paged/example.h"

namespace zellige::test::collisions_test {
namespace {

using enum DType;

constexpr int64_t kPageSize = 4, kHeads = 2, kWidth = 8;

// Three sequences, whose pages are drawn with repeats. Most elements of most tokens are equal.
void check(const std::string& target, DType dtype, int64_t longest, int64_t pages) {
  std::mt19937 random(longest);
  const int64_t q_lens[] = {longest, 1, 9}, kv_lens[] = {longest + 2, 7, 30},
                rows[] = {1, longest + 1, longest + 2, longest + 11};
  const int64_t tokens = rows[3] + 2;
  const auto token = [&](const auto&) { return random() % 8 == 0 ? 3 : 2; };
  const Array k = array_of(F32, {tokens, kHeads, kWidth}, token), v = array_of(BF16, {tokens, kHeads, kWidth}, token);
  const Array table = array_of(I32, {3, longest / kPageSize + 9}, [&](const auto&) { return random() % pages; });
  const std::vector<int64_t> shape{pages, kPageSize, 2 * kHeads, kWidth};

  const Array expected = filled_array(dtype, shape, 0);
  for (int64_t s = 0; s < 3; ++s) {
    for_each_position(ArrayView(nullptr, F32, {q_lens[s], 2 * kHeads, kWidth}), [&](const auto& at) {
      const int64_t j = kv_lens[s] - q_lens[s] + at[0], page = static_cast<int64_t>(get(table, {s, j / kPageSize}));
      const std::vector<int64_t> place{page, j % kPageSize, at[1], at[2]};
      const double value = get(at[1] % 2 == 0 ? k : v, {rows[s] + at[0], at[1] / 2, at[2]}), old = get(expected, place);
      set(expected, place, old == 0 || old == value ? value : NAN);
    });
  }

  Machine machine(target);
  const auto put = [&](const Array& host) { return machine.put(ArrayView(host)); };
  const auto listed = [&](const auto& numbers) {
    return put(array_of(I32, {std::ssize(numbers)}, [&](const auto& at) { return numbers[at[0]]; }));
  };
  const Array cache(put(filled_array(dtype, shape, 0)), nullptr);
  const PagedBatch batch{listed(kv_lens), put(table), listed(rows), put(filled_array(I32, {1}, 3))};
  const ArrayView keys = put(k), values = put(v);
  emulator::counters() = {};
  append_kv(keys, values, cache, batch, {}, machine.stream());
  EXPECT_EQ(emulator::counters().host_waits, 0);
  EXPECT_EQ(emulator::counters().launches, tokens <= 1024 ? 2 : 3);

  Numbers found = values_of(machine.fetch(cache)), wanted = values_of(expected);
  for (Numbers* numbers : {&found, &wanted})
    std::ranges::replace_if(
        *numbers, [](double x) { return std::isnan(x); }, -1);
  EXPECT_EQ(found, wanted);
  EXPECT_GT(std::ranges::count(wanted, -1), 0);
}

TEST(PagedCollisions, GiveNanWhereTheTokensOfASmallBatchDiffer) {
  check("sm_90a", BF16, 5, 2);
  check("sm_80", F8E4M3, 140, 40);
}

TEST(PagedCollisions, GiveNanWhereTheTokensOfALargeBatchDiffer) {
  check("sm_90a", BF16, 1020, 3000);
  check("sm_80", F8E4M3, 1020, 100);
}

}  // namespace
}  // namespace zellige::test::collisions_test
