#include <gtest/gtest.h>

#include <cmath>

#include "emulator/gpu.h"
#include "refusal.h"
#include "test_arrays.h"
#include "zellige/zellige.h"

namespace zellige::test::user_visits_test {
namespace {

using namespace lang;
using enum DType;

// Sums the positions of the keys that each query sees.
Kernel sum_of_visible_keys(int queries, int keys) {
  return trace_kernel("visible_keys", [&] {
    const Ref out = output(I32, {kAnySize, kAnySize});
    const Visits visits(queries, keys);
    const Expr blocks = ceil_div(out.size(1), queries);
    grid(out.size(0) * blocks, [&](const Expr& index) {
      const Expr h = floor_div(index, blocks), block = index % blocks;
      const Visits::Row row = visits.row(7, h, block);
      Var total(full(queries, 1, 0));
      loop(0, row.count, [&](const Expr& number) {
        const Visits::Visit visit = visits.visit(row, number);
        total += sum(visits.hide(visit, full(queries, keys, visit.first_key + col_indices(keys)), 0), 1);
      });
      out.store({h, rows(block * queries, queries)}, total);
    });
  });
}

TEST(UserVisits, CoverJustTheVisiblePairs) {
  constexpr int kQueries = 150, kKeys = 203, kHeads = 2;
  const auto visible = [](auto, auto h, auto i, auto j) { return (j <= i + 70 * h) & (j >= i - 90); };
  const Plan plan(visible, kQueries, kKeys, {}, kHeads);
  const Array expected = array_of(I32, {kHeads + 1, kQueries}, [&](const auto& at) {
    int64_t total = 0;
    for (int64_t j = 0; j < kKeys && at[0] < kHeads; ++j) total += visible(0, at[0], at[1], j) ? j : 0;
    return total;
  });
  for (const auto& [queries, keys] : {std::pair(64, 64), std::pair(21, 96)}) {
    for (const bool on_gpu : {false, true}) {
      const Array out = filled_array(I32, {kHeads + 1, kQueries}, -1);
      std::vector<Argument> arguments{out};
      const PlanArguments tables(plan, queries, keys, Device::cpu());
      tables.append_to(arguments);
      const Kernel kernel = sum_of_visible_keys(queries, keys);
      on_gpu ? Gpu().run(kernel, arguments) : kernel(arguments);
      EXPECT_EQ(values_of(out), values_of(expected)) << queries << " x " << keys << ", on a GPU: " << on_gpu;
    }
  }
}

TEST(UserVisits, GiveNanOnAGpuWhereTheMaskReadsBeyondATable) {
  const Kernel count_keys = trace_kernel("count_keys", [] {
    const Ref out = output(F32, {kAnySize});
    const Visits visits(32, 32);
    grid(ceil_div(out.size(0), 32), [&](const Expr& block) {
      const Visits::Row row = visits.row(0, 0, block);
      Var total(full(32, 1, 0.0));
      loop(0, row.count,
           [&](const Expr& number) { total += sum(visits.hide(visits.visit(row, number), full(32, 32, 1.0), 0), 1); });
      out.store({rows(block * 32, 32)}, total);
    });
  });
  const Gpu gpu;
  const Array places = gpu.put(array_of(I32, {100}, [](const auto& at) { return at[0] == 40 ? 3 : at[0] % 3; }));
  const Array ends = gpu.put(array_of(I32, {3}, [](const auto& at) { return 20 * at[0] + 5; }));
  const auto visible = [&](auto, auto, auto i, auto j) { return j < Table(ends)(Table(places)(i)); };
  const Plan plan(visible, 100, 70, {}, {}, gpu.stream());
  const Array out = gpu.put(filled_array(F32, {100}, -1));
  emulator::counters() = {};
  std::vector<Argument> arguments{out};
  const PlanArguments tables(plan, 32, 32, out.device, gpu.stream());
  tables.append_to(arguments);
  count_keys(arguments, gpu.stream());
  EXPECT_EQ(emulator::counters().host_waits, 0);
  const auto counts = values_of(gpu.fetched(out));
  for (int i = 0; i < 100; ++i) EXPECT_TRUE(i / 32 == 1 ? std::isnan(counts[i]) : counts[i] == 20 * (i % 3) + 5) << i;
  EXPECT_REFUSED(std::invalid_argument, "reads index 3", PlanArguments(plan, 32, 32, Device::cpu(), gpu.stream()));
}

TEST(UserVisits, RefuseAnotherBlockShape) {
  EXPECT_REFUSED(CompileError, "multiple of 32 keys", sum_of_visible_keys(64, 48));
  const Array out = filled_array(I32, {1, 100}, -1);
  std::vector<Argument> arguments{out};
  const PlanArguments tables(Plan(masks::causal(), 100, 100), 32, 128, Device::cpu());
  tables.append_to(arguments);
  EXPECT_REFUSED(std::invalid_argument, "blocks of 64 queries, not 32", sum_of_visible_keys(64, 64)(arguments));
}

}  // namespace
}  // namespace zellige::test::user_visits_test
