#include <algorithm>
#include <map>
#include <set>

#include "backend/cpu/access_path.h"
#include "backend/cpu/compile.h"
#include "backend/cpu/narrow_shape.h"
#include "backend/cpu/page_access.h"
#include "backend/cpu/steps.h"
#include "ir/text.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

using ir::Op;
using ir::OpKind;
using ir::Value;

// Shapes are given as the kernel wrote them, or for a load or a store as they lie in memory.
class Explainer {
 public:
  Explainer(const ir::Program& source, const GridPlan& plan)
      : source_(source), plan_(plan), program_(plan.oriented.program) {
    ir::walk(program_.body, [&](const Op& op) {
      if (op.kind == OpKind::Transpose && !is_alias(program_, op) && plan.fusion.in_memory[op.result().id])
        is_turned_[op.operands[0]] = is_turned_[op.result()] = true;
      if (op.kind == OpKind::Scratch) scratch_bytes_ += dense_bytes_from(program_.type(op.result()), 0);
    });
    for (const auto& [step, loads] : plan.prefetches.of_steps)
      for (const WatchedLoad& watched : loads) prefetched_.insert(watched.load);
  }

  std::string describe_grid() {
    std::string text = concat("lanes run ",
                              plan_.oriented.transposed ? "down the columns of its tiles, which are kept transposed"
                                                        : "along the rows of its tiles",
                              ".\n  Each thread needs ", plan_.buffers.arena_bytes, " bytes of arena",
                              scratch_bytes_ > 0 ? concat(", of which ", scratch_bytes_, " are scratch") : "", ".\n");
    ir::walk(program_.body, [&](const Op& op) {
      const std::string line = describe(op);
      if (!line.empty()) text += concat("  ", op.line > 0 ? concat("line ", op.line, ", ") : "", line, "\n");
    });
    return text;
  }

 private:
  std::string name_of_array(Value array) const {
    const std::vector<Value>& parameters = source_.body.arguments;
    const auto found = std::ranges::find(parameters, array);
    if (found != parameters.end()) return concat("argument ", found - parameters.begin());
    if (plan_.fusion.is_scratch(array)) return "the block's scratch";
    return ir::definitions(source_)[array.id]->kind == OpKind::Alloc ? "the call's scratch" : "a view";
  }

  std::string describe_path(const Op& op) const {
    const bool loads = op.kind == OpKind::Load;
    switch (path_of(plan_, op)) {
      using enum AccessPath;
      case InPlace:
        if (loads && plan_.fusion.read_by_columns[op.result().id])
          return concat("read in place, or copied by rows if they are a multiple of ", kCrowdingPitch, " bytes apart");
        return loads ? "read in place" : "vectors, in place";
      case Streamed:
        return concat("vectors, in place, and past the caches from an array of ", kMinStreamedArrayBytes >> 20,
                      " MiB on");
      case Short:
        return "one short copy";
      case Padded:
        return concat("copied by rows, because they are not a multiple of ", plan_.target.lanes, " elements");
      case Overwritten:
        return "copied by rows, because the array changes while the tile is still needed";
      case Locked:
        return "vectors, under a lock";
      case Strided:
        if (op.kind != OpKind::AtomicAdd && program_.type(ir::TileAccess(op).tile).rows() == 1)
          return "one copy if its stride turns out to be 1, and otherwise element by element";
        return concat("element by element, because no long side of the tile runs along an axis of stride 1",
                      may_move_every_other(plan_, op) ? ", or by vectors if the stride turns out to be 2" : "");
      case Contended:
        return "element by element, because some addition to this array does not run along an axis of stride 1";
    }
    ZL_UNREACHABLE("no such path");
  }

  std::string describe_access(const Op& op) {
    const ir::TileAccess access(op);
    return concat(name_of(op.kind), " of ", ir::print(program_.type(access.tile)),
                  op.kind == OpKind::Load ? " from " : " to ", name_of_array(access.array), ": ", describe_path(op),
                  is_turned_[access.tile] ? "; transposed in registers" : "",
                  prefetched_.contains(&op) ? "; prefetched" : "");
  }

  std::string describe_pages(const Op& op) {
    return concat("load_pages of ", ir::print(program_.type(op.result())), " from ", name_of_array(op.operands[0]),
                  ": ", may_stay_in_page(plan_, op) ? "read in place if it lies in one page, and otherwise " : "",
                  "copied by rows", prefetched_.contains(&op) ? "; prefetched" : "");
  }

