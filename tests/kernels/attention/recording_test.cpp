#include "runtime/recording.h"

#include "kernels/attention/example.h"
#include "refusal.h"
#include "runtime/executable.h"
#include "zellige/zellige.h"

namespace zellige::test {
namespace {

using enum DType;
using runtime::abstract_array;
using runtime::Recorded;
using runtime::Recording;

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
    return runtime::record(runtime::default_cpu_target(), {q, k, ids}, {out, lse}, [&](const Stream& stream) {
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
  EXPECT_EQ(recorded.recording.launches.size(), 1);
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
    EXPECT_EQ(batched.launches.size(), 2);
    EXPECT_EQ(batched.bytes.back(), recorded.recording.bytes.back() * (maps_ids ? 6 : 1));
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
  EXPECT_REFUSED(Invalid, "another build", Recording::parse("zellige 0.0.0" + text));
  EXPECT_REFUSED(Invalid, "a recorded call is", Recording::parse(text.substr(0, text.size() - 9)));
  EXPECT_REFUSED(Invalid, "not of the sizes", recording.run({}, Device::cpu(), {}));
}

}  // namespace
}  // namespace zellige::test
