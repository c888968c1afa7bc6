#include "kernels/linear/reference.h"
#include "refusal.h"
#include "runtime/executable.h"
#include "zellige/recording.h"

namespace zellige::test::norm_test {
namespace {

using enum DType;

enum class Kind : uint8_t { Layer, Rms };

struct Example {
  Array x;
  Kind kind = Kind::Layer;
  std::optional<Array> w;
  bool has_weight = true, has_bias = true;
  double forward_slack = 2e-6, backward_slack = 1e-5;
};

void check(Machine& machine, const Example& example) {
  const auto& [x, kind, w, has_weight, has_bias, forward_slack, backward_slack] = example;
  SCOPED_TRACE(to_string(x));
  Shape shape = shape_of(x);
  if (w) shape.back() = w->shape[1];
  const Array weight = has_weight ? normal_array(F32, {shape.back()}, 3, 1) : filled_array(F32, {shape.back()}, 1);
  const Array bias = has_bias ? normal_array(x.dtype, {shape.back()}, 4) : filled_array(F32, {shape.back()}, 0);
  const Array dy = normal_array(x.dtype, shape, 5, 1);
  const NormReference expected(w ? ProductReference(x, *w, shape).out : values_of(x), values_of(weight),
                               values_of(bias), values_of(dy), kind == Kind::Layer, kind == Kind::Layer ? 1e-5 : 1e-6);

  NormOptions options{.return_statistics = true, .stream = machine.stream()};
  if (has_weight) options.weight = machine.put(ArrayView(weight));
  if (has_bias) options.bias = machine.put(ArrayView(bias));
  const ArrayView input = machine.put(ArrayView(x)), cotangent = machine.put(ArrayView(dy));
  NormResult result;
  NormGradients gradients;
  if (const std::optional<ArrayView> factor = machine.put(w)) {
    result = matmul_layer_norm(input, *factor, options);
    gradients = matmul_layer_norm_backward(cotangent, input, *factor, result.mean, result.rstd, options);
  } else if (kind == Kind::Layer) {
    result = layer_norm(input, options);
    gradients = layer_norm_backward(cotangent, input, result.mean, result.rstd, options);
  } else {
    result = rms_norm(input, options);
    gradients = rms_norm_backward(cotangent, input, result.rstd, options);
  }

  const auto expect = [&](const char* name, const Array& array, const Numbers& numbers, double slack) {
    EXPECT_TRUE(is_near(machine.fetch(array), numbers, slack)) << name;
  };
  EXPECT_EQ(shape_of(result.rstd), Shape(shape.begin(), shape.end() - 1));
  expect("out", result.out, expected.out, forward_slack);
  expect("rstd", result.rstd, expected.rstd, forward_slack);
  if (kind == Kind::Layer) expect("mean", result.mean, expected.mean, forward_slack);
  if (has_weight) expect("dweight", gradients.weight, expected.dweight, backward_slack);
  if (has_bias) expect("dbias", gradients.bias, expected.dbias, backward_slack);
  if (!w) return expect("dx", gradients.x, expected.dx, backward_slack);
  const ProductReference through(x, *w, shape, expected.dx);
  // A GPU rounds the product's gradient to 16 bits.
  const double slack = x.dtype == F32 ? backward_slack : 0x1p-7;
  expect("dx", gradients.x, through.da, slack);
  expect("dw", gradients.w, through.db, slack);
}

constexpr int kVeryWide = 140'001;

TEST(LayerNorm, ExactWidths) {
  Machine cpu;
  for (const auto& [rows, width] : {std::pair{70, 1}, {301, 3}, {45, 200}, {7, 400}, {9, 1000}, {5, 10240}})
    check(cpu, {normal_array(F32, {rows, width}, 1, 3)});
}

// The backward pass has only the mean in float32, which is as coarse as the data.
TEST(LayerNorm, DataFarFromZeroLosesNothing) {
  Machine cpu;
  for (const int width : {1000, kVeryWide})
    check(cpu, {.x = normal_array(F32, {2, width}, 1, 1e5), .backward_slack = 1e5 * 0x1p-23});
}

TEST(LayerNorm, AConstantRowGivesTheBias) {
  const Array bias = normal_array(F32, {1000}, 1);
  EXPECT_TRUE(is_near(layer_norm(filled_array(F32, {1000}, 12345.678), {.bias = bias}).out, values_of(bias), 1e-6));
}

TEST(LayerNorm, LeadingAxesStridesAndDtypes) {
  Machine cpu;
  const Array x = normal_array(BF16, {3, 4, 20}, 1, 3);
  check(cpu, {.x = x, .has_bias = false});
  check(cpu, {.x = Array(x.swap_axes(0, 1), x.owner()), .has_weight = false});
  check(cpu, {.x = Array(x.swap_axes(1, 2), x.owner()), .has_weight = false, .has_bias = false});
  check(cpu, {normal_array(F16, {20}, 1, 3)});
}

TEST(LayerNorm, EmptyArrays) {
  Machine cpu;
  check(cpu, {normal_array(F32, {0, 3}, 1)});
  const NormResult result = layer_norm(normal_array(F32, {2, 0}, 1), {.eps = 0.25, .return_statistics = true});
  EXPECT_EQ(values_of(result.mean), (Numbers{0, 0}));
  EXPECT_EQ(values_of(result.rstd), (Numbers{2, 2}));
}

TEST(RmsNorm, NarrowAndWide) {
  Machine cpu;
  check(cpu, {.x = normal_array(BF16, {33, 200}, 1, 3), .kind = Kind::Rms, .has_bias = false});
  check(cpu, {.x = normal_array(F32, {2, kVeryWide}, 1, 3), .kind = Kind::Rms});
}

TEST(MatmulLayerNorm, FusedAndNot) {
  Machine cpu;
  for (const auto& [x, width] : {std::pair{Shape{2, 25, 70}, 400}, {{5, 9}, 3}, {{3, 9}, 10240}, {{3, 0}, 3}}) {
    check(cpu, {.x = normal_array(F32, x, 1, 1),
                .w = normal_array(F32, {x.back(), width}, 2),
                .forward_slack = 1e-5,
                .backward_slack = 1e-4});
  }
}

TEST(Norms, OnHopper) {
  Machine gpu("sm_90a");
  check(gpu, {.x = normal_array(BF16, {70, 72}, 1, 1), .w = normal_array(BF16, {72, 400}, 2), .forward_slack = 1e-5});
}

TEST(Norms, OnAnotherGpu) {
  Machine gpu("sm_80");
  check(gpu, {normal_array(F32, {23, 200}, 1, 3)});
  check(gpu, {normal_array(F32, {2, kVeryWide}, 1, 3)});
}

TEST(Norms, AreRecordedAndMapped) {
  const auto abstract = [](const Shape& shape) { return abstract_array(F32, shape); };
  const ArrayView x = abstract({9, 5}), w = abstract({5, 3}), weight = abstract({3}), dy = abstract({9, 3});
  const ArrayView dw = abstract({5, 3}), dweight = abstract({3});
  const Recording recording =
      record(runtime::default_cpu_target(), {x, w, weight, dy}, {dw, dweight}, [&](const Stream& stream) {
        const NormOptions options{.weight = weight, .return_statistics = true, .stream = stream};
        const NormResult result = matmul_layer_norm(x, w, options);
        matmul_layer_norm_backward_into({.w = dw, .weight = dweight}, dy, x, w, result.mean, result.rstd, options);
      }).recording.batched({2}, {1, 0, 0, 0}, 2);

  std::vector<Array> arrays = {normal_array(F32, {2, 9, 5}, 1),   normal_array(F32, {5, 3}, 2),
                               normal_array(F32, {3}, 3),         normal_array(F32, {9, 3}, 4),
                               filled_array(F32, {2, 5, 3}, NAN), filled_array(F32, {2, 3}, NAN)};
  std::vector<Recording::Buffer> buffers;
  for (const int64_t bytes : recording.bytes) {
    if (buffers.size() == arrays.size()) arrays.push_back(Array::empty(U8, {bytes}));
    buffers.push_back({arrays[buffers.size()].data, bytes});
  }
  recording.run(buffers, Device::cpu(), {});
  for (const int64_t i : {0, 1}) {
    const ArrayView rows(address_of(arrays[0], {i, 0, 0}), F32, {9, 5});
    const NormReference norm(ProductReference(rows, arrays[1], {9, 3}).out, values_of(arrays[2]), {0, 0, 0},
                             values_of(arrays[3]), true, 1e-5);
    EXPECT_TRUE(is_near({address_of(arrays[4], {i, 0, 0}), F32, {5, 3}},
                        ProductReference(rows, arrays[1], {9, 3}, norm.dx).db, 1e-4));
    EXPECT_TRUE(is_near({address_of(arrays[5], {i, 0}), F32, {3}}, norm.dweight, 1e-5));
  }
}

TEST(Norms, RefuseBadArguments) {
  using Invalid = std::invalid_argument;
  const Array x = filled_array(F32, {2, 3}, 1), pair = filled_array(F32, {2}, 1);
  EXPECT_REFUSED(Invalid, "[layer_norm] weight must be float32[3] on cpu, not float32[2]",
                 layer_norm(x, {.weight = pair}));
  EXPECT_REFUSED(Invalid, "[rms_norm] eps must be finite and at least 0, not -1", rms_norm(x, {.eps = -1}));
  EXPECT_REFUSED(Invalid, "needs an axis", rms_norm(filled_array(F32, {}, 1)));
  EXPECT_REFUSED(Invalid, "w [K, N], but x is float32[2, 3]", matmul_layer_norm(x, x));
  EXPECT_REFUSED(Invalid, "out overlaps x", layer_norm_into({x}, x));
  EXPECT_REFUSED(Invalid, "there is no bias", layer_norm_backward_into({.bias = pair}, x, x, pair, pair));
  EXPECT_REFUSED(TypeError, "rstd must be float32[2]", rms_norm_backward(x, x, filled_array(F16, {2}, 1)));
}

}  // namespace
}  // namespace zellige::test::norm_test
