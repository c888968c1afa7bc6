// Each stage of the back end's plan, on a small grid that shows what it is for.
#include <gmock/gmock.h>

#include "backend/cpu/context.h"
#include "ir/text.h"
#include "refusal.h"
#include "zellige/errors.h"

namespace zellige::cpu::stages_test {
namespace {

using enum ir::OpKind;

struct Planned {
  explicit Planned(std::string_view text) : source(ir::parse(text)), plan(source, *ir::grids(source)[0], target()) {}

  static const Target& target() { return find_target("baseline"); }
  std::vector<const ir::Op*> all(ir::OpKind kind) const {
    std::vector<const ir::Op*> found;
    ir::walk(plan.oriented.program.body, [&](const ir::Op& op) {
      if (op.kind == kind) found.push_back(&op);
    });
    return found;
  }
  const ir::Op& only(ir::OpKind kind) const {
    EXPECT_EQ(all(kind).size(), 1) << name_of(kind);
    return *all(kind).at(0);
  }
  bool is_outside_loops(const ir::Op& op) const {
    return std::ranges::any_of(plan.oriented.program.body.ops, [&](const ir::Op& other) { return &other == &op; });
  }

  ir::Program source;
  GridPlan plan;
};

// The example of orient.h.
constexpr std::string_view kPeaks =
    R"(program p(%q: array<float32, ?x32, unit_axis=1>, %k: array<float32, ?x32, unit_axis=1>,
                                                 %out: array<float32, ?, writable, unit_axis=0>, %n: int32) {
  grid %n (%i: int32) {
    %zero: int32 = constant {value=0}
    %queries: float32[64x32] = load %q, %i, %zero, %n, %n {row_axis=0, col_axis=1}
    %start: float32[64x1] = load %out, %i, %n, %n {row_axis=0}
    %peaks: float32[64x1] = for %zero, %n, %start (%step: int32, %so_far: float32[64x1]) {
      %keys: float32[64x32] = load %k, %step, %zero, %n, %n {row_axis=0, col_axis=1}
      %scores: float32[64x64] = dot %queries, %keys {transpose_b}
      %peak: float32[64x1] = reduce %scores {axis=1, reduction=max}
      %next: float32[64x1] = max %so_far, %peak
      yield %next
    }
    store %out, %i, %n, %n, %peaks {row_axis=0}
  }
})";

TEST(CpuStage, OrientTransposesToPackOnceAndReduceLaneByLane) {
  const Planned planned(kPeaks);
  EXPECT_TRUE(planned.plan.oriented.transposed);
  EXPECT_EQ(planned.only(Reduce).attributes.axis, 0);
  EXPECT_TRUE(planned.only(Pack).attributes.transpose_a);
  EXPECT_TRUE(planned.is_outside_loops(planned.only(Pack)));
  EXPECT_EQ(planned.only(Dot).operands[1], planned.only(Pack).result());
}

// The scores are best transposed. The sums are too if each of many steps would pack the values, but not for two steps.
TEST(CpuStage, OrientTurnsTheTilesAroundEachDotByThemselves) {
  for (const std::string steps : {"%n", "%two"}) {
    const Planned planned(
        R"(program p(%x: array<float32, ?x32, unit_axis=1>, %y: array<float32, ?x32, writable, unit_axis=1>, %n: int32) {
  grid %n (%i: int32) {
    %zero: int32 = constant {value=0}
    %two: int32 = constant {value=2}
    %nothing: float32 = constant {value=0}
    %queries: float32[64x32] = load %x, %i, %zero, %n, %n {row_axis=0, col_axis=1}
    %start: float32[64x32] = broadcast %nothing
    %sums: float32[64x32] = for %zero, )" +
        steps + R"(, %start (%step: int32, %so_far: float32[64x32]) {
      %keys: float32[64x32] = load %x, %step, %zero, %n, %n {row_axis=0, col_axis=1}
      %scores: float32[64x64] = dot %queries, %keys {transpose_b}
      %peak: float32[64x1] = reduce %scores {axis=1, reduction=max}
      %weights: float32[64x64] = sub %scores, %peak
      %values: float32[64x32] = load %x, %step, %two, %n, %n {row_axis=0, col_axis=1}
      %next: float32[64x32] = dot %weights, %values, %so_far
      yield %next
    }
    store %y, %i, %zero, %n, %n, %sums {row_axis=0, col_axis=1}
  }
})");
    const std::set<ir::Value>& transposed = planned.plan.oriented.transposed_dots;
    EXPECT_TRUE(transposed.contains(planned.all(Dot)[0]->result()));
    EXPECT_EQ(transposed.contains(planned.all(Dot)[1]->result()), steps == "%n");
    EXPECT_EQ(planned.plan.fusion.optional_packs.size(), steps == "%n" ? 0 : 1);
  }
}

