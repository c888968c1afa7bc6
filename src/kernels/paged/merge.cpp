// merge_attention and its backward pass. With the share w = exp(lse_part - lse) of each part,
//
//   out = sum of w * out_part        d out_part = w * d out        d lse_part = w * (d out . (out_part - out) + d lse)
#include <algorithm>
#include <cmath>

#include "linear/checks.h"
#include "linear/norm.h"
#include "zellige/paged.h"
#include "zellige/support.h"

namespace zellige {
namespace {

using namespace lang;
using linear::Checks;
using linear::RowBlock;
using linear::shape_of;

constexpr int64_t kMaxWidth = 4096;
constexpr int64_t kTileElements = 2048;

struct PartRef {
  Ref out, lse;
};

// A block of rows of every part, and their merge, in float32.
struct Merged {
  Merged(const RowBlock& block, const std::vector<PartRef>& parts, int width) {
    std::vector<Expr> lses;
    Expr peak = -INFINITY, total = 0.0;
    for (const PartRef& part : parts) {
      lses.push_back(whole(part.lse.load(block.statistic())));
      outs.push_back(where(lses.back() == -INFINITY, 0.0, block.load(part.out, 0, width)));
      peak = maximum(peak, lses.back());
    }
    const Expr is_empty = peak == -INFINITY, shift = where(is_empty, 0.0, peak);
    for (const Expr& own : lses) total = total + shares.emplace_back(exp(own - shift));
    lse = peak + log(total);
    for (size_t i = 0; i < parts.size(); ++i) {
      shares[i] = shares[i] / where(is_empty, 1.0, total);
      out = i == 0 ? shares[i] * outs[i] : fma(shares[i], outs[i], out);
    }
  }

