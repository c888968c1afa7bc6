// What NVIDIA's own compiler makes of generated code. A spill or a serialised wgmma shows without a GPU, and either
// costs far more than any tuning gains.
#include "backend/cuda/harness.h"
#include "runtime/cuda/nvrtc.h"
#include "zellige/attention.h"
#include "zellige/precision.h"

namespace zellige::testing::resources_test {
namespace {

using namespace lang;
using enum DType;
using ::testing::HasSubstr;
using ::testing::Not;

std::string faults_of(const std::string& source, const std::string& target = "sm_90a") {
  const runtime::cuda::Resources resources = runtime::cuda::resources_of(source, target);
  const std::string faults =
      concat(resources.spill_bytes > 0 ? "[spill]" : "", resources.stack_bytes > 0 ? "[local memory]" : "",
             resources.wgmma_serialized ? "[serialised]" : "", resources.setmaxnreg_ignored ? "[no setmaxnreg]" : "");
  return faults.empty() ? "" : faults + "\n" + resources.log;
}

// The fastest blocks at a head size of 64 take every register, and keep a few scalars in memory.
void expect_no_spilt_tile(const std::string& source, int head_size) {
  if (head_size > 64) {
    EXPECT_EQ(faults_of(source), "");
    return;
  }
  const runtime::cuda::Resources resources = runtime::cuda::resources_of(source, "sm_90a");
  EXPECT_LE(resources.stack_bytes, 32) << resources.log;
  EXPECT_FALSE(resources.wgmma_serialized || resources.setmaxnreg_ignored) << resources.log;
}

AttentionListing attention_for(DType dtype, int head_size, const AttentionOptions& options,
                               const std::string& target = "sm_90a") {
  const Array x = Array::empty(dtype, {1, 2, 256, head_size});
  return explain_attention(x, x, x, options, target);
}

TEST(Schedules, AttentionFitsAtEveryHeadSize) {
  for (const int head_size : {8, 136, 256, 392, 512}) {
    for (const int value_size : {8, 128, 200, 264, 512}) {
      const auto explain = [&](DType dtype, const std::string& target) {
        const Array q = Array::empty(dtype, {1, 1, 100, head_size}), v = Array::empty(dtype, {1, 1, 100, value_size});
        return explain_attention(q, q, v, {}, target).explanation;
      };
      EXPECT_THAT(explain(BF16, "sm_90a"), ::testing::AllOf(HasSubstr("of depth 2"), Not(HasSubstr("multiply-adds"))));
      EXPECT_NO_THROW(explain(F32, "sm_86")) << head_size << " and " << value_size;
    }
  }
}

AttentionListing backward_for(DType dtype, int head_size, int value_size, const AttentionOptions& options,
                              const std::string& target = "sm_90a") {
  const Array q = Array::empty(dtype, {1, 2, 130, head_size}), v = Array::empty(dtype, {1, 2, 130, value_size});
  return explain_attention_backward(q, q, v, options, target);
}

TEST(Schedules, TheBackwardPassFitsAtEveryHeadSize) {
  for (const auto& [head_size, value_size] :
       {std::pair(1, 512), {512, 1}, {64, 64}, {127, 128}, {129, 8}, {200, 256}, {257, 264}, {392, 392}, {512, 512}}) {
    for (const DType dtype : {BF16, F32}) {
      for (const char* target : {"sm_70", "sm_75", "sm_86", "sm_90a"}) {
        if (dtype == F32 && target == std::string("sm_75") && std::max(head_size, value_size) > 400) continue;
        EXPECT_NO_THROW(backward_for(dtype, head_size, value_size, {.deterministic = dtype == F32}, target))
            << head_size << " and " << value_size << " in " << name_of(dtype) << " on " << target;
      }
    }
  }
}

TEST(Schedules, MmaLoadsAheadWithin99KiB) {
  const auto is_fast = ::testing::AllOf(HasSubstr(": mma.sync"), HasSubstr(" ahead, into"), Not(HasSubstr("not ahead")),
                                        Not(HasSubstr("multiply-adds")));
  const AttentionOptions masked{.mask = masks::causal()}, deterministic{.deterministic = true};
  for (const int head_size : {8, 80, 128, 192, 256}) {
    EXPECT_THAT(attention_for(BF16, head_size, masked, "sm_86").explanation, is_fast);
    for (const AttentionOptions* options : {&masked, &deterministic})
      EXPECT_THAT(backward_for(BF16, head_size, head_size, *options, "sm_86").explanation, is_fast);
  }
  for (const int head_size : {392, 512}) EXPECT_THAT(attention_for(BF16, head_size, {}, "sm_86").explanation, is_fast);
  const AllowTf32 allowed;
  for (const int head_size : {64, 128}) {
    EXPECT_THAT(attention_for(F32, head_size, masked, "sm_86").explanation, is_fast);
    EXPECT_THAT(backward_for(F32, head_size, head_size, masked, "sm_86").explanation, is_fast);
  }
  EXPECT_NO_THROW(attention_for(F32, 512, masked, "sm_86"));
  EXPECT_NO_THROW(backward_for(F32, 512, 512, masked, "sm_86"));
}

class Resources : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!test::has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  }
};