TEST(CpuStage, BuffersMakeTheCopiesOfACarriedTileFree) {
  const Planned planned(kPeaks);
  const std::vector<int64_t>& offsets = planned.plan.buffers.offsets;
  ASSERT_EQ(planned.all(Copy).size(), 4);
  for (const ir::Op* copy : planned.all(Copy))
    EXPECT_EQ(offsets[copy->result().id], offsets[planned.only(For).result().id]);
  EXPECT_NE(offsets[planned.only(Dot).result().id], offsets[planned.only(For).result().id]);
}

TEST(CpuStage, ADotPrefetchesTheLoadInItsLoop) {
  const Planned planned(kPeaks);
  const ir::Op& dot = planned.only(Dot);
  ASSERT_TRUE(planned.plan.prefetches.of_steps.contains(&dot));
  const auto is_of_keys = [&](const WatchedLoad& watched) {
    return watched.load->results == std::vector{dot.operands[0]};
  };
  EXPECT_TRUE(std::ranges::any_of(planned.plan.prefetches.of_steps.at(&dot), is_of_keys));
}

std::string centring(int width) {
  const std::string row = "float32[1x" + std::to_string(width) + "]";
  return R"(program p(%x: array<float32, ?x?, unit_axis=1>, %y: array<float32, ?x?, writable, unit_axis=1>, %n: int32, %mean: float32) {
  grid %n (%i: int32) {
    %row: )" +
         row + R"( = load %x, %i, %n, %n, %n {row_axis=0, col_axis=1}
    %centred: )" +
         row + R"( = sub %row, %mean
    %squares: )" +
         row + R"( = mul %centred, %centred
    %total: float32[1x1] = reduce %squares {axis=1, reduction=sum}
    %scaled: )" +
         row + R"( = div %centred, %total
    store %y, %i, %n, %n, %n, %scaled {row_axis=0, col_axis=1}
  }
})";
}

TEST(CpuStage, FusionKeepsInMemoryOnlyWhatHasSeveralReaders) {
  const Planned planned(centring(16));
  const std::vector<bool>& in_memory = planned.plan.fusion.in_memory;
  EXPECT_TRUE(in_memory[planned.only(Sub).result().id]);
  EXPECT_FALSE(in_memory[planned.only(Mul).result().id]);
  EXPECT_THAT(planned.plan.fusion.steps.back().ops(), ::testing::ElementsAre(&planned.only(Div), &planned.only(Store)));
}

TEST(CpuStage, ALargeCheapTileIsComputedAgainForEachReader) {
  const Planned planned(centring(8192));
  EXPECT_GE(planned.all(Sub).size(), 2);
  for (const ir::Op* centred : planned.all(Sub)) EXPECT_FALSE(planned.plan.fusion.in_memory[centred->result().id]);
}

TEST(CpuStage, DemandStopsALargeDotAtTheArraysEnds) {
  const Planned planned(
      R"(program p(%a: array<float32, ?x?, unit_axis=1>, %c: array<float32, ?x?, writable, unit_axis=1>, %n: int32) {
  grid %n (%i: int32) {
    %side: int32 = constant {value=128}
    %left: float32[128x128] = load %a, %i, %n, %side, %side {row_axis=0, col_axis=1}
    %right: float32[128x128] = load %a, %n, %i, %side, %side {row_axis=0, col_axis=1}
    %product: float32[128x128] = dot %left, %right
    store %c, %i, %i, %side, %side, %product {row_axis=0, col_axis=1}
  }
})");
  const int product = planned.only(Dot).result().id;
  for (const Demand& side : planned.plan.demands.of_tiles[product]) {
    ASSERT_EQ(side.edges.size(), 1);
    EXPECT_THAT(side.edges.begin()->bounds,
                ::testing::ElementsAre(::testing::Field(&Bound::end, planned.source.body.arguments[1])));
  }
  EXPECT_EQ(planned.plan.demands.depths[product].size(), 2);
}