  std::string describe_dot(const Op& op) const {
    const DotShape shape(program_, op, plan_.target);
    const bool turned = plan_.oriented.transposed_dots.contains(op.result());
    const auto by = [&](int rows, int cols) { return turned ? concat(cols, " x ", rows) : concat(rows, " x ", cols); };
    const std::string what =
        concat("dot giving ", by(shape.result.rows, shape.result.cols), " at depth ", shape.depth, ": ");
    if (shape.result.lanes == 1) return what + "scalar multiply-adds, because it gives only one element";
    if (is_long_dot(plan_, op))
      return what + "vectors, along a few long rows of one operand at a time, because the other has few";
    if (op.attributes.transpose_b)
      return what + "vectors along the contracted axis, from both operands as they lie, because it has few rows";
    if (is_thin_dot(plan_, op)) return what + "vectors, along each row in its page, because it has few rows";
    const Op* right = plan_.fusion.definitions[op.operands[1].id];
    const char* packing = !plan_.fusion.is_packed(op.operands[1]) ? "as it lies"
                          : right->attributes.transpose_a         ? "transposed and packed into panels"
                                                                  : "packed into panels";
    const auto& demand = plan_.demands.of_tiles[op.result().id];
    const bool stops =
        !demand[0].edges.empty() || !demand[1].edges.empty() || !plan_.demands.depths[op.result().id].empty();
    const ProductInstruction* narrow = instruction_of(op, plan_.target);
    const std::string how =
        narrow ? concat("by ", narrow->name, ", from both operands packed in groups of ", narrow->depth)
               : concat("from one operand ", packing);
    return concat(what, "vectors, ", by(shape.tile.rows, shape.panel_cols()), " at a time in registers, ", how,
                  stops ? "; it stops where its live part ends" : "");
  }

  std::string describe_elements(const Op& op) const {
    const ir::ElementAccess access(op);
    const ir::Type domain = domain_of(program_, op);
    if (domain.rows() * domain.cols() == 1) return "";
    const bool gathers = op.kind == OpKind::Gather;
    return concat(name_of(op.kind), " of ", ir::print(domain), gathers ? " from " : " to ", name_of_array(access.array),
                  ": ",
                  gathers && !is_scattered(program_, op) ? "vectors where the indices turn out to be consecutive"
                                                         : "element by element, because each has its own index");
  }

  std::string describe_shuffle(const Op& op) const {
    constexpr std::string_view kPaths[] = {"whole vectors, since it moves rows", "shuffle instructions",
                                           "one element for each vector", "permute instructions",
                                           "vectors where the indices turn out to be consecutive"};
    const ShufflePlan& plan = plan_.fusion.shuffles.at(&op);
    const bool goes_down = plan.path == ShufflePlan::Path::Gathers && plan.operands.axis == 0;
    return concat("shuffle giving ", ir::print(program_.type(op.result())), ": ",
                  goes_down ? "element by element, because each has its own row" : kPaths[static_cast<int>(plan.path)],
                  plan_.fusion.in_memory[op.result().id] ? "" : ", in the loop that uses it");
  }

  std::string describe(const Op& op) {
    using enum OpKind;
    if (op.kind == Shuffle) return describe_shuffle(op);
    if (op.kind == Load || op.kind == Store || op.kind == AtomicAdd) return describe_access(op);
    if (op.kind == LoadPages) return describe_pages(op);
    if (reads_memory(op.kind) || writes_memory(op.kind)) return describe_elements(op);
    if (op.kind == Dot) return describe_dot(op);
    if (op.kind != Reduce || op.attributes.text != kFromDot) return "";
    return concat("dot with a vector, at depth ", program_.type(op.operands[0]).extent(op.attributes.axis),
                  op.attributes.axis == 1 ? ": vectors along the contracted axis, which are then summed"
                                          : ": a sum of scaled rows");
  }

  const ir::Program& source_;
  const GridPlan& plan_;
  const ir::Program& program_;
  std::map<Value, bool> is_turned_;
  std::set<const Op*> prefetched_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace

std::string explain(const ir::Program& program, const Target& target) {
  std::string text =
      concat("Target ", target.name, ": ", target.registers, " vector registers of ", target.lanes, " lanes.\n");
  for (const ProductInstruction& row : target.products) {
    text += concat("  ", row.name, " multiplies ", name_of(row.left), " by ", name_of(row.right), " in ", row.cost,
                   " of float32's time.\n");
  }
  int number = 0;
  for (const Op* grid : ir::grids(program)) {
    const GridPlan plan(program, *grid, target);
    text += concat("Grid ", number++, ": ", Explainer(program, plan).describe_grid());
  }
  return text + "A tile is copied through the arena if more of it is needed than lies inside its array.\n";
}

}  // namespace zellige::cpu