TEST_F(Resources, AttentionNeitherSpillsNorSerialises) {
  const Table slopes(numbers(F32, {2}));
  const Array lengths = table({200});
  const AttentionOptions plain, masked{.mask = masks::causal()};
  const AttentionOptions scored{.mask = masks::causal(),
                                .score = [&](const Expr& s, const Expr&, const Expr& h, const Expr& i,
                                             const Expr& j) { return s + slopes.at({h}) * (j - i); },
                                .kv_lens = lengths};
  for (const int head_size : {64, 128, 256}) {
    for (const DType dtype : {BF16, F16}) {
      for (const AttentionOptions* options : {&plain, &masked, &scored}) {
        const AttentionListing listing = attention_for(dtype, head_size, *options);
        SCOPED_TRACE(listing.explanation);
        EXPECT_THAT(listing.explanation, HasSubstr("wgmma, fragment split by rows, left operand in registers"));
        EXPECT_THAT(listing.explanation, Not(::testing::ContainsRegex("float16[^\n]*because")));
        expect_no_spilt_tile(listing.source, head_size);
      }
    }
  }
}

TEST_F(Resources, TheBackwardPassNeitherSpillsNorSerialises) {
  const AttentionOptions plain, masked{.mask = masks::causal()};
  const AttentionOptions deterministic{.mask = masks::causal(), .deterministic = true};
  for (const int head_size : {64, 128, 256}) {
    for (const AttentionOptions* options : {&plain, &masked, &deterministic}) {
      const AttentionListing listing = backward_for(BF16, head_size, head_size, *options);
      SCOPED_TRACE(listing.explanation);
      EXPECT_THAT(listing.explanation, Not(HasSubstr("multiply-adds")));
      EXPECT_THAT(listing.explanation, ::testing::ContainsRegex("load float32.1x(64|128).[^\n]*TMA"));
      EXPECT_THAT(listing.explanation, Not(::testing::ContainsRegex("(atomic_add|dot)[^\n]*because")));
      expect_no_spilt_tile(listing.source, head_size);
    }
  }
}

// With 32 queries in a warp every register is taken, and a few scalars wait in memory while the loop runs.
TEST_F(Resources, MmaSpillsNoTile) {
  const AttentionOptions masked{.mask = masks::causal()};
  for (const auto& [target, head_size] : {std::pair("sm_80", 128), {"sm_86", 256}, {"sm_120", 64}}) {
    for (const AttentionListing& listing :
         {attention_for(BF16, head_size, masked, target), backward_for(BF16, head_size, head_size, masked, target)}) {
      const runtime::cuda::Resources resources = runtime::cuda::resources_of(listing.source, target);
      EXPECT_LE(resources.stack_bytes, 48) << listing.explanation << resources.log;
    }
  }
}

TEST_F(Resources, PlainLayoutCompilesForOtherGpus) {
  const AttentionOptions masked{.mask = masks::causal()};
  EXPECT_EQ(faults_of(attention_for(F32, 64, masked, "sm_80").source, "sm_80"), "");
  EXPECT_EQ(faults_of(attention_for(BF16, 64, masked, "sm_75").source, "sm_75"), "");
}

std::string replaced(std::string text, const std::string& before, const std::string& after) {
  const size_t at = text.find(before);
  return at == std::string::npos ? text : text.replace(at, before.size(), after);
}

TEST_F(Resources, TheCheckCanFail) {
  const std::string source = attention_for(BF16, 128, {}).source;
  EXPECT_THAT(faults_of(replaced(source, "registers_grow<232>", "registers_grow<168>")), HasSubstr("[spill]"));
  EXPECT_THAT(faults_of(replaced(source, "wgmma_wait<1>();", "")), HasSubstr("[serialised]"));
}

}  // namespace
}  // namespace zellige::testing::resources_test
