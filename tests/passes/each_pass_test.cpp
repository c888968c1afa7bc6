// Each pass by itself, on a small program that shows what it is for.
#include <gmock/gmock.h>

#include "ir/text.h"
#include "passes/batch.h"
#include "passes/passes.h"
#include "passes/sink_loads.h"
#include "passes/views.h"
#include "zellige/support.h"

namespace zellige::passes::each_pass_test {
namespace {

// Values may have any names in both texts.
void expect_rewrite(const std::function<ir::Program(const ir::Program&)>& pass, std::string_view before,
                    std::string_view after) {
  const ir::Program given = ir::parse(before);
  ASSERT_EQ(ir::print(remove_dead_code(given)), ir::print(given)) << "so that the pass alone makes the difference";
  EXPECT_EQ(ir::print(remove_dead_code(pass(given))), ir::print(ir::parse(after)));
}

TEST(Pass, RemoveDeadCodeDropsOpsAndCarriedValues) {
  const ir::Program before = ir::parse(R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      %unread: int32 = gather %out, %i
      %kept: int32, %lost: int32 = for %i, %n, %i, %unread (%k: int32, %sum: int32, %product: int32) {
        %more: int32 = add %sum, %k
        %times: int32 = mul %product, %k
        yield %more, %times
      }
      scatter %out, %i, %kept, %c
    }
  })");
  const ir::Program after = ir::parse(R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      %kept: int32 = for %i, %n, %i (%k: int32, %sum: int32) {
        %more: int32 = add %sum, %k
        yield %more
      }
      scatter %out, %i, %kept, %c
    }
  })");
  EXPECT_EQ(ir::print(remove_dead_code(before)), ir::print(after));
}

TEST(Pass, RemoveDeadCodeDropsScratchThatIsOnlyWritten) {
  const auto with = [](std::string_view unread, std::string_view filling) {
    return ir::parse(concat(R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
      grid %n (%i: int32) {
        %read: array<int32, 4, writable, unit_axis=0> = scratch
        %end: int32 = add %i, %n
        )",
                            unread, R"(
        for %i, %end (%k: int32) {
          scatter %read, %i, %k, %c
          )",
                            filling, R"(
        }
        %last: int32 = gather %read, %i
        scatter %out, %i, %last, %c
      }
    })"));
  };
  const ir::Program before =
      with("%unread: array<int32, 4, writable, unit_axis=0> = scratch", "scatter %unread, %i, %k, %c");
  EXPECT_EQ(ir::print(remove_dead_code(before)), ir::print(with("", "")));
}

TEST(Pass, ExpandWritesAScanAsShiftedLoads) {
  expect_rewrite(expand, R"(program p(%out: array<int32, 4, writable>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      %x: int32[1x2] = iota {axis=1}
      %sums: int32[1x2] = scan %x {axis=1}
      scatter %out, %x, %sums, %c
    }
  })",
                 R"(program p(%out: array<int32, 4, writable>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      %x: int32[1x2] = iota {axis=1}
      %room: array<int32, 1x2, writable, unit_axis=1> = scratch
      %top: int32 = constant {value=0}
      %left: int32 = constant {value=0}
      %rows: int32 = constant {value=1}
      %cols: int32 = constant {value=2}
      store %room, %top, %left, %rows, %cols, %x {row_axis=0, col_axis=1}
      %row: int32 = constant {value=0}
      %back: int32 = constant {value=-1}
      %one: int32 = constant {value=1}
      %two: int32 = constant {value=2}
      %earlier: int32[1x2] = load %room, %row, %back, %one, %two {row_axis=0, col_axis=1}
      %sums: int32[1x2] = add %earlier, %x
      scatter %out, %x, %sums, %c
    }
  })");
}

TEST(Pass, SimplifyFoldsConstantsAndWhatRangesDecide) {
  expect_rewrite(simplify, R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      %two: int32 = constant {value=2}
      %three: int32 = constant {value=3}
      %six: int32 = mul %two, %three
      %phase: int32 = mod %i, %six
      %is_small: bool = lt %phase, %six
      %value: int32 = select %is_small, %phase, %n
      scatter %out, %i, %value, %c
    }
  })",
                 R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      %six: int32 = constant {value=6}
      %phase: int32 = rem %i, %six
      scatter %out, %i, %phase, %c
    }
  })");
}