// As the language writes a product of x, which is cut at n, and rows of v that end at `valid`.
std::string filled_product(const std::string& valid) {
  return R"(program p(%x: array<float32, ?x64, unit_axis=1>, %y: array<float32, ?x64, writable, unit_axis=1>, %n: int32, %m: int32) {
  grid %n (%i: int32) {
    %zero: int32 = constant {value=0}
    %side: int32 = constant {value=64}
    %nothing: float32 = constant {value=0}
    %given: float32[64x64] = load %x, %i, %zero, %side, %side {row_axis=0, col_axis=1}
    %weights: float32[64x64] = exp2 %given
    %is_short: bool = lt %n, %side
    %filled: float32[64x64] = if %is_short {
      %position: int32[1x64] = iota {axis=1}
      %is_live: bool[1x64] = lt %position, %n
      %chosen: float32[64x64] = select %is_live, %weights, %nothing
      yield %chosen
    } else {
      yield %weights
    }
    %v: float32[64x64] = load %x, %m, %zero, )" +
         valid + R"(, %side {row_axis=0, col_axis=1}
    %sums: float32[64x64] = dot %filled, %v
    %total: float32[64x1] = reduce %filled {axis=1, reduction=sum}
    %means: float32[64x64] = div %sums, %total
    store %y, %i, %zero, %m, %side, %means {row_axis=0, col_axis=1}
  }
})";
}

TEST(CpuStage, ReadersThatStopAtAFillMakeItNeedless) {
  const Planned planned(filled_product("%n"));
  const Edges at_n = {Edge{{Bound{planned.source.body.arguments[2]}}}};
  EXPECT_THAT(planned.all(If), ::testing::IsEmpty());
  EXPECT_EQ(planned.plan.demands.depths[planned.only(Dot).result().id], at_n);
  EXPECT_EQ(planned.plan.demands.depths[planned.only(Reduce).result().id], at_n);
  const int keys = planned.only(Reduce).attributes.axis;
  EXPECT_EQ(planned.plan.demands.of_op(planned.only(Exp2), keys), at_n);
  EXPECT_FALSE(planned.plan.demands.of_op(planned.only(Exp2), 1 - keys).empty());
}

// Its zeros may meet a NaN.
TEST(CpuStage, AFillStaysIfTheOtherOperandMayGoFurther) {
  const Planned planned(filled_product("%side"));
  EXPECT_EQ(planned.all(If).size(), 1);
  EXPECT_EQ(planned.plan.demands.depths[planned.only(Dot).result().id].size(), 2);
}

TEST(CpuStage, TheOrientedGridIsVerified) {
  const Planned planned(kPeaks);
  const auto verify_with = [&](ir::OpKind kind, const std::function<void(ir::Op&)>& edit) {
    ir::Program program = planned.plan.oriented.program;
    ir::walk_mutable(program.body, [&](ir::Op& op) {
      if (op.kind == kind) edit(op);
    });
    verify_oriented(program, Planned::target());
  };
  EXPECT_REFUSED(InternalError, "not a copy", verify_with(Copy, [](ir::Op& op) { op.kind = Cast; }));
  EXPECT_REFUSED(InternalError, "expanded", verify_with(Pack, [](ir::Op& op) { op.kind = Reshape; }));
  EXPECT_REFUSED(InternalError, "reads a packed tile",
                 verify_with(Dot, [](ir::Op& op) { op.operands[0] = op.operands[1]; }));
  EXPECT_REFUSED(InternalError, "wrong shape", verify_with(Dot, [](ir::Op& op) { op.operands[1] = op.operands[0]; }));
  EXPECT_REFUSED(InternalError, "across memory",
                 verify_with(Load, [](ir::Op& op) { std::swap(op.attributes.row_axis, op.attributes.col_axis); }));
}

}  // namespace
}  // namespace zellige::cpu::stages_test
