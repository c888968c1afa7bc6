// How a shuffle's elements get to the threads that are to hold them. Its tiles and its result share one distribution,
// so an element stays in its line, and only the slot and the thread along the axis can change. With 4 threads to a row:
//
//   tile      thread 0: a b    1: c d    2: e f    3: g h
//   t[i ^ 1]            b a       d c       f e       h g      within each thread
//   t[::2]              a c       e g                          slot 0 of another lane, both times: two warp shuffles
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/facts.h"

namespace zellige::cuda {

struct ShuffleRoute {
  struct Origin {
    int tile = 0, slot = 0;
    bool crosses_lanes = true;
  };
  struct Slot {
    std::vector<Origin> origins;  // from which some thread fills it
    bool may_be_zero = false;
  };

  ShuffleRoute(const Facts& facts, const ir::Op& shuffle, const Distribution& distribution);

  bool is_in_registers() const { return why_shared.empty(); }
  int warp_shuffles() const;  // for each of a thread's lines

  std::vector<Slot> slots;  // of the result, along the axis
  std::string why_shared;
};

}  // namespace zellige::cuda
