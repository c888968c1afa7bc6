// Without a producer, the threads that compute start a loop's loads ahead themselves, by cp.async.
//
// They stop at a few points of the body to await their copies and meet at a barrier. That shows each the others'
// copies, and frees the stages that have been read, so the next copies start right after it. With two or more stages
// there is one stop. With one, each tile that is needed after another has been read gets a stop of its own:
//
//   copy a[0]
//   for i { await a[i]; barrier; copy b[i];      c = dot(x, a[i], c)
//           await b[i]; barrier; copy a[i + 1];  d = dot(y, b[i], d) }
//
// A tile that is in use from the first stop to the last needs a second stage.
//
// A cursor finds where its loads read, with its own copy of the loop's scalar arithmetic. It moves on as soon as it has
// started their copies, so what it reads from a list or a page table has an iteration in which to arrive.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/emitter.h"

namespace zellige::cuda {

class Pipeline {
 public:
  // Allocates the stages, so it comes before the body is lowered.
  Pipeline(Emitter& emitter, const ir::Op& loop);

  // Emits what precedes the loop, and puts stops and copies in place of the body's takes.
  void weave(low::Block& body);

 private:
  struct Cursor {
    std::string name;
    int stop = 0;  // at which it starts its copies
    int lead = 0, stages = 1;
    std::vector<const ir::Op*> loads;
    std::vector<int> awaited_at;  // the stop of each load
  };

  void plan(const low::Block& body);
  void start();
  void stop(int number);
  void refill(int stop);
  std::optional<size_t> head_start(const low::Block& body) const;
  void rotate(const Cursor& cursor);
  void declare(const Cursor& cursor);
  void advance(const Cursor& cursor);
  void issue(const Cursor& cursor);
  bool commits_at(int stop) const;
  int groups_in_flight(int stop) const;
  low::Buffer& buffer_of(const ir::Op* load) const;

  Emitter& emitter_;
  const ir::Op& loop_;
  std::vector<const ir::Op*> loads_;
  std::vector<size_t> stops_;  // the statement of the body that each precedes
  std::vector<Cursor> cursors_;
};

}  // namespace zellige::cuda
