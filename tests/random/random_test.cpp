// Every back end against the interpreter, on random programs. ZELLIGE_RANDOM_SEED is the first seed, and
// ZELLIGE_RANDOM_COUNT the number of programs for each test.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "emulator/gpu.h"
#include "every_op.h"
#include "generator.h"
#include "ir/text.h"
#include "passes/passes.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/executable.h"
#include "support/check.h"
#include "zellige/precision.h"

namespace zellige::test::random_test {
namespace {

using Backend = std::function<void(const Kernel&, Arguments)>;

constexpr int kFailuresShown = 5;
constexpr int kHopperCount = 48, kAmpereCount = 24;
#ifdef __OPTIMIZE__
constexpr int kSlowdown = 1;
#else
constexpr int kSlowdown = 4;  // so an unoptimised build runs fewer programs
#endif

std::vector<uint64_t> seeds(int usual_count) {
  const char* first = std::getenv("ZELLIGE_RANDOM_SEED");
  const char* count = std::getenv("ZELLIGE_RANDOM_COUNT");
  std::vector<uint64_t> all(count ? std::stoi(count) : (usual_count + kSlowdown - 1) / kSlowdown);
  for (size_t i = 0; i < all.size(); ++i) all[i] = (first ? std::stoull(first) : 0) + i;
  return all;
}

std::vector<Argument> arguments_of(Inputs& inputs) {
  std::vector<Argument> arguments;
  for (auto& input : inputs) {
    if (auto* array = std::get_if<HostArray>(&input)) arguments.emplace_back(array->view());
    if (auto* integer = std::get_if<int64_t>(&input)) arguments.emplace_back(*integer);
    if (auto* real = std::get_if<double>(&input)) arguments.emplace_back(*real);
  }
  return arguments;
}

RandomProgram compiled_briefly(RandomProgram random, bool brief) {
  for (ir::Op& op : random.program.body.ops) op.attributes.schedule.brief = op.kind == ir::OpKind::Grid && brief;
  return random;
}

Inputs run(const RandomProgram& random, const Backend& backend) {
  Inputs outputs = random.inputs;
  backend(Kernel(random.program), arguments_of(outputs));
  return outputs;
}

Inputs interpret(const RandomProgram& random) {
  return run(random, [](const Kernel& kernel, Arguments arguments) { kernel.interpret(arguments); });
}

std::string difference(const Inputs& got, const Inputs& expected) {
  for (size_t i = 0; i < got.size(); ++i) {
    const auto* array = std::get_if<HostArray>(&got[i]);
    const std::string found = array ? array->difference(std::get<HostArray>(expected[i])) : "";
    if (!found.empty()) return concat("in %", i, ", ", found);
  }
  return "";
}

// Empty if all is well.
std::string fault_of(const RandomProgram& random, const Backend& backend, const Inputs& expected) {
  try {
    return difference(run(random, backend), expected);
  } catch (const std::exception& error) {
    return error.what();
  }
}

// Removes the write with this number, but for those that may initialise an allocation. False if there is none.
bool remove_write(ir::Block& block, const ir::Program& program, int& number) {
  for (auto op = block.ops.begin(); op != block.ops.end(); ++op) {
    if (ir::writes_memory(op->kind) && std::ranges::count(program.body.arguments, op->operands[0]) && number-- == 0) {
      block.ops.erase(op);
      return true;
    }
    for (ir::Block& inner : op->blocks) {
      if (remove_write(inner, program, number)) return true;
    }
  }
  return false;
}

// Drops every write that the fault does not need, and describes what is left.
std::string report(RandomProgram random, const Backend& backend, std::string fault) {
  for (int kept = 0;;) {
    RandomProgram smaller = random;
    int number = kept;
    if (!remove_write(smaller.program.body, smaller.program, number)) break;
    smaller.program = passes::remove_dead_code(smaller.program);
    if (std::string still = fault_of(smaller, backend, interpret(smaller)); !still.empty()) {
      random = std::move(smaller);
      fault = std::move(still);
    } else {
      ++kept;
    }
  }
  std::string text = concat(fault, "\n", ir::print(random.program));
  for (size_t i = 0; i < random.inputs.size(); ++i) {
    const auto& input = random.inputs[i];
    const auto* array = std::get_if<HostArray>(&input);
    const auto* integer = std::get_if<int64_t>(&input);
    text += concat("%", i, ": ",
                   array     ? array->describe()
                   : integer ? concat(*integer)
                             : concat(std::get<double>(input)),
                   "\n");
  }
  return text;
}

// Any other error is left for the run to report.
bool is_too_large(RandomProgram& random, const std::string& target) {
  try {
    Kernel(random.program).explain(arguments_of(random.inputs), target);
    return false;
  } catch (const std::exception& error) {
    return std::string_view(error.what()).find("the tiles are too large") != std::string::npos;
  }
}

class RandomPrograms : public testing::Test {
 protected:
  void check(uint64_t seed, const std::string& target, const RandomProgram& random, const Inputs& expected,
             const Backend& backend) {
    const std::string fault = fault_of(random, backend, expected);
    if (fault.empty()) return;
    ADD_FAILURE() << "seed " << seed << " on " << target << ": "
                  << (++failures_ <= kFailuresShown ? report(random, backend, fault) : fault);
  }

