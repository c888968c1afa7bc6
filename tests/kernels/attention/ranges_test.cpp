// On a GPU, what is out of range gives NaN, and nothing waits.
#include <gmock/gmock.h>

#include <cmath>

#include "kernels/linear/machine.h"
#include "refusal.h"
#include "zellige/zellige.h"

namespace zellige::test::ranges_test {
namespace {

using enum DType;
using lang::Expr;
using Rows = std::function<bool(int64_t b, int64_t token)>;

class GpuRanges : public ::testing::Test {
 protected:
  ArrayView put(const Array& host) { return machine_.put(ArrayView(kept_.emplace_back(host))); }

  void run(AttentionOptions options) {
    options.return_lse = true;
    options.stream = machine_.stream();
    emulator::counters() = {};
    result_ = attention(q_, kv_, kv_, options);
    gradients_ = attention_backward({q_}, result_, q_, kv_, kv_, options);
    EXPECT_EQ(emulator::counters().host_waits, 0);
  }

  // The rows that `must` be NaN are, and no others but those that `may`.
  void expect_nan(const Array& on_gpu, const Rows& must, const Rows& may = {}) const {
    const Array array = machine_.fetch(on_gpu);
    int wrong = 0;
    for_each_position(array, [&](const std::vector<int64_t>& at) {
      const bool is_nan = std::isnan(get(array, at));
      wrong += must(at[0], at[2]) ? !is_nan : is_nan && !(may && may(at[0], at[2]));
    });
    EXPECT_EQ(wrong, 0) << to_string(array);
  }

  Machine machine_{"sm_90a"};
  std::vector<Array> kept_;
  ArrayView q_ = put(normal_array(BF16, {2, 2, 70, 16}, 1)), kv_ = put(normal_array(BF16, {2, 1, 70, 16}, 2, 1));
  AttentionResult result_;
  AttentionGradients gradients_;
};

TEST_F(GpuRanges, AMaskThatReadsBeyondATable) {
  const lang::Table allowed(put(filled_array(Bool, {72}, 1)));
  const Mask mask = [&](const Expr&, const Expr&, const Expr& i, const Expr& j) { return (j < 40) & allowed(i); };
  run({.mask = mask, .q_offset = put(listed_array(I32, {2}, {2, 5}))});
  const Rows queries = [](int64_t b, int64_t row) { return b == 1 && row >= 67; };
  for (const Array& array : {result_.out, result_.lse, gradients_.q}) expect_nan(array, queries);
  for (const Array& array : {gradients_.k, gradients_.v})
    expect_nan(
        array, [](int64_t b, int64_t key) { return b == 1 && key < 40; }, [](int64_t b, int64_t) { return b == 1; });
}

TEST_F(GpuRanges, AListThatNamesABlockBeyondTheKeys) {
  for (const double stray : {3, -2}) {
    const lang::Table lists(put(listed_array(I64, {2, 1, 3, 1}, {0, 2, -1, 1, stray, 0})));
    run({.mask = masks::blocks(lists, 32)});
    for (const Array& array : {result_.out, result_.lse, gradients_.q})
      expect_nan(array, [](int64_t b, int64_t row) { return b == 1 && row / 32 == 1; });
    for (const Array& array : {gradients_.k, gradients_.v})
      expect_nan(array, [](int64_t b, int64_t) { return b == 1; });
  }
}

TEST_F(GpuRanges, AScoreThatReadsBeyondATable) {
  const lang::Table bias(put(filled_array(F32, {30}, -1))), reach(put(listed_array(I32, {2}, {29, 30})));
  run({.mask = [&](const Expr& b, const Expr&, const Expr& i, const Expr& j) { return (j <= i) & (i - j <= reach(b)); },
       .score = [&](const Expr& s, const Expr&, const Expr&, const Expr& i,
                    const Expr& j) { return s + bias(i - j); }});
  for (const Array& array : {result_.out, result_.lse, gradients_.q})
    expect_nan(array, [](int64_t b, int64_t row) { return b == 1 && row >= 30; });
}

TEST_F(GpuRanges, ALengthOrAnOffsetOutOfRange) {
  for (const auto& [length, offset] : {std::pair(71, 0), {-1, 0}, {70, kMaxOffset + 1}}) {
    run({.mask = masks::causal(),
         .q_offset = put(listed_array(I32, {2}, {0, static_cast<double>(offset)})),
         .kv_lens = put(listed_array(I32, {2}, {70, static_cast<double>(length)}))});
    for (const Array& array : {result_.out, result_.lse, gradients_.q, gradients_.k, gradients_.v})
      expect_nan(array, [](int64_t b, int64_t) { return b == 1; });
  }
}

TEST_F(GpuRanges, APlanRefusesToShowSuchAMask) {
  const lang::Table places(put(listed_array(I32, {2}, {0, 2})));
  const Plan plan([&](const Expr&, const Expr&, const Expr&, const Expr& j) { return places(places(j)) == 0; }, 2, 2,
                  {}, {}, machine_.stream());
  EXPECT_REFUSED(std::invalid_argument, "reads index 2 along axis 0 of the table int32[2]", plan.to_dense());
}

}  // namespace
}  // namespace zellige::test::ranges_test