TEST(Pass, SimplifyTurnsATransposedOperandIntoAFlag) {
  expect_rewrite(simplify, R"(program p(%x: array<float32, 8x8, writable>, %n: int32) {
    grid %n (%i: int32) {
      %a: float32[8x8] = load %x, %i, %i, %n, %n {row_axis=0, col_axis=1}
      %b: float32[8x8] = transpose %a
      %c: float32[8x8] = dot %a, %b
      store %x, %i, %i, %n, %n, %c {row_axis=0, col_axis=1}
    }
  })",
                 R"(program p(%x: array<float32, 8x8, writable>, %n: int32) {
    grid %n (%i: int32) {
      %a: float32[8x8] = load %x, %i, %i, %n, %n {row_axis=0, col_axis=1}
      %c: float32[8x8] = dot %a, %a {transpose_b}
      store %x, %i, %i, %n, %n, %c {row_axis=0, col_axis=1}
    }
  })");
}

TEST(Pass, NarrowIntegersLeavesWhatMayOverflow) {
  expect_rewrite(narrow_integers, R"(program p(%out: array<int64, writable>, %n: int32, %c: bool) {
    grid %n (%index: int32) {
      %i: int64 = cast %index
      %fits: int64 = neg %i
      %overflows: int64 = mul %fits, %i
      scatter %out, %overflows, %c
    }
  })",
                 R"(program p(%out: array<int64, writable>, %n: int32, %c: bool) {
    grid %n (%index: int32) {
      %i: int64 = cast %index
      %narrow: int32 = cast %i
      %fits: int32 = neg %narrow
      %wide: int64 = cast %fits
      %overflows: int64 = mul %wide, %i
      scatter %out, %overflows, %c
    }
  })");
}

TEST(Pass, ShareAndHoistComputesAScalarOnceAndOnTheHost) {
  expect_rewrite(share_and_hoist, R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      for %i, %n (%k: int32) {
        %square: int32 = mul %n, %n
        %again: int32 = mul %n, %n
        %own: int32 = add %square, %i
        %place: int32 = add %again, %k
        scatter %out, %place, %own, %c
      }
    }
  })",
                 R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
    %square: int32 = mul %n, %n
    grid %n (%i: int32) {
      %own: int32 = add %square, %i
      for %i, %n (%k: int32) {
        %place: int32 = add %square, %k
        scatter %out, %place, %own, %c
      }
    }
  })");
}

TEST(Pass, SimplifyDropsAStartThatCannotReachTheLowBits) {
  const auto low_bits = [](std::string_view of, std::string_view sum) {
    return std::string(R"(program p(%out: array<int32, ?, writable>, %n: int32, %c: bool) {
      grid %n (%i: int32) {
        %three: int32 = constant {value=3}
        %x: int32[1x8] = iota {axis=1})") +
           std::string(sum) + "\n%low: int32[1x8] = and " + std::string(of) + R"(, %three
        scatter %out, %x, %low, %c
      }
    })";
  };
  const auto in_steps_of = [&](std::string_view step) {
    return low_bits("%sum", "\n%step: int32 = constant {value=" + std::string(step) +
                                "}\n%start: int32 = mul %i, %step\n%sum: int32[1x8] = add %x, %start");
  };
  expect_rewrite(simplify, in_steps_of("12"), low_bits("%x", ""));
  expect_rewrite(simplify, in_steps_of("6"), in_steps_of("6"));
}

// For passes that write much index arithmetic: the ops that touch memory, with the arrays that they name.
std::vector<std::string> accesses_of(const ir::Program& program) {
  const std::vector<const ir::Op*> definitions = ir::definitions(program);
  const std::vector<ir::Value>& parameters = program.body.arguments;
  std::vector<std::string> found;
  ir::walk(program.body, [&](const ir::Op& op) {
    if (!reads_memory(op.kind) && !writes_memory(op.kind)) return;
    const ir::Op* view = definitions[op.operands[0].id];
    const auto number = std::ranges::find(parameters, op.operands[0]) - parameters.begin();
    found.push_back(std::string(name_of(op.kind)) + " " +
                    (view != nullptr ? std::string(name_of(view->kind)) : std::to_string(number)));
  });
  return found;
}

using testing::ElementsAre;

TEST(Pass, GatherPagesRewritesOnlyWhatTheBackEndRefuses) {
  const ir::Program program = ir::parse(
      R"(program p(%pages: array<float32, ?x4x8>, %table: array<int32, ?>, %out: array<float32, ?x8, writable>, %n: int32) {
    grid %n (%i: int32) {
      %tile: float32[8x8] = load_pages %pages, %i, %i, %n, %n, %table {axis=0, row_axis=1, col_axis=2}
      store %out, %i, %i, %n, %n, %tile {row_axis=0, col_axis=1}
    }
  })");
  const auto answering = [](bool takes) { return [takes](const ir::Program&, const ir::Op&) { return takes; }; };
  EXPECT_THAT(accesses_of(gather_pages(program, answering(false))), ElementsAre("gather 1", "gather 0", "store 2"));
  EXPECT_THAT(accesses_of(gather_pages(program, answering(true))), ElementsAre("load_pages 0", "store 2"));
}

