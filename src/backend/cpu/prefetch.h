// A dot leaves memory idle, so it fetches into the cache the tiles that the loads before it will read next time, and
// those that the loads and stores around its loop will touch. In a grid with no dot, the passes that are made over a
// loaded tile share that work.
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
  bool is_outside = false;    // of the dot's loop. Then it may be a store too
};

struct Prefetches {
  std::map<const ir::Op*, std::vector<WatchedLoad>> of_steps;  // the loads that each step fetches for
  std::map<const ir::Op*, int64_t> gathers;  // those that take whole rows fetch for themselves; each has a history
  std::map<const ir::Op*, int64_t> outside;  // the histories of the accesses that leave their guesses
};

// Adds room for the histories to `buffers`.
Prefetches plan_prefetches(const ir::Program& program, const Fusion& fusion, Buffers& buffers);

// Where a load that is now at `corner` will be next.
Expr guess_next(Expr corner, Expr history);
// The same for any part of it, once that has been asked.
Expr guess_from_last(Expr address, Expr history);

// After a load or a store, leaves its guess for the dot that fetches for it from an inner loop, if there is one.
void leave_guess(const Context& context, const ir::Op& access);

// Spreads the live rows of one tile over the inner loops of a dot, which run up to `passes` times with up to
// `most_trips` each. A trip fetches one cache line, and the next trip the one below it, or the one after it if the rows
// lie end to end.
class DotPrefetcher {
 public:
  DotPrefetcher(const Context& context, const WatchedLoad& watched, int passes, int most_trips, Expr trips);

  struct Strip {
    Expr start, step;
  };
  void add_strips(Expr pass, std::vector<Strip>& strips) const;

 private:
  Expr corner_, end_;       // the second counts from the first
  Expr step_;               // from trip to trip
  Expr to_line_, to_band_;  // from strip to strip
  int lines_;               // in a row, and so strips in a band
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
