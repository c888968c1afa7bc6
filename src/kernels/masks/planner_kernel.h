#pragma once

#include <optional>
#include <vector>

#include "masks/visits.h"
#include "zellige/function.h"
#include "zellige/kernel.h"

namespace zellige::masking {

// What a launch does with each row: write its visits, count them, or count those that bounds alone leave possible.
enum class Job : uint8_t { List, Count, Bound };
enum PlaceField : uint8_t { kPlaceOfVisits, kPlaceOfTiles, kPlaceFields };
// Brief compiles quickly. Long can count rows, and takes the arrays of `summarise_tables` after the mask's captures.
enum class Effort : uint8_t { Brief, Optimised, Long };

// The kernel that finds the visits of n rows, counted through all samples and heads. Its named parameters are:
//
//   rows [n, kRowFields], starts, tiles, bits    as in visits.h. Tiles are not shared
//   first_row, span        the n are spread evenly over that many rows
//   widest                 from `widest_step`
//   heads, outer_len, inner_len, q_offset
//   sequences              if it `is_packed`: the rows of each head (sequences.h). The lengths are then the longest
//
// Each row has room for every inner block, so rows need nothing from each other. For Effort::Long there are also:
//
//   job, is_counted        counted rows have only the room that `places` gives them. Counting needs is_counted too
//   places [n + 1, 2]      where each row's visits and tiles start. Counting writes the room that row r needs at r + 1
//   every_block            where `starts` lists every block in turn, each as partly masked. A row that outgrows its
//                          room takes, from that list, all from its first visit to its last
Kernel planner_kernel(const lang::Function& mask, BlockShape shape, std::optional<DType> offset_dtype, Effort effort,
                      bool is_packed);

int64_t widest_step(int64_t inner_blocks);

// In a kernel that walks along rows of this shape. For Effort::Long it declares the parameters of the summaries.
lang::RangeFunction bounds_of(const lang::Captures& mask, BlockShape shape, Effort effort);
// The mask's tables are on `device`. It gives none if the mask needs none.
std::vector<Array> summarise_tables(const lang::Function& mask, BlockShape shape, Device device, const Stream& stream);

// Takes (places, starts, tiles, pool). It turns the counts of visits into places among the first `pool`, and writes the
// list of every block after those.
Kernel placing_kernel(int inner);

}  // namespace zellige::masking
