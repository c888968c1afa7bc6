// The CUDA runtime on the emulator, whose streams run as late, and free as early, as they may.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <numeric>
#include <thread>

#include "backend/cuda/primitives.h"
#include "emulator/gpu.h"
#include "ir/text.h"
#include "runtime/cuda/capture.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/memory.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/status.h"
#include "runtime/executable.h"
#include "runtime/memory.h"
#include "zellige/errors.h"

namespace zellige::runtime::cuda::runtime_test {
namespace {

using test::Gpu;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Adds `step` to each row of a table, through scratch memory and with dynamic work.
Kernel adding_kernel() {
  return Kernel(ir::parse(R"(
    program add_step(%table: array<int32, ?x?, writable>, %step: int32) {
      %rows: int32 = size %table {axis=0}
      %zero: int32 = constant {value=0}
      %one: int32 = constant {value=1}
      %width: int32 = constant {value=8}
      %scratch: array<int32, ?x?, writable, unit_axis=1> = alloc %rows, %width
      grid %rows (%i: int32) {
        %row: int32[1x8] = load %table, %i, %zero, %one, %width {row_axis=0, col_axis=1}
        %sum: int32[1x8] = add %row, %step
        store %scratch, %i, %zero, %one, %width, %sum {row_axis=0, col_axis=1}
      }
      grid %rows {dynamic} (%j: int32) {
        %new: int32[1x8] = load %scratch, %j, %zero, %one, %width {row_axis=0, col_axis=1}
        store %table, %j, %zero, %one, %width, %new {row_axis=0, col_axis=1}
      }
    })"));
}

class Runtime : public testing::Test {
 protected:
  void SetUp() override {
    if (!Gpu::is_emulated()) GTEST_SKIP() << "it looks into the emulator";
    gpu.emplace();
    device = gpu->device();
    stream = gpu->stream().handle;
  }

  std::vector<int> read(const void* from, size_t count, void* on) const {
    std::vector<int> values(count);
    download(device, values.data(), from, count * sizeof(int), on);
    return values;
  }

  void add_step(const ArrayView& table, int64_t step, const Stream& on) const {
    const Argument arguments[] = {table, step};
    kernel(arguments, on);
  }

  std::optional<Gpu> gpu;
  Device device;
  void* stream = nullptr;
  const Kernel kernel = adding_kernel();
  std::vector<int> zeros = std::vector<int>(100 * 8);
  const ArrayView table{zeros.data(), DType::I32, {100, 8}};
};

TEST_F(Runtime, ReportsDevicesAndTheirTargets) {
  const Status found = status();
  EXPECT_EQ(found.driver, "CUDA 12.0");
  EXPECT_THAT(found.devices,
              ElementsAre(HasSubstr("(sm_90a, 2 multiprocessors)"), HasSubstr("(sm_80,"), HasSubstr("(sm_86,")));
  EXPECT_THAT(found.nvrtc, HasSubstr(emulator::library_path()));
  EXPECT_THAT(found.problems, ElementsAre());
  EXPECT_THAT([] { cuda_target(Device::cuda(3)); },
              ThrowsMessage<DeviceError>(HasSubstr("no GPU 3: the driver sees 3")));
}

TEST_F(Runtime, CallsUseOnlyTheirStreamAndNeverWait) {
  const size_t before = emulator::allocated_bytes();
  {
    const Array on_gpu = gpu->put(table);
    for (int step = 1; step <= 20; ++step) add_step(on_gpu, step, gpu->stream());
    EXPECT_EQ(emulator::counters().host_waits, 0);
    EXPECT_EQ(emulator::counters().launches, 40);
    EXPECT_THAT(emulator::counters().streams, ElementsAre(stream));
    EXPECT_THAT(read(on_gpu.data, zeros.size(), stream), Each(210));
  }
  EXPECT_EQ(emulator::allocated_bytes(), before);
}

TEST_F(Runtime, ThreadsShareAKernelAcrossStreams) {
  std::vector<std::jthread> threads;
  for (int step = 1; step <= 4; ++step) {
    threads.emplace_back([this, step] {
      const Stream own = gpu->new_stream();
      const Array on_gpu = Array::empty(DType::I32, {100, 8}, device, own);
      upload(device, on_gpu.data, zeros.data(), zeros.size() * sizeof(int), own.handle);
      for (int i = 0; i < 3; ++i) add_step(on_gpu, step, own);
      EXPECT_THAT(read(on_gpu.data, zeros.size(), own.handle), Each(3 * step));
    });
  }
}

TEST_F(Runtime, ScratchComesFromTheCallersAllocator) {
  std::vector<std::shared_ptr<void>> lent;
  Stream lending{stream, [&](size_t bytes) { return lent.emplace_back(allocate(device, bytes, stream)).get(); }};
  const Array on_gpu = gpu->put(table);
  add_step(on_gpu, 7, lending);
  EXPECT_FALSE(lent.empty());
  EXPECT_THAT(read(on_gpu.data, zeros.size(), stream), Each(7));

  lending.allocate = [](size_t) { return nullptr; };
  EXPECT_THAT([&] { add_step(on_gpu, 7, lending); }, ThrowsMessage<std::invalid_argument>(HasSubstr("aligned to 256")));
}

TEST_F(Runtime, AnUploadsSourceMayChangeAtOnceAndItsStagingIsRecycled) {
  const std::shared_ptr<void> memory = allocate(device, 5 * sizeof(int), stream);
  for (int round = 0; round < 2; ++round) {
    emulator::counters() = {};
    for (int i = 0; i < 5; ++i) {
      const int value = 10 * round + i;
      upload(device, static_cast<int*>(memory.get()) + i, &value, sizeof value, stream);
    }
    EXPECT_EQ(emulator::counters().host_waits, 0);
    const int first = 10 * round;
    EXPECT_THAT(read(memory.get(), 5, stream), ElementsAre(first, first + 1, first + 2, first + 3, first + 4));
  }
  EXPECT_EQ(emulator::counters().pinned_allocations, 0);
}

TEST_F(Runtime, ASharedBufferIsFilledBeforeAndFreedAfterItsReaders) {
  const Stream readers[] = {gpu->new_stream(), gpu->new_stream()};
  const std::shared_ptr<void> copies[] = {allocate(device, 8, readers[0].handle),
                                          allocate(device, 8, readers[1].handle)};
  const size_t before = emulator::allocated_bytes();
  {
    SharedBuffer buffer(device, 8, stream);
    const int values[] = {3, 4};
    upload(device, buffer.data(), values, 8, stream);
    buffer.mark_filled();
    for (int i = 0; i < 2; ++i) {
      buffer.begin_reading(readers[i].handle);
      copy(device, copies[i].get(), buffer.data(), 8, readers[i].handle);
      buffer.end_reading(readers[i].handle);
    }
  }
  EXPECT_EQ(emulator::counters().host_waits, 0);
  EXPECT_THAT(read(copies[1].get(), 2, readers[1].handle), ElementsAre(3, 4));
  EXPECT_EQ(emulator::allocated_bytes(), before + 8);
  EXPECT_THAT(read(copies[0].get(), 2, readers[0].handle), ElementsAre(3, 4));
  EXPECT_EQ(emulator::allocated_bytes(), before);
}

TEST_F(Runtime, ASharedBufferOutlastsTheLastOfAStreamsReadings) {
  const Stream reader = gpu->new_stream();
  const std::shared_ptr<void> copies[] = {allocate(device, 8, reader.handle), allocate(device, 8, reader.handle)};
  const size_t before = emulator::allocated_bytes();
  {
    SharedBuffer buffer(device, 8, stream);
    const int values[] = {3, 4};
    upload(device, buffer.data(), values, 8, stream);
    buffer.mark_filled();
    for (int i = 0; i < 2; ++i) {
      buffer.begin_reading(reader.handle);
      copy(device, copies[i].get(), buffer.data(), 8, reader.handle);
      buffer.end_reading(reader.handle);
      if (i == 0) {
        EXPECT_THAT(read(copies[0].get(), 2, reader.handle), ElementsAre(3, 4));
      }
    }
  }
  EXPECT_EQ(emulator::allocated_bytes(), before + 8);
  EXPECT_THAT(read(copies[1].get(), 2, reader.handle), ElementsAre(3, 4));
  EXPECT_EQ(emulator::allocated_bytes(), before);
}

TEST_F(Runtime, AGraphKeepsItsUploadsAndResultsAndGivesThemBack) {
  drop_released_objects();
  const size_t before = emulator::allocated_bytes();
  {
    Array on_gpu;
    const test::Graph graph(*gpu, [&] {
      on_gpu = gpu->put(table);
      add_step(on_gpu, 3, gpu->stream());
    });
    std::ranges::fill(zeros, 100);
    for (int replay = 0; replay < 2; ++replay) {
      graph.replay();
      EXPECT_THAT(read(on_gpu.data, zeros.size(), stream), Each(3));
    }
    on_gpu = {};
    graph.replay();
  }
  read(nullptr, 0, stream);  // a replay that touched freed memory would fault here
  drop_released_objects();
  EXPECT_EQ(emulator::allocated_bytes(), before);
}

TEST_F(Runtime, MemoryDroppedDuringACaptureIsFreedAfterIt) {
  const size_t before = emulator::allocated_bytes();
  std::shared_ptr<void> memory = allocate(device, 8, stream);
  const test::Graph graph(*gpu, [&] { memory.reset(); });
  allocate(device, 8, stream);
  EXPECT_EQ(emulator::allocated_bytes(), before);
}

TEST_F(Runtime, ADownloadIsRefusedWithoutSpoilingTheCapture) {
  const Array on_gpu = gpu->put(table);
  const test::Graph graph(*gpu, [&] {
    EXPECT_THAT([&] { read(on_gpu.data, 1, stream); }, ThrowsMessage<DeviceError>(HasSubstr("cannot be captured")));
    add_step(on_gpu, 2, gpu->stream());
  });
  graph.replay();
  graph.replay();
  EXPECT_THAT(read(on_gpu.data, zeros.size(), stream), Each(4));
}

TEST_F(Runtime, ALoadThatWaitsForOneGpuDoesNotHoldUpAnother) {
  std::promise<void> is_waiting, may_go_on;
  emulator::observe_loads([&](int index) {
    if (index != 1) return;
    is_waiting.set_value();
    may_go_on.get_future().wait();
  });
  const auto add_on = [&](int index) {
    const Array on_gpu = copy_to_gpu(table, Device::cuda(index), {});
    add_step(on_gpu, index, {});
    std::vector<int> values(zeros.size());
    download(on_gpu.device, values.data(), on_gpu.data, values.size() * sizeof(int), nullptr);
    return values;
  };
  std::future<std::vector<int>> first = std::async(std::launch::async, add_on, 1);
  is_waiting.get_future().wait();
  std::future<std::vector<int>> second = std::async(std::launch::async, add_on, 2);
  EXPECT_EQ(second.wait_for(std::chrono::minutes(2)), std::future_status::ready);
  may_go_on.set_value();
  EXPECT_THAT(first.get(), Each(1));
  EXPECT_THAT(second.get(), Each(2));
}

TEST_F(Runtime, SaysWhenMemoryRunsOut) {
  EXPECT_THAT([&] { allocate(device, size_t{1} << 40, stream); },
              ThrowsMessage<DeviceError>(AllOf(HasSubstr("1099511627776 bytes on GPU 0"), HasSubstr("out of memory"))));
}

TEST_F(Runtime, AForkedChildGetsAnErrorAndCanDropItsArrays) {
  std::shared_ptr<void> memory = allocate(device, 8, stream);
  const pid_t child = fork();
  if (child == 0) {
    memory.reset();
    _exit(!testing::Value([&] { allocate(device, 8, stream); }, ThrowsMessage<DeviceError>(HasSubstr("'spawn'"))));
  }
  int result = -1;
  waitpid(child, &result, 0);
  EXPECT_EQ(result, 0);
}

TEST(Missing, ADriverOrNvrtcIsNamedWithTheWayOut) {
  // The driver loads once in a process, so this needs a fresh one.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto print_problems = [] {
    setenv("ZELLIGE_CUDA_DRIVER", "/nowhere/libcuda.so.1", 1);
    setenv("ZELLIGE_NVRTC", "/nowhere", 1);
    for (const std::string& problem : status().problems) std::fputs(problem.c_str(), stderr);
    _exit(0);
  };
  EXPECT_EXIT(print_problems(), testing::ExitedWithCode(0),
              AllOf(HasSubstr("driver cannot be loaded (/nowhere/libcuda.so.1"), HasSubstr("Install a driver"),
                    HasSubstr("ZELLIGE_NVRTC names no NVRTC that can be loaded (/nowhere")));
}

TEST(Listing, RefusesUnknownArchitectures) {
  int row[8] = {};
  const Argument arguments[] = {ArrayView(row, DType::I32, {1, 8}), int64_t{1}};
  EXPECT_THAT(adding_kernel().source(arguments, "sm_86"), HasSubstr("__global__"));
  for (const char* name : {"sm_", "sm_60", "sm_90b", "sm_90a --x"}) {
    EXPECT_THAT([&] { adding_kernel().source(arguments, name); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("named like sm_80")));
  }
}

Resources resources_of_body(const std::string& bounds, const std::string& body) {
  return resources_of(zellige::cuda::prelude({}, {.wgmma = {{DType::BF16, 8}}}) + "extern \"C\" __global__ void " +
                          bounds + " probe(f32* p, u64 a, u64 b) {" + body + "}",
                      "sm_90a");
}

TEST(Nvrtc, ReportsWhatSlowsAKernel) {
  if (!test::has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  const std::string start = "f32 d[4] = {}; pin(d); wgmma_fence(); wgmma_bf16<0, 0>(d, a, b, true);";
  const std::string finish = "wgmma_commit(); wgmma_wait<0>(); pin(d); store_global(p, d[0]);";
  const Resources clean = resources_of_body("__launch_bounds__(384, 1)", "registers_grow<232>();" + start + finish);
  EXPECT_EQ(clean.registers, 168);
  EXPECT_EQ(clean.spill_bytes + clean.stack_bytes, 0);
  EXPECT_FALSE(clean.wgmma_serialized || clean.setmaxnreg_ignored) << clean.log;

  const std::string early_read = "wgmma_commit(); store_global(p + 1, d[1]);";
  EXPECT_TRUE(resources_of_body("", start + early_read + finish).wgmma_serialized);
  if (first_nvrtc().version().major >= 13) {  // 12.1 has no notice for this
    const std::string divergent = "if (thread_index() < a) wgmma_bf16<0, 0>(d, b, a, true);";
    EXPECT_TRUE(resources_of_body("", start + divergent + finish).wgmma_serialized);
  }
  EXPECT_TRUE(resources_of_body("", "registers_grow<232>();" + start + finish).setmaxnreg_ignored);

  const Resources crowded = resources_of_body("__launch_bounds__(1024, 2)", R"(
    f32 r[64];
    for (int i = 0; i < 64; ++i) r[i] = load_global(p + i * a);
    sync_block();
    for (int i = 0; i < 64; ++i) store_global(p + i * b, r[i]);)");
  EXPECT_GT(crowded.spill_bytes, 0);
  EXPECT_GT(crowded.stack_bytes, 0);
}

TEST(Nvrtc, CompilesToACubinOrSaysWhyNot) {
  if (!test::has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  const std::string source = zellige::cuda::prelude({"sm_75"}) + "extern \"C\" __global__ void probe() {}";
  EXPECT_TRUE(compile_to_cubin(source, "sm_75").starts_with("\177ELF"));
  EXPECT_THAT([&] { compile_to_cubin(source, "sm_999"); },
              ThrowsMessage<DeviceError>(HasSubstr("cannot compile for sm_999")));
  EXPECT_THAT([&] { compile_to_cubin("nonsense", "sm_80"); },
              ThrowsMessage<InternalError>(HasSubstr("NVRTC rejected")));
}

}  // namespace
}  // namespace zellige::runtime::cuda::runtime_test
