#include "backend/cpu/buffers.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "backend/cpu/layout.h"
#include "backend/cpu/orient.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;
using ValueSet = std::set<Value>;

constexpr size_t kMaxLiveTiles = 4096;  // their conflicts grow as the square

class Allocator {
 public:
  Allocator(const ir::Program& program, const Fusion& fusion, const Target& target)
      : program_(program), fusion_(fusion), target_(target), leader_(program.types.size()), conflicts_(leader_.size()) {
    std::iota(leader_.begin(), leader_.end(), 0);
  }

  Buffers run() && {
    ValueSet live;
    scan(fusion_.steps, live);
    for (const auto& [a, b] : carried_) ZL_ASSERT(try_to_share(a, b), "carried tiles conflict");
    std::ranges::stable_sort(wishes_, std::greater(), &Wish::priority);
    for (const Wish& wish : wishes_) try_to_share(wish.a, wish.b);
    return place();
  }

 private:
  struct Wish {
    Value a, b;
    std::pair<bool, int> priority;  // copies first, and the deepest first
  };

  Layout layout_of(Value value) const { return {program_.type(value), target_}; }

  int leader_of(int id) {
    while (leader_[id] != id) id = leader_[id] = leader_[leader_[id]];
    return id;
  }

  bool try_to_share(Value first, Value second) {
    int a = leader_of(first.id), b = leader_of(second.id);
    if (a == b) return true;
    if (conflicts_[a].size() < conflicts_[b].size()) std::swap(a, b);
    if (layout_of(first) != layout_of(second)) return false;
    if (std::ranges::any_of(conflicts_[b], [&](int other) { return leader_of(other) == a; })) return false;
    leader_[b] = a;
    conflicts_[a].insert(conflicts_[a].end(), conflicts_[b].begin(), conflicts_[b].end());
    return true;
  }

  void conflict(Value written, Value needed) {
    if (written == needed || layout_of(written) != layout_of(needed)) return;
    conflicts_[written.id].push_back(needed.id);
    conflicts_[needed.id].push_back(written.id);
  }

  void read(const std::vector<Value>& values, ValueSet& live) const {
    for (const Value value : values) {
      if (const Value source = fusion_.source_of(value); fusion_.in_memory[source.id]) live.insert(source);
    }
  }

  void write(const std::vector<Value>& values, ValueSet& live) {
    read(values, live);
    if (live.size() > kMaxLiveTiles) {
      fail<CompileError>("kernel ", program_.name, " needs more than ", kMaxLiveTiles,
                         " tiles at once, the limit on a CPU; use a loop, or fewer and larger tiles");
    }
    for (const Value value : values) {
      if (!fusion_.in_memory[value.id]) continue;
      for (const Value needed : live) conflict(value, needed);
    }
    for (const Value value : values) live.erase(value);
  }

  // Pairs up the ends of two lists.
  void carry(const std::vector<Value>& results, const std::vector<Value>& others) {
    for (size_t i = 0; i < results.size(); ++i) {
      if (fusion_.in_memory[results[i].id])
        carried_.emplace_back(results[i], others[others.size() - results.size() + i]);
    }
  }

  void scan_control_flow(const Step& step, ValueSet& live) {
    const Op& op = *step.op;
    write(op.results, live);
    if (op.kind == OpKind::For) {
      read(ir::free_values(op.blocks[0]), live);  // the next trip needs them again
      carry(op.results, op.operands);
      carry(op.results, op.blocks[0].arguments);
    }
    const ValueSet afterwards = live;
    ++depth_;
    for (size_t i = 0; i < op.blocks.size(); ++i) {
      ValueSet inside = afterwards;
      carry(op.results, op.blocks[i].yields);
      read(op.blocks[i].yields, inside);
      scan(step.blocks[i], inside);
      write(op.blocks[i].arguments, inside);
      live.merge(inside);
    }
    --depth_;
    read(op.operands, live);
  }

