#include <cstring>

#include "emulator/fake_xla.h"
#include "emulator/gpu.h"
#include "kernels/attention/example.h"
#include "runtime/executable.h"
#include "zellige/recording.h"
#include "zellige/zellige.h"

namespace zellige::test::packed_recording_test {
namespace {

using enum DType;

TEST(PackedRecording, TwoMasksHaveBuffersOfOneSizeAndRunOnAGpuFromAnOperand) {
  const Gpu gpu;
  const Example example({70, 90, 8, 8, 1, 2, 1});
  const ArrayView q = abstract_array(F32, {1, 2, 70, 8}), k = abstract_array(F32, {1, 1, 90, 8});
  const ArrayView out = abstract_array(F32, {1, 2, 70, 8}), lse = abstract_array(F32, {1, 2, 70});
  std::vector<std::vector<int64_t>> sizes;
  for (const int64_t period : {5, 48}) {
    const auto mask = [period](auto, auto, auto i, auto j) { return i % period <= j % period; };
    const Recorded recorded = record(runtime::cuda_target(gpu.device()), {q, k}, {out, lse}, [&](const Stream& stream) {
      attention_into({out, lse}, q, k, k, {.mask = mask, .stream = stream});
    });
    const auto [packed, constants] = pack(recorded.recording, recorded.constants, 2);
    ASSERT_EQ(constants.size(), 1);
    sizes.push_back(packed.bytes);

    const std::string text = packed.serialize() + "   ";
    const Array operand = Array::empty(U8, {std::ssize(text)});
    std::memcpy(operand.data, text.data(), text.size());
    std::vector<Array> arrays{example.q, example.k, constants[0], operand};
    arrays.insert(arrays.end(), {filled_array(F32, {1, 2, 70, 8}, NAN), filled_array(F32, {1, 2, 70}, NAN)});
    if (packed.bytes.size() > 5) arrays.push_back(filled_array(U8, {packed.bytes[5]}, 255));
    for (Array& array : arrays) array = gpu.put(array);

    FakeXla xla(gpu);
    ASSERT_EQ(xla.initialize("operand", arrays, 4), "");
    ASSERT_EQ(xla.execute("operand", arrays, 4), "");
    EXPECT_TRUE(matches(gpu.fetched(arrays[4]), gpu.fetched(arrays[5]), example.q, example.k, example.k, {mask}));
  }
  EXPECT_EQ(sizes[0], sizes[1]);
}

}  // namespace
}  // namespace zellige::test::packed_recording_test
