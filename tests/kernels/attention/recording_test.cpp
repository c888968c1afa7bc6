#include "zellige/recording.h"

#include <thread>

#include "emulator/fake_xla.h"
#include "emulator/gpu.h"
#include "kernels/attention/example.h"
#include "refusal.h"
#include "runtime/executable.h"
#include "zellige/zellige.h"

namespace zellige::test::recording_test {
namespace {

using enum DType;

// Through its text, as a framework would.
void replay(const Recording& recording, std::vector<Array> arrays, const std::vector<Array>& constants,
            const std::vector<Array>& outputs) {
  arrays.insert(arrays.end(), constants.begin(), constants.end());
  arrays.insert(arrays.end(), outputs.begin(), outputs.end());
  while (arrays.size() < recording.bytes.size()) arrays.push_back(Array::empty(U8, {recording.bytes[arrays.size()]}));
  std::vector<Recording::Buffer> buffers;
  buffers.reserve(arrays.size());
  for (const Array& array : arrays) buffers.push_back({array.data, array.size() * bytes_of(array.dtype)});
  Recording::parse(recording.serialize()).run(buffers, Device::cpu(), {});
}

ArrayView sample(const Array& array, const std::vector<int64_t>& leading, int rank) {
  std::vector<int64_t> position = leading;
  position.resize(array.rank);
  return {address_of(array, position),
          array.dtype,
          {array.shape.begin() + array.rank - rank, array.shape.begin() + array.rank}};
}

struct Traced {
  ArrayView q = abstract_array(F32, {1, 2, 70, 8}), k = abstract_array(F32, {1, 1, 90, 8}),
            ids = abstract_array(I32, {90});
  ArrayView out = abstract_array(F32, {1, 2, 70, 8}), lse = abstract_array(F32, {1, 2, 70});

