// A dot leaves memory idle, so it fetches into the cache the tiles that the loads before it will read next time. In a
// grid with no dot, the passes that are made over a loaded tile share that work.
//
// That is a guess: each such load remembers the last distance that it moved twice in a row, in a loop or from one index
// of the grid to the next. A wrong guess only wastes bandwidth, since a prefetch never faults.
// A load through pages needs no guess: its indices are worked out for the next trip of its loops, and looked up.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "backend/cpu/buffers.h"
#include "backend/cpu/builder.h"

namespace zellige::cpu {

class Context;

struct WatchedLoad {
  const ir::Op* load = nullptr;
  int64_t history = 0;        // an offset in the arena
  int share = 0, shares = 1;  // which part of each row to fetch; the first part makes the guess
};

struct Prefetches {
  std::map<const ir::Op*, std::vector<WatchedLoad>> of_steps;  // the loads that each step fetches for
  std::map<const ir::Op*, int64_t> gathers;  // those that take whole rows fetch for themselves; each has a history
};

// Adds room for the histories to `buffers`.
Prefetches plan_prefetches(const ir::Program& program, const Fusion& fusion, Buffers& buffers);

// Where a load that is now at `corner` will be next.
Expr guess_next(Expr corner, Expr history);
// The same for any part of it, once that has been asked.
Expr guess_from_last(Expr address, Expr history);

// Spreads one tile over the inner loops of a dot, which run `passes` times with `trips` trips each. A trip fetches a
// cache line of one row, and the next trip that of the next row.
class DotPrefetcher {
 public:
  DotPrefetcher(const Context& context, const WatchedLoad& watched, int passes, int trips);

  // Where the pass starts. It walks from each of these, by `pitch` a trip.
  Exprs starts(Expr pass) const;
  Expr pitch() const { return pitch_; }

 private:
  Expr corner_, pitch_;
  int trips_;
  int lines_;   // in a row
  int strips_;  // of one line by `trips_` rows
  int strips_per_pass_;
};

// Spreads one tile over the passes of a dot, a few whole rows at the start of each. In row_prefetch.cpp.
class RowPrefetcher {
 public:
  RowPrefetcher(const Context& context, const WatchedLoad& watched, int passes);
  void emit(Expr pass) const;
  Expr start_of(Expr row) const { return address_of_(row); }  // for a dot that fetches the rows itself

 private:
  std::function<Expr(Expr row)> address_of_;
  int rows_, rows_in_pass_;
  int lines_;  // in a row
};

// For a loop nest over the shape of the tile.
class NestPrefetcher {
 public:
  NestPrefetcher(const Context& context, const WatchedLoad& watched);
  void emit(Expr row, Expr col, int cols) const;  // on a trip over so many columns

 private:
  Expr corner_, pitch_;
  int element_bytes_, shares_;
};

}  // namespace zellige::cpu