  void check_on_gpu(const std::string& target, const std::vector<uint64_t>& seeds) {
    size_t refused = 0;
    for (const uint64_t seed : seeds) {
      RandomProgram random = Generator::generate(seed, AllowTf32::is_allowed());
      if (is_too_large(random, target)) {
        ++refused;
        continue;
      }
      const Gpu gpu(target, seed);
      check(seed, target, random, interpret(random),
            [&](const Kernel& kernel, Arguments arguments) { gpu.run(kernel, arguments); });
    }
    EXPECT_LE(refused, seeds.size() / 10 + 1);
  }

 private:
  int failures_ = 0;
};

TEST_F(RandomPrograms, CoverTheWholeIr) {
  std::set<ir::OpKind> kinds;
  std::set<DType> stored;
  int changing = 0;
  constexpr int kCount = 60;
  for (uint64_t seed = 0; seed < 6 * kCount; seed += 2) {
    const RandomProgram random = Generator::generate(seed);
    if (seed < 2 * kCount) changing += !difference(interpret(random), random.inputs).empty();
    const ir::Program live = passes::remove_dead_code(random.program);
    ir::walk(live.body, [&](const ir::Op& op) {
      kinds.insert(op.kind);
      if (op.kind == ir::OpKind::Store) stored.insert(live.type(op.operands[0]).dtype);
    });
  }
  for (int kind = 0; kind <= static_cast<int>(ir::OpKind::Grid); ++kind) {
    EXPECT_TRUE(kinds.contains(ir::OpKind(kind))) << ir::name_of(ir::OpKind(kind));
  }
  EXPECT_EQ(stored.size(), static_cast<int>(DType::F64) + 1);
  EXPECT_GE(changing, kCount * 3 / 4);
}

TEST_F(RandomPrograms, OftenTakeHoppersFastPaths) {
  std::map<std::string, int> counts = {{"left operand in shared memory", 0},
                                       {"left operand in registers", 0},
                                       {"TMA, by the producer", 0},
                                       {"TMA, through a staging buffer", 0}};
  for (uint64_t seed = 0; seed < kHopperCount; ++seed) {
    RandomProgram random = Generator::generate(seed);
    if (is_too_large(random, "sm_90a")) continue;
    const std::string explanation = Kernel(random.program).explain(arguments_of(random.inputs), "sm_90a");
    for (auto& [phrase, count] : counts) count += explanation.find(phrase) != std::string::npos;
  }
  for (const auto& [phrase, count] : counts) EXPECT_GE(count, kHopperCount / 5) << phrase;
}

TEST_F(RandomPrograms, OftenTakeAmperesFastPaths) {
  std::map<std::string, int> counts = {
      {"left operand in shared memory", 0}, {"left operand in registers", 0}, {"cp.async\n", 0}, {" ahead, into", 0}};
  for (uint64_t seed = 0; seed < kAmpereCount; ++seed) {
    RandomProgram random = Generator::generate(seed);
    if (is_too_large(random, "sm_86")) continue;
    const std::string explanation = Kernel(random.program).explain(arguments_of(random.inputs), "sm_86");
    for (auto& [phrase, count] : counts) count += explanation.find(phrase) != std::string::npos;
  }
  for (const auto& [phrase, count] : counts) EXPECT_GE(count, kAmpereCount / 6) << phrase;
}

TEST_F(RandomPrograms, MatchOnEachCpuTarget) {
  for (const uint64_t seed : seeds(20)) {
    const RandomProgram random = compiled_briefly(Generator::generate(seed), seed % 3 == 0);
    const Inputs expected = interpret(random);
    for (const std::string& target : runtime::cpu_targets_to_test()) {
      check(seed, target, random, expected,
            [&](const Kernel& kernel, Arguments arguments) { kernel.run_on(target, arguments); });
    }
  }
}

// For long runs, in which nearly all the time is LLVM's: one target for each program, and LLVM optimises one in five.
TEST_F(RandomPrograms, MatchOnOneCpuTarget) {
  const std::vector<std::string> targets = runtime::cpu_targets_to_test();
  for (const uint64_t seed : seeds(8)) {
    const RandomProgram random = compiled_briefly(Generator::generate(seed), seed % 5 != 0);
    const std::string& target = targets[seed % 3 == 2 ? seed / 3 % targets.size() : 0];
    check(seed, target, random, interpret(random),
          [&](const Kernel& kernel, Arguments arguments) { kernel.run_on(target, arguments); });
  }
}

// The loop that makes a tile took in a sum of it whose length was not yet known.
TEST_F(RandomPrograms, MatchWhereASumStopsAtALaterCount) {
  RandomProgram random{ir::parse(R"(program p(%x: array<int32, 8x80>, %out: array<int32, 8x80, writable>, %n: int32) {
    %one: int32 = constant {value=1}
    grid %one (%i: int32) {
      %zero: int32 = constant {value=0}
      %all: int32 = constant {value=80}
      %loaded: int32[8x80] = load %x, %zero, %zero, %all, %all {row_axis=0, col_axis=1}
      %tile: int32[8x80] = mul %loaded, %n
      %count: int32 = xor %i, %n
      %short: bool = lt %count, %all
      %filled: int32[8x80] = if %short {
        %cols: int32[1x80] = iota {axis=1}
        %live: bool[1x80] = lt %cols, %count
        %kept: int32[8x80] = select %live, %tile, %zero
        yield %kept
      } else {
        yield %tile
      }
      %sums: int32[8x1] = reduce %filled {axis=1, reduction=sum}
      %both: int32[8x80] = add %tile, %sums
      store %out, %zero, %zero, %all, %all, %both {row_axis=0, col_axis=1}
    }
  })")};
  Dice dice(0);
  for (int i = 0; i < 2; ++i)
    random.inputs.emplace_back(HostArray(dice, DType::I32, {8, 80}, HostArray::Layout::Aligned, 1, false));
  random.inputs.emplace_back(int64_t{37});
  check(0, "the CPU", random, interpret(random), [](const Kernel& kernel, Arguments arguments) { kernel(arguments); });
}

TEST_F(RandomPrograms, MatchOnHopper) { check_on_gpu("sm_90a", seeds(kHopperCount)); }

TEST_F(RandomPrograms, MatchOnAmpere) { check_on_gpu("sm_86", seeds(kAmpereCount)); }

TEST_F(RandomPrograms, MatchInTf32) {
  const AllowTf32 allowed;
  check_on_gpu("sm_90a", seeds(8));
}

TEST_F(RandomPrograms, EveryOpMatchesOnWildValues) {
  for (const uint64_t seed : seeds(8)) {
    const RandomProgram random = every_op_on_wild_values(seed);
    const Gpu gpu;
    const Backend on_gpu = [&](const Kernel& kernel, Arguments arguments) { gpu.run(kernel, arguments); };
    const Inputs expected = interpret(random);
    EXPECT_EQ(fault_of(random, on_gpu, expected), "") << "seed " << seed;
    EXPECT_EQ(fault_of(
                  random, [](const Kernel& kernel, Arguments arguments) { kernel(arguments); }, expected),
              "")
        << "seed " << seed;
  }
}

// The emulator swaps the instructions out, so only this shows that NVIDIA's compiler takes what is generated.
TEST_F(RandomPrograms, CompileWithNvrtc) {
  if (!has_nvrtc()) GTEST_SKIP() << "NVRTC is not installed";
  for (const uint64_t seed : seeds(3)) {
    RandomProgram random = Generator::generate(seed);
    for (const char* target : {"sm_90a", seed % 4 < 2 ? "sm_86" : "sm_120"}) {
      if (is_too_large(random, target)) continue;
      const std::string source = Kernel(random.program).source(arguments_of(random.inputs), target);
      EXPECT_NO_THROW(runtime::cuda::compile_to_cubin(source, target)) << "seed " << seed << " on " << target;
    }
  }
}

}  // namespace
}  // namespace zellige::test::random_test
