#include <algorithm>
#include <set>
#include <utility>

#include "backend/cpu/orient.h"
#include "backend/cpu/prepare.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

constexpr int kMinElements = 1024;  // of a tile whose trip through memory costs more than a second copy of its code
constexpr size_t kMaxCopiedOps = 32;

class BranchWidener {
 public:
  BranchWidener(ir::Program& program, ir::Block& block) : program_(program), block_(block), index_(block) {}

  void run() {
    std::set<size_t> copied;
    for (size_t place = 0; place < block_.ops.size(); ++place) {
      Op& op = block_.ops[place];
      if (op.kind != Reduce || !is_large(op.operands[0])) continue;
      std::set<size_t> chain = chain_of(place);
      const auto is_branch = [&](size_t each) { return block_.ops[each].kind == If; };
      if (std::ranges::count_if(chain, is_branch) != 1 || chain.size() > kMaxCopiedOps) continue;
      const size_t branch = *std::ranges::find_if(chain, is_branch);
      const auto computes = [&](size_t each) { return each < branch && block_.ops[each].kind != Load; };
      if (std::ranges::none_of(chain, computes)) continue;
      op = {If, block_.ops[branch].operands, op.results, {}, {copy_of(chain, 0), copy_of(chain, 1)}};
      chain.erase(place);
      copied.merge(chain);
    }
    std::vector<Op> ops;
    for (size_t place = 0; place < block_.ops.size(); ++place)
      if (!copied.contains(place)) ops.push_back(std::move(block_.ops[place]));
    block_.ops = std::move(ops);
  }

 private:
  bool is_large(Value tile) const {
    const Type& type = program_.type(tile);
    return is_matrix(type) && type.rows() * type.cols() >= kMinElements;
  }

  bool can_move(const Op& op) const {
    if (!is_matrix(program_.type(op.result()))) return false;
    if (op.kind == Load) return !program_.type(op.operands[0]).writable;
    return is_elementwise(op.kind) || op.kind == Shuffle || op.kind == Transpose || fills_padding(op);
  }

  // The places of an op, and of all that can move and serves nothing else.
  std::set<size_t> chain_of(size_t last) const {
    std::set<size_t> chain{last};
    std::map<Value, int> inside;
    for (std::vector waiting{last}; !waiting.empty() && chain.size() <= kMaxCopiedOps;) {
      const Op& op = block_.ops[waiting.back()];
      waiting.pop_back();
      for_each_use(op, [&](Value value) {
        const std::optional<size_t> place = index_.place_of(value);
        if (!place || ++inside[value] < index_.uses_of(value) || !can_move(block_.ops[*place])) return;
        chain.insert(*place);
        waiting.push_back(*place);
      });
    }
    return chain;
  }

  // With this side of the branch in the branch's place.
  ir::Block copy_of(const std::set<size_t>& chain, int side) {
    ir::Block copy;
    std::map<Value, Value> copies;
    const auto copied = [&](Value value) { return copies.contains(value) ? copies.at(value) : value; };
    const auto add = [&](Op op) {
      const Value original = op.result();
      std::ranges::transform(op.operands, op.operands.begin(), copied);
      copies[original] = append(program_, copy.ops, std::move(op), program_.type(original));
    };
    for (const size_t place : chain) {
      const Op& op = block_.ops[place];
      if (op.kind != If) {
        add(op);
        continue;
      }
      std::ranges::for_each(op.blocks[side].ops, add);
      copies[op.result()] = copied(op.blocks[side].yields[0]);
    }
    copy.yields = copy.ops.back().results;
    return copy;
  }

  ir::Program& program_;
  ir::Block& block_;
  const BlockIndex index_;
};

}  // namespace

void reduce_within_branches(ir::Program& grid) {
  for_each_block_with(If, grid.body, [&](ir::Block& block) {
    if (std::ranges::count(block.ops, Reduce, &Op::kind) > 0) BranchWidener(grid, block).run();
  });
}

}  // namespace zellige::cpu
