// A dot starts where it is written and is awaited as late as is safe:
//
//   - before anything but another dot touches its accumulator, or overwrites its left operand's registers;
//   - before its ring comes round to a stage that it still reads, which the producer could then never fill;
//   - before a loop or a branch that starts dots or handles buffers, and at the end of its own block.
//
// wgmma retires in order, so a wait names how many of the youngest may stay in flight. The one exception to the last
// rule is a dot that only accumulates, in `for k { a = load; b = load; c = dot(a, b, c) }`. It stays in flight into the
// next iteration and is awaited just after its own next start, so the tensor cores never run dry:
//
//   for k { take a; take b; start c; await all but 1; if not first { release the a and b before } }
//   await all; if any iteration ran { release a and b }
#include <algorithm>

#include "backend/cuda/low.h"

namespace zellige::cuda::low {
namespace {

using Kind = Statement::Kind;
using Guard = Statement::Guard;

struct Flight {
  const Statement* dot = nullptr;
  Block releases;  // that wait for it

  int accumulator() const { return *dot->effects.variables.writes.begin(); }
};

bool is_busy(const Statement& nest) {
  bool busy = false;
  for (const Block& block : nest.blocks) {
    walk(block, [&](const Statement& s) {
      busy |= s.kind == Kind::StartDot || s.kind == Kind::Take || s.kind == Kind::Release;
    });
  }
  return busy;
}

bool touches(const Statement& statement, int variable) {
  return statement.effects.variables.reads.contains(variable) || statement.effects.variables.writes.contains(variable);
}

// One pass over one block, whose nested blocks are done already.
class Timeline {
 public:
  Timeline(const Kernel& kernel, std::vector<Flight> flights) : kernel_(kernel), flights_(std::move(flights)) {}

  void run(const Block& block) {
    for (const Statement& statement : block) {
      if (statement.kind == Kind::Release && postpone(statement)) continue;
      const bool busy = is_busy(statement);
      retire_through([&](const Flight& flight) { return busy || conflicts(flight, statement); }, &statement);
      out_.push_back(statement);
      if (statement.kind == Kind::Take) age_stages(statement);
      if (statement.kind != Kind::StartDot) continue;
      flights_.push_back({&statement, {}});
      retire_through([&](const Flight& flight) { return flight.dot == &statement && &flight != &flights_.back(); });
    }
  }

  // Awaits the youngest dot that `must_end` holds for, and so all the older ones.
  template <class Predicate>
  void retire_through(Predicate must_end, const Statement* before = nullptr) {
    const auto end = std::find_if(flights_.rbegin(), flights_.rend(), must_end).base();
    if (end == flights_.begin()) return;
    const std::vector<Flight> retired(flights_.begin(), end);
    flights_.erase(flights_.begin(), end);
    Statement wait{.kind = Kind::AwaitDots, .count = static_cast<int>(flights_.size())};
    for (const Flight& flight : retired) {
      wait.effects.variables.writes.insert(flight.accumulator());
      // Or the compiler would compute the new operand early, into registers of its own.
      if (before && overwrites_operand(flight, *before) && before->kind == Kind::Compute) {
        wait.effects.variables.writes.insert(before->effects.variables.reads.begin(),
                                             before->effects.variables.reads.end());
      }
    }
    for (const Flight& flight : flights_) {
      std::erase_if(wait.effects.variables.writes, [&](int variable) { return touches(*flight.dot, variable); });
    }
    if (kernel_.has_producer() && follows_arithmetic()) out_.push_back({.kind = Kind::KeepOrder});
    out_.push_back(std::move(wait));
    for (const Flight& flight : retired) out_.insert(out_.end(), flight.releases.begin(), flight.releases.end());
  }

  void retire_all() {
    retire_through([](const Flight&) { return true; });
  }

  const std::vector<Flight>& flights() const { return flights_; }
  Block finish() { return std::move(out_); }

 private:
  int ring_of(const Statement& statement) const { return kernel_.buffers[statement.buffer].ring; }

  // Whether the threads have computed a tile since the last dot started or was awaited.
  bool follows_arithmetic() const {
    const auto last = std::find_if(out_.rbegin(), out_.rend(),
                                   [](const Statement& s) { return !s.effects.variables.writes.empty(); });
    return last != out_.rend() && last->kind == Kind::Compute && !last->effects.variables.reads.empty();
  }

  static bool overwrites_operand(const Flight& flight, const Statement& statement) {
    return std::ranges::any_of(flight.dot->effects.variables.reads,
                               [&](int operand) { return statement.effects.variables.writes.contains(operand); });
  }

