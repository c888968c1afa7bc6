// The handlers for XLA, with a kernel that needs scratch of its own.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "emulator/fake_xla.h"
#include "ir/text.h"
#include "runtime/executable.h"
#include "test_arrays.h"
#include "zellige/recording.h"

namespace zellige::test::xla_test {
namespace {

constexpr int64_t kRows = 37;

// Each name makes a kernel that no other test has loaded.
std::string recorded_squares(const std::string& name, const std::string& target) {
  const Kernel kernel(ir::parse("program " + name + R"((%in: array<int32, ?x?>, %out: array<int32, ?x?, writable>) {
      %rows: int32 = size %in {axis=0}
      %zero: int32 = constant {value=0}
      %one: int32 = constant {value=1}
      %width: int32 = constant {value=8}
      %scratch: array<int32, ?x?, writable, unit_axis=1> = alloc %rows, %width
      grid %rows (%i: int32) {
        %row: int32[1x8] = load %in, %i, %zero, %one, %width {row_axis=0, col_axis=1}
        %square: int32[1x8] = mul %row, %row
        store %scratch, %i, %zero, %one, %width, %square {row_axis=0, col_axis=1}
      }
      grid %rows (%j: int32) {
        %new: int32[1x8] = load %scratch, %j, %zero, %one, %width {row_axis=0, col_axis=1}
        store %out, %j, %zero, %one, %width, %new {row_axis=0, col_axis=1}
      }
    })"));
  const ArrayView in = abstract_array(DType::I32, {kRows, 8});
  const ArrayView out = abstract_array(DType::I32, {kRows, 8});
  const std::vector<Argument> arguments{in, out};
  return record(target, {in}, {out}, [&](const Stream& stream) { kernel(arguments, stream); }).recording.serialize();
}

class Xla : public testing::Test {
 protected:
  static void expect_squares(const Array& out) {
    for (int64_t i = 0; i < kRows * 8; ++i) ASSERT_EQ(get(out, {i / 8, i % 8}), (i + 5) * (i + 5));
  }

  const Gpu gpu;
  const Array numbers = array_of(DType::I32, {kRows, 8}, [](const auto& at) { return at[0] * 8 + at[1] + 5; });
  const std::vector<Array> arrays{gpu.put(numbers), gpu.put(numbers)};
  const std::string target = runtime::cuda_target(gpu.device()).architecture;
  FakeXla xla{gpu};
};

TEST_F(Xla, LoadsBeforeARunAndTakesItsScratchFromXla) {
  const std::string recording = recorded_squares("loaded_ahead", target);
  ASSERT_EQ(xla.initialize(recording, arrays, 1), "");
  EXPECT_EQ(xla.allocations + emulator::counters().launches, 0);
  EXPECT_EQ(emulator::counters().loads, Gpu::is_emulated() ? 3 : 0);  // a module and its two kernels
  for (int run = 1; run <= 2; ++run) {
    emulator::counters() = {};
    ASSERT_EQ(xla.initialize(recording, arrays, 1), "");
    ASSERT_EQ(xla.execute(recording, arrays, 1), "");
    EXPECT_EQ(emulator::counters().loads + emulator::counters().host_waits, 0);
    EXPECT_EQ(xla.allocations, run);
    EXPECT_TRUE(xla.is_all_returned());
    expect_squares(gpu.fetched(arrays[1]));
  }
}

TEST_F(Xla, PassesOnXlasOwnError) {
  xla.room = 100;
  EXPECT_EQ(xla.execute(recorded_squares("short_of_room", target), arrays, 1), "XLA's allocator is full");
  EXPECT_EQ(xla.code, xla::kResourceExhausted);
  EXPECT_TRUE(xla.is_all_returned());
}

TEST_F(Xla, ReportsAFaultOfTheInitializeStage) {
  EXPECT_THAT(xla.initialize("zellige 0.0.0", arrays, 1), testing::HasSubstr("older than format 1"));
  EXPECT_EQ(xla.code, xla::kInvalidArgument);
}

TEST_F(Xla, RunsOnACpuThatHasNoPool) {
  FakeXla on_cpu;
  on_cpu.has_pool = false;
  const Array out = filled_array(DType::I32, {kRows, 8}, 0);
  EXPECT_EQ(
      on_cpu.execute(recorded_squares("without_pool", runtime::default_cpu_target().architecture), {numbers, out}, 1),
      "");
  EXPECT_TRUE(on_cpu.is_all_returned());
  expect_squares(out);
}

}  // namespace
}  // namespace zellige::test::xla_test