  std::vector<Expr> outs, shares;
  Expr out = 0.0, lse = 0.0;
};

using Body = void(const RowBlock&, const std::vector<PartRef>& inputs, const std::vector<PartRef>& outputs, int width);

void forward(const RowBlock& block, const std::vector<PartRef>& parts, const std::vector<PartRef>& outputs, int width) {
  const Merged merged(block, parts, width);
  outputs[0].out.store(block.tile(0, width), merged.out);
  outputs[0].lse.store(block.statistic(), merged.lse);
}

// The last input is the cotangent. A part with no share gets zeros whatever that holds.
void backward(const RowBlock& block, const std::vector<PartRef>& inputs, const std::vector<PartRef>& gradients,
              int width) {
  const Merged merged(block, {inputs.begin(), inputs.end() - 1}, width);
  const Expr d_out = block.load(inputs.back().out, 0, width), d_lse = whole(inputs.back().lse.load(block.statistic()));
  for (size_t i = 0; i < gradients.size(); ++i) {
    const auto shared = [&](const Expr& x) { return where(merged.shares[i] == 0.0, 0.0, merged.shares[i] * x); };
    gradients[i].out.store(block.tile(0, width), shared(d_out));
    gradients[i].lse.store(block.statistic(), shared(sum(d_out * (merged.outs[i] - merged.out), 1) + d_lse));
  }
}

// `arrays` has the out and the lse of each part, the inputs first.
void trace_parts(Body* body, int width, size_t inputs, const std::vector<ArrayType>& arrays) {
  std::vector<PartRef> read, written;
  for (size_t part = 0; 2 * part < arrays.size(); ++part) {
    const auto declare = part < inputs ? linear::input_like : linear::output_like;
    (part < inputs ? read : written)
        .push_back({declare(concat("out", part), arrays[2 * part], width),
                    declare(concat("lse", part), arrays[2 * part + 1], kAnySize)});
  }
  const int rows = static_cast<int>(std::clamp<int64_t>(kTileElements / width, 1, 64));
  linear::grid_of_rows(read[0].out, rows, [&](const RowBlock& block) { body(block, read, written, width); });
}

void launch(std::string_view name, Body* body, std::vector<PartView> inputs, std::vector<PartView> outputs,
            const Stream& stream) {
  const ArrayView like = inputs[0].out;
  if (like.size() == 0) return;
  std::vector<ArrayView*> arrays;
  for (std::vector<PartView>* parts : {&inputs, &outputs})
    for (PartView& part : *parts) arrays.insert(arrays.end(), {&part.out, &part.lse});
  linear::fold_leading_axes(arrays, like.rank - 1);

  const int width = static_cast<int>(like.shape[like.rank - 1]);
  std::vector<Argument> arguments;
  std::vector<ArrayType> types;
  for (const ArrayView* array : arrays) {
    arguments.emplace_back(*array);
    types.emplace_back(*array);
  }
  cached_kernel(name, trace_parts, body, width, inputs.size(), types)(arguments, stream);
}

void check_part(Checks& checks, const std::string& name, const PartView& part, const ArrayView& like) {
  checks.input(concat("the out of ", name), part.out, shape_of(like));
  checks.input(concat("the lse of ", name), part.lse, shape_of(like, 1), DType::F32);
}

void check_result(Checks& checks, const std::string& name, const PartView& part, const ArrayView& like, DType dtype) {
  checks.output(concat("the out of ", name), part.out, shape_of(like), dtype);
  checks.output(concat("the lse of ", name), part.lse, shape_of(like, 1), DType::F32);
}

Checks checked(const std::vector<PartView>& parts) {
  if (parts.empty() || parts.size() > kMaxMergedParts)
    fail("[merge_attention] takes 1 to ", kMaxMergedParts, " parts, not ", parts.size(), "; merge more in stages");
  const ArrayView& first = parts[0].out;
  Checks checks("merge_attention", "the out of part 0", first);
  if (first.rank == 0 || first.shape[first.rank - 1] < 1 || first.shape[first.rank - 1] > kMaxWidth)
    checks.refuse("the last axis of an out must have a size from 1 to ", kMaxWidth, ", unlike ", to_string(first));
  for (size_t i = 0; i < parts.size(); ++i) check_part(checks, concat("part ", i), parts[i], first);
  return checks;
}

Part allocate(const ArrayView& like, DType dtype, const Stream& stream) {
  return {Array::empty(dtype, shape_of(like), like.device, stream),
          Array::empty(DType::F32, shape_of(like, 1), like.device, stream)};
}

}  // namespace

Part merge_attention(const std::vector<PartView>& parts, const Stream& stream) {
  checked(parts);
  const ArrayView& first = parts[0].out;
  const bool is_shared =
      std::ranges::all_of(parts, [&](const PartView& part) { return part.out.dtype == first.dtype; });
  Part result = allocate(first, is_shared ? first.dtype : DType::F32, stream);
  merge_attention_into(result, parts, stream);
  return result;
}

void merge_attention_into(const PartView& result, const std::vector<PartView>& parts, const Stream& stream) {
  Checks checks = checked(parts);
  check_result(checks, "the result", result, parts[0].out, result.out.dtype);
  launch("merge_attention", forward, parts, {result}, stream);
}

std::vector<Part> merge_attention_backward(const PartView& cotangent, const std::vector<PartView>& parts,
                                           const Stream& stream) {
  checked(parts);
  std::vector<Part> gradients;
  gradients.reserve(parts.size());
  for (const PartView& part : parts) gradients.push_back(allocate(part.out, part.out.dtype, stream));
  merge_attention_backward_into({gradients.begin(), gradients.end()}, cotangent, parts, stream);
  return gradients;
}

void merge_attention_backward_into(const std::vector<PartView>& gradients, const PartView& cotangent,
                                   const std::vector<PartView>& parts, const Stream& stream) {
  Checks checks = checked(parts);
  check_part(checks, "the cotangent", cotangent, parts[0].out);
  if (gradients.size() != parts.size())
    checks.refuse("there are ", parts.size(), " parts, but ", gradients.size(), " gradients");
  for (size_t i = 0; i < parts.size(); ++i)
    check_result(checks, concat("gradient ", i), gradients[i], parts[i].out, parts[i].out.dtype);
  std::vector<PartView> inputs = parts;
  inputs.push_back(cotangent);
  launch("merge_attention_backward", backward, inputs, gradients, stream);
}

}  // namespace zellige