  bool conflicts(const Flight& flight, const Statement& statement) const {
    if (statement.kind == Kind::StartDot) return false;
    if (statement.kind != Kind::Take)
      return touches(statement, flight.accumulator()) || overwrites_operand(flight, statement);
    return std::ranges::any_of(flight.releases, [&](const Statement& release) {
      return ring_of(release) == ring_of(statement) && release.count + 1 >= kernel_.rings[ring_of(release)].stages;
    });
  }

  bool postpone(const Statement& release) {
    const auto reader = std::find_if(flights_.rbegin(), flights_.rend(), [&](const Flight& flight) {
      return flight.dot->effects.buffers.reads.contains(release.buffer);
    });
    if (reader == flights_.rend()) return false;
    reader->releases.push_back(release);
    return true;
  }

  void age_stages(const Statement& take) {
    for (Flight& flight : flights_) {
      for (Statement& release : flight.releases) release.count += ring_of(release) == ring_of(take);
    }
  }

  const Kernel& kernel_;
  std::vector<Flight> flights_;
  Block out_;
};

std::vector<Flight> guarded(std::vector<Flight> flights, Guard guard, const std::string& condition) {
  for (Flight& flight : flights) {
    for (Statement& release : flight.releases) {
      release.guard = guard;
      release.condition = condition;
    }
  }
  return flights;
}

class WaitPlacer {
 public:
  explicit WaitPlacer(const Kernel& kernel) : kernel_(kernel) {}

  void place(Block& block) const {
    place_nested(block);
    Timeline timeline(kernel_, {});
    timeline.run(block);
    timeline.retire_all();
    block = timeline.finish();
  }

 private:
  void place_nested(Block& block) const {
    for (size_t i = 0; i < block.size(); ++i) {
      if (block[i].kind == Kind::For) {
        const Block after = place_in_loop(block[i]);
        block.insert(block.begin() + i + 1, after.begin(), after.end());
      } else {
        for (Block& arm : block[i].blocks) place(arm);
      }
    }
  }

  bool can_outlast_iteration(const Flight& flight, const Statement& loop) const {
    return loop.carried.contains(flight.accumulator()) && flight.dot->effects.variables.reads.empty() &&
           std::ranges::all_of(flight.releases,
                               [&](const Statement& r) { return kernel_.buffers[r.buffer].ring != kNone; }) &&
           std::ranges::all_of(loop.blocks[0], [&](const Statement& s) {
             return s.kind == Kind::StartDot || !touches(s, flight.accumulator());
           });
  }

  // Returns what must follow the loop.
  Block place_in_loop(Statement& loop) const {
    Block& body = loop.blocks[0];
    place_nested(body);
    const auto iterate = [&](std::vector<Flight> flights) {
      Timeline timeline(kernel_, std::move(flights));
      timeline.run(body);
      timeline.retire_through([&](const Flight& flight) { return !can_outlast_iteration(flight, loop); });
      return timeline;
    };
    const std::vector<Flight> lasting = iterate({}).flights();
    Timeline steady = iterate(guarded(lasting, Guard::AfterFirstIteration, loop.not_first));
    Timeline after(kernel_, guarded(lasting, Guard::AfterAnyIteration, loop.not_empty));
    after.retire_all();
    body = steady.finish();
    return after.finish();
  }

  const Kernel& kernel_;
};

// Groups land in order. Those that nested blocks commit are not counted, which can only make a wait longer.
void await_copies(Block& block) {
  std::vector<int> groups;  // the buffer of each in flight, oldest first
  for (size_t i = 0; i < block.size(); ++i) {
    for (Block& nested : block[i].blocks) await_copies(nested);
    if (block[i].kind == Kind::StartCopies) groups.insert(groups.end(), block[i].count, block[i].buffer);
    const auto is_read = [&](int buffer) { return block[i].effects.buffers.reads.contains(buffer); };
    const auto end = std::find_if(groups.rbegin(), groups.rend(), is_read).base();
    if (end == groups.begin()) continue;
    Statement wait{.kind = Kind::AwaitCopies, .count = static_cast<int>(groups.end() - end)};
    wait.effects.buffers.writes = {groups.begin(), end};
    wait.effects.buffers.writes.erase(kNone);
    groups.erase(groups.begin(), end);
    block.insert(block.begin() + i++, std::move(wait));
  }
}

}  // namespace

void place_waits(Kernel& kernel) { WaitPlacer(kernel).place(kernel.consumer.body); }

void place_copy_waits(Kernel& kernel) { await_copies(kernel.consumer.body); }

}  // namespace zellige::cuda::low