  void scan_loop_nest(const Step& step, ValueSet& live) {
    ValueSet operands, needed_throughout;
    for (const Op* op : step.ops()) {
      for (size_t i = 0; i < op->operands.size(); ++i) {
        read({op->operands[i]},
             reads_pointwise(*op, i) && !fusion_.is_under_shuffle(*op) ? operands : needed_throughout);
      }
    }
    live.merge(needed_throughout);
    if (step.reduce) {
      const Value reduced = step.reduce->result();
      for (const Value operand : operands) conflict(reduced, operand);
      if (step.reduce != step.op) live.insert(step.op->result());
      write({reduced}, live);
      if (step.reduce != step.op) conflict(reduced, step.op->result());
    }
    if (step.reduce != step.op && !step.op->results.empty() && fusion_.in_memory[step.op->result().id]) {
      const Value result = step.op->result();
      write({result}, live);
      const bool plain_copy = step.op->kind == OpKind::Copy && step.fused.empty();
      for (const Value operand : operands) wishes_.push_back({result, operand, {plain_copy, depth_}});
    }
    live.merge(operands);
    if (step.op->kind == OpKind::Store || step.op->kind == OpKind::AtomicAdd) {
      staging_bytes_ = std::max(staging_bytes_, layout_of(step.op->operands.back()).bytes());
    }
  }

  // Turns the tiles that are live after `steps` into those live before them.
  void scan(const Steps& steps, ValueSet& live) {
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      if (step->blocks.empty()) {
        scan_loop_nest(*step, live);
      } else {
        scan_control_flow(*step, live);
      }
    }
  }

  Buffers place() {
    // The first line is where a gather reads in place of an element outside its array.
    Buffers buffers = {.offsets = std::vector<int64_t>(leader_.size()), .arena_bytes = kCacheLine};
    std::map<Layout, std::vector<Value>> placed;
    std::vector<int> last_rival(leader_.size(), -1);  // of each buffer, so that no list of conflicts is read twice
    for (int id = 0; id < leader_.size(); ++id) {
      if (!fusion_.in_memory[id]) continue;
      const Value value = {id};
      std::vector<Value>& peers = placed[layout_of(value)];
      auto peer = std::ranges::find_if(peers, [&](Value other) { return leader_of(other.id) == leader_of(id); });
      if (peer == peers.end()) {
        for (const int other : conflicts_[leader_of(id)]) last_rival[leader_of(other)] = id;
        const auto shares = [&](Value other) {
          return last_rival[leader_of(other.id)] != id && try_to_share(value, other);
        };
        peer = std::ranges::find_if(peers, shares);
      }
      if (peer != peers.end()) {
        buffers.offsets[id] = buffers.offsets[peer->id];
      } else {
        peers.push_back(value);
        buffers.offsets[id] = buffers.arena_bytes;
        buffers.arena_bytes += layout_of(value).bytes();
      }
    }
    ir::walk(program_.body, [&](const Op& op) {
      if (op.kind != OpKind::Scratch) return;
      buffers.offsets[op.result().id] = buffers.arena_bytes;
      buffers.arena_bytes += round_up(dense_bytes_from(program_.type(op.result()), 0), kCacheLine);
    });
    buffers.staging = buffers.arena_bytes;
    buffers.arena_bytes += staging_bytes_;
    return buffers;
  }

  const ir::Program& program_;
  const Fusion& fusion_;
  const Target& target_;
  std::vector<int> leader_;                  // a union-find forest over values; each tree is a buffer
  std::vector<std::vector<int>> conflicts_;  // a leader's list covers its tree
  std::vector<std::pair<Value, Value>> carried_;
  std::vector<Wish> wishes_;
  int depth_ = 0;
  int64_t staging_bytes_ = 0;
};

}  // namespace

Buffers assign_buffers(const ir::Program& program, const Fusion& fusion, const Target& target) {
  return Allocator(program, fusion, target).run();
}

}  // namespace zellige::cpu
