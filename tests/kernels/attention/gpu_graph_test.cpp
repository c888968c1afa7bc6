// Attention captured in CUDA graphs, and replayed after its inputs have changed and its tables have been dropped.
#include <gmock/gmock.h>

#include <optional>

#include "emulator/gpu.h"
#include "kernels/attention/reference.h"
#include "runtime/memory.h"
#include "zellige/zellige.h"

namespace zellige::test::gpu_graph_test {
namespace {

using enum DType;

constexpr int64_t kLength = 200;

class GpuGraph : public testing::Test {
 protected:
  static Array documents_of(int length) {
    return array_of(I32, {kLength}, [&](const auto& at) { return at[0] / length; });
  }
  static Reference same_document(int length) {
    return {[=](auto, auto, auto i, auto j) { return i / length == j / length; }};
  }

  void attend(const Mask& mask) const { attention_into({out}, q, k, v, {.mask = mask, .stream = gpu.stream()}); }
  void overwrite(const Array& on_gpu, const Array& host) const {
    copy_span(host, on_gpu.data, gpu.device(), gpu.stream());
  }
  testing::AssertionResult replay_matches(const Graph& graph, const Reference& reference) {
    host_q = normal_array(BF16, {1, 2, kLength, 16}, ++seed, 0.3);
    overwrite(q, host_q);
    graph.replay();
    return matches(gpu.fetched(out), {}, host_q, host_k, host_v, reference);
  }

  const Gpu gpu;
  int seed = 3;
  Array host_q = normal_array(BF16, {1, 2, kLength, 16}, 1, 0.3);
  const Array host_k = normal_array(BF16, {1, 1, kLength, 16}, 2, -0.5);
  const Array host_v = normal_array(BF16, {1, 1, kLength, 16}, 3, 3);
  const Array q = gpu.put(host_q), k = gpu.put(host_k), v = gpu.put(host_v), out = gpu.put(host_q);
};

TEST_F(GpuGraph, KeepsVisitsThatTheCacheEvicts) {
  const auto band = [](int width) { return [=](auto, auto, auto i, auto j) { return (j <= i) & (i < j + width); }; };
  for (const bool warm : {true, false}) {
    const int width = warm ? 71 : 72;
    if (warm) attend(band(width));
    const Graph graph(gpu, [&] { attend(band(width)); });
    attend(band(width));  // before any replay has filled what the capture planned
    EXPECT_TRUE(matches(gpu.fetched(out), {}, host_q, host_k, host_v, {band(width)}));
    for (int other = 1; other <= 17; ++other) attend(band(other));
    for (int replay = 0; replay < 2; ++replay) EXPECT_TRUE(replay_matches(graph, {band(width)}));
  }
}

TEST_F(GpuGraph, KeepsAPlanThatIsDropped) {
  const Array ids = gpu.put(documents_of(70));
  std::optional<Plan> plan(std::in_place, masks::documents(lang::Table(ids)), kLength, kLength, std::nullopt,
                           std::nullopt, gpu.stream());
  const Graph graph(gpu, [&] { attend(*plan); });
  plan.reset();
  overwrite(ids, documents_of(30));
  for (int replay = 0; replay < 2; ++replay) EXPECT_TRUE(replay_matches(graph, same_document(70)));
}

TEST_F(GpuGraph, PlansAgainWhatReadsTheDeviceAndFreezesWhatReadsTheHost) {
  const Array host_ids = documents_of(70), ids = gpu.put(host_ids);
  const Graph on_device(gpu, [&] { attend(masks::documents(lang::Table(ids))); });
  const Graph on_host(gpu, [&] { attend(masks::documents(lang::Table(host_ids))); });
  set(host_ids, {0}, 5);
  for (const int length : {30, 130}) {
    overwrite(ids, documents_of(length));
    EXPECT_TRUE(replay_matches(on_device, same_document(length)));
    EXPECT_TRUE(replay_matches(on_host, same_document(70)));
  }
}

TEST_F(GpuGraph, APlanMadeInACaptureServesThatGraphAlone) {
  const Array ids = gpu.put(documents_of(70));
  std::optional<Plan> plan;
  const Graph graph(gpu, [&] {
    plan.emplace(masks::documents(lang::Table(ids)), kLength, kLength, std::nullopt, std::nullopt, gpu.stream());
    attend(*plan);
    emulator::counters() = {};
    attend(*plan);
  });
  EXPECT_LE(emulator::counters().launches, 2) << "it planned twice";
  EXPECT_THAT([&] { attend(*plan); }, testing::ThrowsMessage<DeviceError>(testing::HasSubstr("only that graph")));
  plan.reset();
  overwrite(ids, documents_of(30));
  EXPECT_TRUE(replay_matches(graph, same_document(30)));
}

}  // namespace
}  // namespace zellige::test::gpu_graph_test
