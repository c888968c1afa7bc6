#include <algorithm>
#include <map>
#include <set>

#include "backend/cpu/orient.h"
#include "backend/cpu/prepare.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;
using enum ir::OpKind;

constexpr int kMinDepth = 16;
constexpr int kMinElements = 1024;  // of a tile whose trip through memory costs more than a second copy of its code
constexpr size_t kMaxCopiedOps = 32;

// The ops of one block, by their first result.
class Places {
 public:
  explicit Places(const ir::Block& block) {
    for (size_t i = 0; i < block.ops.size(); ++i)
      if (block.ops[i].results.size() == 1) places_[block.ops[i].result()] = i;
  }
  std::optional<size_t> of(Value value) const {
    const auto found = places_.find(value);
    return found == places_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::map<Value, size_t> places_;
};

void for_each_block(ir::Block& block, const std::function<void(ir::Block&)>& visit) {
  for (Op& op : block.ops)
    for (ir::Block& inner : op.blocks) for_each_block(inner, visit);
  visit(block);
}

bool fills_padding(const Op& op) {
  const auto is_pointwise = [](const Op& inner) { return is_elementwise(inner.kind) || inner.kind == Iota; };
  return op.kind == If && op.blocks[1].ops.empty() && std::ranges::all_of(op.blocks[0].ops, is_pointwise);
}

class ProductRewriter {
 public:
  ProductRewriter(ir::Program& program, const ir::Block& block) : program_(program), block_(block), places_(block) {}

  // The ops that stand for a dot, or none if it stays.
  std::vector<Op> rewrite(const Op& dot) {
    const Type type = program_.type(dot.result());
    const int matrix = type.cols() == 1 ? 0 : 1;
    const int contracted[] = {!dot.attributes.transpose_a, dot.attributes.transpose_b};
    const int axis = contracted[matrix];
    const Type shape = program_.type(dot.operands[matrix]).with_dtype(DType::F32);
    if (is_matrix(type) || !is_matrix(shape) || shape.extent(axis) < kMinDepth || !is_computed(dot.operands[matrix]))
      return {};

    Value vector = widened(dot.operands[1 - matrix]);
    if (contracted[1 - matrix] != axis) vector = transposed(vector);
    const Value products = append(program_, ops_, {Mul, {widened(dot.operands[matrix]), vector}}, shape);
    Type reduced = shape;
    reduced.shape[axis] = 1;
    Value sums =
        append(program_, ops_, {Reduce, {products}, {}, {.axis = axis, .text = kFromDot}, {}, dot.line}, reduced);
    if (reduced != type) sums = transposed(sums);
    if (dot.operands.size() > 2) append(program_, ops_, {Add, {sums, dot.operands[2]}}, type);
    ops_.back().results = dot.results;
    return std::exchange(ops_, {});
  }

 private:
  const Op* definition(Value value) const {
    const std::optional<size_t> place = places_.of(value);
    return place ? &block_.ops[*place] : nullptr;
  }

  // A dot widens floats and bytes itself.
  bool is_computed(Value tile) const {
    const Op* op = definition(tile);
    if (op == nullptr) return false;
    if (fills_padding(*op)) return is_computed(op->blocks[1].yields[0]);
    if (op->kind != Transpose && op->kind != Cast) return is_elementwise(op->kind) || op->kind == Shuffle;
    const DType from = program_.type(op->operands[0]).dtype;
    return (op->kind == Cast && !is_float(from) && bytes_of(from) > 1) || is_computed(op->operands[0]);
  }

  // Bytes are exact in the 16-bit floats, so they need not go by way of one.
  Value widened(Value tile) {
    const Type type = program_.type(tile).with_dtype(DType::F32);
    if (program_.type(tile) == type) return tile;
    const Op* op = definition(tile);
    if (op != nullptr && op->kind == Cast && bytes_of(program_.type(op->operands[0]).dtype) == 1)
      tile = op->operands[0];
    return append(program_, ops_, {Cast, {tile}}, type);
  }

  Value transposed(Value vector) {
    const Type type = program_.type(vector);
    return append(program_, ops_, {Transpose, {vector}}, Type::tile(type.dtype, type.cols(), type.rows()));
  }

  ir::Program& program_;
  const ir::Block& block_;
  const Places places_;
  std::vector<Op> ops_;
};

void for_each_use(const Op& op, const std::function<void(Value)>& visit) {
  std::ranges::for_each(op.operands, visit);
  for (const ir::Block& block : op.blocks) {
    for (const Op& inner : block.ops) for_each_use(inner, visit);
    std::ranges::for_each(block.yields, visit);
  }
}

class BranchWidener {
 public:
  BranchWidener(ir::Program& program, ir::Block& block) : program_(program), block_(block), places_(block) {
    for (const Op& op : block.ops) for_each_use(op, [&](Value value) { ++uses_[value]; });
    for (const Value value : block.yields) ++uses_[value];
  }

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
        const std::optional<size_t> place = places_.of(value);
        if (!place || ++inside[value] < uses_.at(value) || !can_move(block_.ops[*place])) return;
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
      copies[original] = append(program_, copy.ops, std::move(op), Type(program_.type(original)));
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
  const Places places_;
  std::map<Value, int> uses_;
};

bool holds(const ir::Block& block, ir::OpKind kind) { return std::ranges::count(block.ops, kind, &Op::kind) > 0; }

}  // namespace

void sum_vector_products(ir::Program& grid) {
  for_each_block(grid.body, [&](ir::Block& block) {
    if (!holds(block, Dot)) return;
    ProductRewriter rewriter(grid, block);
    std::vector<Op> ops;
    for (const Op& op : block.ops) {
      const std::vector<Op> sums = op.kind == Dot ? rewriter.rewrite(op) : std::vector<Op>();
      if (sums.empty()) ops.push_back(op);
      ops.insert(ops.end(), sums.begin(), sums.end());
    }
    block.ops = std::move(ops);
  });
}

void reduce_within_branches(ir::Program& grid) {
  for_each_block(grid.body, [&](ir::Block& block) {
    if (holds(block, Reduce) && holds(block, If)) BranchWidener(grid, block).run();
  });
}

ir::Program prepare(const ir::Program& program, const Op& grid) {
  ir::Program prepared{program.name, program.types, grid.blocks[0]};
  load_compact_gathers(prepared, program);
  sum_vector_products(prepared);
  reduce_within_branches(prepared);
  return prepared;
}

}  // namespace zellige::cpu