constexpr std::string_view kThroughViews =
    R"(program p(%x: array<float32, 8x8>, %out: array<float32, 8x8, writable>, %n: int32) {
  grid %n (%i: int32) {
    %turned: array<float32, 8x8> = view_permute %x {order=1x0}
    %tile: float32[8x8] = load %turned, %i, %n, %n, %n {row_axis=0, col_axis=1}
    %shuffled: array<float32, 8x8, writable> = view_swizzle %out {axis=0, span=32}
    store %shuffled, %i, %i, %n, %n, %tile {row_axis=0, col_axis=1}
  }
})";

TEST(Pass, FoldViewsMovesAnAccessDownWhileItStaysARectangle) {
  const FoldedViews folded = fold_views(ir::parse(kThroughViews));
  EXPECT_THAT(accesses_of(folded.program), ElementsAre("load 0", "store view_swizzle"));
  EXPECT_THAT(ir::print(folded.program), testing::HasSubstr("{row_axis=1, col_axis=0}"));
}

TEST(Pass, GatherViewsTakesTheRest) {
  const ir::Program gathered = remove_dead_code(gather_views(fold_views(ir::parse(kThroughViews)).program));
  EXPECT_THAT(accesses_of(gathered), ElementsAre("load 0", "scatter 1"));
  EXPECT_FALSE(has_views(gathered));
}

// With `between` after the first store.
std::string swap_in_pairs(std::string_view between) {
  return std::string(R"(program p(%x: array<float32, 8, writable>, %n: int32) {
    grid %n (%i: int32) {
      %zero: int64 = constant {value=0}
      %one: int64 = constant {value=1}
      %evens: array<float32, 4, writable> = view_slice %x, %zero {axis=0, step=2}
      %odds: array<float32, 4, writable> = view_slice %x, %one {axis=0, step=2}
      %a: float32[1x4] = load %evens, %i, %n, %n {col_axis=0}
      %b: float32[1x4] = load %odds, %i, %n, %n {col_axis=0}
      store %evens, %i, %n, %n, %b {col_axis=0}
      )") +
         std::string(between) + R"(
      store %odds, %i, %n, %n, %a {col_axis=0}
    }
  })";
}

TEST(Pass, JoinStepsMakesOneAccessOfThoseThatCoverARow) {
  EXPECT_THAT(accesses_of(join_steps(ir::parse(swap_in_pairs(""))).value()), ElementsAre("load 0", "store 0"));
  EXPECT_THAT(accesses_of(join_steps(ir::parse(swap_in_pairs("store %x, %i, %n, %n, %a {col_axis=0}"))).value()),
              ElementsAre("load 0", "store view_slice", "store 0", "store view_slice"));
}

constexpr std::string_view kScale =
    R"(program p(%out: array<float32, ?, writable>, %factor: float32, %n: int32, %c: bool) {
  %doubled: float32 = add %factor, %factor
  grid %n (%i: int32) {
    scatter %out, %i, %doubled, %c
  }
})";

TEST(Pass, LoadParametersSinksTheReadAndItsArithmeticIntoTheGrid) {
  EXPECT_THAT(loadable_parameters(ir::parse(kScale)), ElementsAre(1, 3));
  expect_rewrite([](const ir::Program& program) { return load_parameters(program, {1}); }, kScale,
                 R"(program p(%out: array<float32, ?, writable>, %factor: array<float32>, %n: int32, %c: bool) {
    grid %n (%i: int32) {
      %read: float32 = gather %factor
      %doubled: float32 = add %read, %read
      scatter %out, %i, %doubled, %c
    }
  })");
}

TEST(Pass, BatchAddsAnAxisAndKeepsOneGrid) {
  const ir::Program batched = batch(ir::parse(kScale), 1, {1, 0, 0, 0});
  const std::vector<ir::Value>& parameters = batched.body.arguments;
  ASSERT_EQ(parameters.size(), 5);
  EXPECT_EQ(ir::print(batched.type(parameters[0])), "array<float32, ?x?, writable>");
  ASSERT_EQ(ir::grids(batched).size(), 1);
  const ir::Op* count = ir::definitions(batched)[ir::grids(batched)[0]->operands[0].id];
  ASSERT_NE(count, nullptr);
  EXPECT_EQ(count->kind, ir::OpKind::Mul);
}

}  // namespace
}  // namespace zellige::passes::each_pass_test