  Recorded forward(const Mask& mask) const {
    return record(runtime::default_cpu_target(), {q, k, ids}, {out, lse}, [&](const Stream& stream) {
      attention_into({out, lse}, q, k, k, {.mask = mask, .stream = stream});
    });
  }
};

TEST(Recording, RunsLaterWithAHostPlanAsItsConstant) {
  const int64_t before = stats().launches;
  const Recorded unmasked = Traced().forward({});
  EXPECT_EQ(stats().launches, before);
  EXPECT_TRUE(unmasked.constants.empty());

  const Recorded recorded = Traced().forward(kModulo);
  EXPECT_EQ(recorded.recording.launches.size(), 2) << "attention, and its careful kernel";
  EXPECT_EQ(recorded.recording.serialize(), Traced().forward(kModulo).recording.serialize());
  const Example example({70, 90, 8, 8, 1, 2, 1});
  const Array out = filled_array(F32, {1, 2, 70, 8}, NAN), lse = filled_array(F32, {1, 2, 70}, NAN);
  replay(recorded.recording, {example.q, example.k, Array::empty(I32, {90})}, recorded.constants, {out, lse});
  EXPECT_TRUE(matches(out, lse, example.q, example.k, example.k, {kModulo}));
}

TEST(Recording, MapsNestedAndPartialLoopsIntoOneLaunch) {
  const Traced traced;
  const Recorded recorded = traced.forward(masks::documents(lang::Table(traced.ids)));
  const Array q = normal_array(F32, {3, 2, 1, 2, 70, 8}, 1), k = normal_array(F32, {2, 1, 1, 90, 8}, 2, 1);
  const Array ids = array_of(I32, {3, 90}, [](const auto& at) { return at[1] / (20 + 25 * at[0]); });
  for (const bool maps_ids : {true, false}) {
    const Recording batched = recorded.recording.batched({3, 2}, {0b11, 0b10, maps_ids ? 0b01u : 0}, 2);
    EXPECT_EQ(batched.launches.size(), recorded.recording.launches.size());
    const size_t visits = batched.bytes.size() - 2;  // the last scratch holds the marks
    EXPECT_EQ(batched.bytes[visits], recorded.recording.bytes[visits] * (maps_ids ? 6 : 1));
    const Array out = filled_array(F32, {3, 2, 1, 2, 70, 8}, NAN), lse = filled_array(F32, {3, 2, 1, 2, 70}, NAN);
    replay(batched, {q, k, maps_ids ? ids : Array(sample(ids, {0}, 1), nullptr)}, recorded.constants, {out, lse});
    for (int64_t n = 0; n < 6; ++n) {
      const int64_t outer = n / 2, inner = n % 2, row = maps_ids ? outer : 0;
      const ArrayView keys = sample(k, {inner}, 4);
      EXPECT_TRUE(matches(sample(out, {outer, inner}, 4), sample(lse, {outer, inner}, 3), sample(q, {outer, inner}, 4),
                          keys, keys, {[&](auto, auto, auto i, auto j) {
                            return get(ids, {row, i}) == get(ids, {row, j});
                          }}));
    }
  }
}

TEST(Recording, RefusesWhatItCannotDo) {
  const Traced traced;
  using Invalid = std::invalid_argument;
  EXPECT_REFUSED(Invalid, "outside the trace", Plan(masks::documents(lang::Table(traced.ids)), 70, 90).density());
  EXPECT_REFUSED(Invalid, "not an input", traced.forward(masks::documents(lang::Table(abstract_array(I32, {90})))));
  const Recording recording = traced.forward({}).recording;
  const std::string text = recording.serialize();
  EXPECT_REFUSED(Invalid, "older than format 1", Recording::parse("zellige 0.0.0" + text));
  EXPECT_REFUSED(Invalid, "newer zellige is in format 2", Recording::parse("zellige recording 2\n"));
  EXPECT_REFUSED(Invalid, "a recorded call is", Recording::parse(text.substr(0, text.size() - 9)));
  for (size_t at = 0; at < text.size(); at += 97) {
    std::string flipped = text;
    flipped[at] ^= 1;
    EXPECT_REFUSED(Invalid, "a recorded call is", Recording::parse(flipped));
  }
  EXPECT_REFUSED(Invalid, "not of the sizes", recording.run({}, Device::cpu(), {}));
}

TEST(XlaHandler, NeverWaitsForThePoolAndTurnsExceptionsIntoErrors) {
  const Recording recording = Traced().forward({}).recording.batched({64}, {}, 2);
  const Example example({70, 90, 8, 8, 1, 2, 1});
  const Array out = filled_array(F32, {64, 1, 2, 70, 8}, NAN), lse = filled_array(F32, {64, 1, 2, 70}, NAN);
  const std::vector<Array> arrays{example.q, example.k, Array::empty(I32, {90}), out, lse};
  FakeXla xla;
  EXPECT_EQ(xla.execute(recording.serialize(), arrays, 3), "");
  EXPECT_TRUE(matches(sample(out, {63}, 4), sample(lse, {63}, 3), example.q, example.k, example.k, {}));
  EXPECT_EQ(xla.tasks.size(), 3);
  for (const xla::Schedule& late : xla.tasks) std::thread(late.task, late.data).join();

  EXPECT_EQ(xla.execute(recording.serialize(), {out}, 0),
            "the buffers of a call are not of the sizes that were recorded");
  EXPECT_EQ(xla.execute("zellige 0.0.0", arrays, 3),
            "a recorded call is damaged, or is older than format 1; trace it again");
}

TEST(XlaHandler, EnqueuesABatchedRecordingOnXlasStream) {
  const Gpu gpu;
  const ArrayView q = abstract_array(BF16, {1, 2, 70, 16}), k = abstract_array(BF16, {1, 1, 90, 16});
  const ArrayView ids = abstract_array(I32, {90});
  const ArrayView out = abstract_array(BF16, {1, 2, 70, 16}), lse = abstract_array(F32, {1, 2, 70});
  const Recording recording =
      record(runtime::cuda_target(gpu.device()), {q, k, ids}, {out, lse}, [&](const Stream& stream) {
        attention_into({out, lse}, q, k, k, {.mask = masks::documents(lang::Table(ids)), .stream = stream});
      }).recording.batched({2}, {1, 0, 1}, 2);

  std::vector<Array> host{normal_array(BF16, {2, 1, 2, 70, 16}, 1), normal_array(BF16, {1, 1, 90, 16}, 2, 1),
                          array_of(I32, {2, 90}, [](const auto& at) { return at[1] / (20 + 25 * at[0]); }),
                          filled_array(BF16, {2, 1, 2, 70, 16}, NAN), filled_array(F32, {2, 1, 2, 70}, NAN)};
  while (host.size() < recording.bytes.size()) host.push_back(Array::empty(U8, {recording.bytes[host.size()]}));
  std::vector<Array> arrays(host.size());
  std::ranges::transform(host, arrays.begin(), [&](const Array& array) { return gpu.put(array); });
  FakeXla xla(gpu);
  emulator::counters() = {};
  ASSERT_EQ(xla.initialize(recording.serialize(), arrays, 3), "");
  EXPECT_EQ(emulator::counters().launches, 0);
  emulator::counters() = {};
  ASSERT_EQ(xla.execute(recording.serialize(), arrays, 3), "");
  EXPECT_EQ(emulator::counters().host_waits, 0);
  for (const void* stream : emulator::counters().streams) EXPECT_EQ(stream, gpu.stream().handle);
  EXPECT_EQ(emulator::counters().loads, 0);
  EXPECT_TRUE(xla.is_all_returned());
  for (const int result : {3, 4}) gpu.fetch(arrays[result], host[result]);
  for (const int64_t n : {0, 1}) {
    const auto same_document = [&](auto, auto, auto i, auto j) { return get(host[2], {n, i}) == get(host[2], {n, j}); };
    EXPECT_TRUE(matches(sample(host[3], {n}, 4), sample(host[4], {n}, 3), sample(host[0], {n}, 4), host[1], host[1],
                        {same_document}));
  }
}

}  // namespace
}  // namespace zellige::test::recording_test
