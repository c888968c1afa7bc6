#include "backend/cuda/runs.h"

#include <algorithm>

#include "backend/cuda/access.h"
#include "backend/cuda/module.h"

namespace zellige::cuda {
namespace {

constexpr int kWidestAccess = 16;
constexpr int kLongRow = 256;

int64_t known_origin(const Facts& facts, const ir::Op& access) {
  return facts.constant(Access(access).origin[access.attributes.col_axis]).value_or(0);
}

}  // namespace

bool asks_for_alignment(const ir::Program& program, const ir::Op& access) {
  if (access.attributes.col_axis == ir::kNoAxis) return false;
  const ir::Type& tile = program.type(Access(access).tile);
  return is_float(tile.dtype) && (access.attributes.row_axis != ir::kNoAxis || tile.cols() >= kLongRow);
}

std::string why_no_runs(const Facts& facts, const ir::Op& access) {
  const ir::Type& array = facts.type(access.operands[0]);
  const int cols = facts.domain(access)[1];
  if (access.kind == ir::OpKind::AtomicAdd) return "each element is added atomically";
  if (array.dtype == DType::Bool) return "the array holds bools";
  if (cols == 1) return "it has one column";
  if (Access(access).is_paged(1)) return "its rows run through pages";
  if (access.attributes.col_axis != array.unit_axis) return "its rows do not have stride 1";
  if (cols % 2 || known_origin(facts, access) % 2) return "its width or its first column is odd";
  const bool examined = !facts.definition(access.operands[0]) && asks_for_alignment(facts.program(), access);
  return examined && !array.aligned ? "the array's base or strides are no multiples of 16 bytes" : "";
}

int run_of(const Facts& facts, const ir::Op& access, int held) {
  if (held == 1 || !why_no_runs(facts, access).empty()) return 1;
  int run = std::min(held, kWidestAccess / bytes_of(facts.type(access.operands[0]).dtype));
  while (facts.domain(access)[1] % run || known_origin(facts, access) % run) run /= 2;
  return run;
}

bool adds_traded_pairs(const Facts& facts, const ir::Op& access, const RegisterLayout& layout) {
  return access.kind == ir::OpKind::AtomicAdd && layout.distribution().is_for_mma() &&
         std::ranges::min(layout.extents()) > 1 && !facts.is_scratch(access.operands[0]) &&
         access.attributes.col_axis == facts.type(access.operands[0]).unit_axis;
}

}  // namespace zellige::cuda
