#include "language/intervals/reads.h"

#include "ir/evaluate.h"

namespace zellige::lang::intervals {

using ir::Op;
using ir::Value;
using enum ir::OpKind;

Reads::Reads(const Function& function, const std::vector<int>& varying, const std::vector<int>& wide)
    : FunctionReads(function), sources_(program.types.size()) {
  if (is_float(function.result_dtype()))
    fail<CompileError>("a RangeFunction needs a function with an integer or bool result");
  for (const int parameter : varying) {
    if (parameter < 0 || parameter >= data.parameters) fail<CompileError>("the function has no parameter ", parameter);
    sources_[program.body.arguments[parameter].id].varies = true;
  }
  for (const int parameter : wide) {
    if (std::ranges::count(varying, parameter) == 0) fail<CompileError>("the wide parameter ", parameter, " must vary");
    sources_[program.body.arguments[parameter].id].is_wide = true;
  }
  for (const Op& op : program.body.ops) {
    Sources& own = sources_[op.result().id];
    for (const Value operand : op.operands) {
      const Sources& theirs = sources_[operand.id];
      own = {own.varies || theirs.varies, own.is_wide || theirs.is_wide, own.is_coarse || theirs.is_coarse};
    }
    const bool coarsens = op.kind == FloorDiv || op.kind == TruncDiv || op.kind == Shr || op.kind == Gather ||
                          is_float(program.type(op.result()).dtype);
    own.is_coarse |= own.varies && coarsens;
    can_look_ahead_ |= own.is_wide && (op.kind == Listed || match_of(op));
  }
}

std::vector<bool> Reads::varying_indices(const Op& read) const {
  std::vector<bool> varying;
  for (const Value index : indices_of(read)) varying.push_back(varies(index));
  return varying;
}

std::set<Summary> Reads::summaries() const {
  std::set<Summary> all;
  for (const Op& op : program.body.ops) {
    const std::optional<Match> match = match_of(op);
    for (const auto& summary : {extremes_for(op), index_for(op), match ? std::optional(match->index) : std::nullopt})
      if (summary) all.insert(*summary);
  }
  return all;
}

bool Reads::may_read_few_entries(const Op& gather) const {
  return std::ranges::any_of(indices_of(gather), [&](Value index) { return sources_[index.id].is_coarse; });
}

std::optional<Summary> Reads::extremes_for(const Op& gather) const {
  return gather.kind == Gather ? along_one_axis(Summary::Kind::Extremes, gather) : std::nullopt;
}

std::optional<Summary> Reads::index_for(const Op& listed) const {
  if (listed.kind != Listed || !is_wide(listed.result()) || is_wide(listed.operands.end()[-3])) return {};
  return along_one_axis(Summary::Kind::Lists, listed);
}

std::optional<Reads::Match> Reads::match_of(const Op& op) const {
  if ((op.kind != Eq && op.kind != Ne) || is_wide(op.operands[0]) == is_wide(op.operands[1])) return {};
  const int side = is_wide(op.operands[0]) ? 0 : 1;
  const Op *among = gather_behind(op.operands[side]), *sought = gather_behind(op.operands[1 - side]);
  if (among == nullptr || sought == nullptr) return {};
  const std::optional<Summary> index = along_one_axis(Summary::Kind::Values, *among), other = extremes_for(*sought);
  return index && other ? std::optional(Match{sought, among, other->axis, *index}) : std::nullopt;
}

// None unless exactly one of the read's indices varies.
std::optional<Summary> Reads::along_one_axis(Summary::Kind kind, const Op& read) const {
  const std::vector<bool> varying = varying_indices(read);
  if (std::ranges::count(varying, true) != 1) return {};
  const std::vector<Value>& arguments = program.body.arguments;
  return Summary{kind,
                 static_cast<int>(std::ranges::find(arguments, read.operands[0]) - arguments.begin()) - data.parameters,
                 static_cast<int>(std::find(varying.begin(), varying.end(), true) - varying.begin())};
}

// The read of an integer that this value equals, by way of any casts that lose nothing.
const Op* Reads::gather_behind(Value value) const {
  const DType dtype = program.type(value).dtype;
  const Op* source = definitions[value.id];
  if (source == nullptr || !is_integer(dtype)) return nullptr;
  if (source->kind != Cast) return source->kind == Gather ? source : nullptr;
  const DType from = program.type(source->operands[0]).dtype;
  const bool loses_nothing =
      is_integer(from) && ir::lowest(dtype) <= ir::lowest(from) && ir::highest(from) <= ir::highest(dtype);
  return loses_nothing ? gather_behind(source->operands[0]) : nullptr;
}

}  // namespace zellige::lang::intervals
