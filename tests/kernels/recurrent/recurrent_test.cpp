// What only C++ can ask for. tests/python/ops/test_recurrent.py compares the layers with float64.
#include "zellige/recurrent.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <vector>

namespace zellige::test::recurrent_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Array floats(const std::vector<int64_t>& shape, const std::vector<float>& values) {
  Array array = Array::empty(DType::F32, shape);
  std::ranges::copy(values, static_cast<float*>(array.data));
  return array;
}

std::vector<float> values_of(const Array& array) {
  const auto* data = static_cast<const float*>(array.data);
  return {data, data + array.size()};
}

TEST(Recurrent, TheDeltaRuleAllocatesItsResults) {
  const Array ones = floats({1, 3, 1, 1}, {1, 1, 1}), v = floats({1, 3, 1, 1}, {8, 2, 5});
  const Array g = floats({1, 3, 1}, {0, 0, 0}), beta = floats({1, 3, 1}, {0.5, 0.5, 0.5});
  const RecurrentResult result = gated_delta_rule({.q = ones, .k = ones, .v = v, .g = g, .beta = beta, .scale = 2});
  EXPECT_THAT(values_of(result.out), ElementsAre(8, 6, 8));
  EXPECT_THAT(values_of(result.final_state), ElementsAre(4));
}

TEST(Recurrent, BothMambasAddUpWhatDoesNotDecay) {
  const Array x = floats({1, 3, 1}, {1, 2, 3}), ones = floats({1, 3, 1}, {1, 1, 1}), rate = floats({1}, {0});
  const ArrayView keys = ones.insert_axis(3);
  for (const RecurrentResult& result :
       {selective_scan({x, ones, rate.insert_axis(1), ones, ones}), ssd({x.insert_axis(3), ones, rate, keys, keys})}) {
    EXPECT_THAT(values_of(result.out), ElementsAre(1, 3, 6));
    EXPECT_THAT(values_of(result.final_state), ElementsAre(6));
  }
}

TEST(Recurrent, TheFinalStateAndItsCotangentMayBeLeftOut) {
  const Array x = floats({1, 3, 1}, {1, 2, 3}), weight = floats({1, 2}, {10, 1}), out = floats({1, 3, 1}, {});
  causal_conv1d_into({out}, {x, weight});
  EXPECT_THAT(values_of(out), ElementsAre(1, 12, 23));
  EXPECT_THAT(values_of(causal_conv1d({x, weight}).final_state), ElementsAre(3));

  const Array dx = floats({1, 3, 1}, {});
  causal_conv1d_backward_into({.x = dx}, {x}, {x, weight});
  EXPECT_THAT(values_of(dx), ElementsAre(21, 32, 3));
}

TEST(Recurrent, ResultsNeedMemoryOfTheirOwn) {
  const Array x = floats({1, 3, 1}, {1, 2, 3}), weight = floats({1, 2}, {10, 1}), out = floats({1, 3, 1}, {});
  const Array state = floats({1, 1, 1}, {0});
  const auto in_place = [&] { causal_conv1d_into({out, state}, {x, weight}, {.initial_state = state}); };
  EXPECT_THAT(in_place, ThrowsMessage<std::invalid_argument>(HasSubstr("final_state overlaps initial_state")));
  const auto of_nothing = [&] { causal_conv1d_backward_into({.bias = state}, {x}, {x, weight}); };
  EXPECT_THAT(of_nothing, ThrowsMessage<std::invalid_argument>(HasSubstr("there is no bias")));
}

}  // namespace
}  // namespace zellige::test::recurrent_test
