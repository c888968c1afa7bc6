#include <cmath>

#include "ir/text.h"
#include "support/check.h"

namespace zellige::ir {
namespace {

void add_item(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }

std::string print_constant(Scalar value, DType dtype) {
  if (!is_float(dtype)) return concat(value.as_int());
  if (!std::isnan(value.as_float())) return concat(value.as_float());
  return std::signbit(value.as_float()) ? "-nan" : "nan";
}

// A backslash and two hexadecimal digits stand for any byte that is not plain.
std::string quoted(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string out = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= ' ' && byte <= '~' && c != '"' && c != '\\')
      out += c;
    else
      out += {'\\', kDigits[byte / 16], kDigits[byte % 16]};
  }
  return out + '"';
}

class Printer {
 public:
  explicit Printer(const Program& program) : program_(program), numbers_(program.types.size(), -1) {}

  std::string run() {
    text_ = concat("program ", program_.name, "(", define(program_.body.arguments), ")");
    print_body(program_.body, 0);
    return text_ + "\n";
  }

 private:
  std::string define(const std::vector<Value>& values) {
    std::string list;
    for (const Value value : values) {
      numbers_[value.id] = next_number_++;
      add_item(list, concat("%", numbers_[value.id], ": ", print(program_.type(value))));
    }
    return list;
  }

  std::string use(const std::vector<Value>& values) const {
    std::string list;
    for (const Value value : values) add_item(list, concat("%", numbers_[value.id]));
    return list;
  }

  std::string print_attributes(const Op& op) const {
    using enum OpKind;
    const Attributes& all = op.attributes;
    std::string list;
    if (op.kind == Constant) add_item(list, "value=" + print_constant(all.value, program_.type(op.result()).dtype));
    if (op.kind == Size || op.kind == Iota || op.kind == UnpackBits || op.kind == Scan || op.kind == Reduce ||
        op.kind == Shuffle || op.kind == LoadPages || (is_view(op.kind) && op.kind != ViewPermute))
      add_item(list, concat("axis=", all.axis));
    if (op.kind == Reduce || all.reduction != Reduction::Sum)
      add_item(list, concat("reduction=", name_of(all.reduction)));
    if (all.step != 0) add_item(list, concat("step=", all.step));
    if (all.span != 0) add_item(list, concat("span=", all.span));
    for (size_t i = 0; i < all.order.size(); ++i) list += concat(i == 0 ? "order=" : "x", all.order[i]);
    if (all.row_axis != kNoAxis) add_item(list, concat("row_axis=", all.row_axis));
    if (all.col_axis != kNoAxis) add_item(list, concat("col_axis=", all.col_axis));
    if (all.transpose_a) add_item(list, "transpose_a");
    if (all.transpose_b) add_item(list, "transpose_b");
    if (all.schedule.dynamic) add_item(list, "dynamic");
    if (all.schedule.warpgroups != 0) add_item(list, concat("warpgroups=", all.schedule.warpgroups));
    if (all.schedule.stages != 0) add_item(list, concat("stages=", all.schedule.stages));
    if (all.schedule.blocks_at_once != 0) add_item(list, concat("blocks_at_once=", all.schedule.blocks_at_once));
    if (all.schedule.brief) add_item(list, "brief");
    if (all.schedule.rare) add_item(list, "rare");
    if (all.schedule.skips_ones) add_item(list, "skips_ones");
    if (!all.text.empty()) add_item(list, "text=" + quoted(all.text));
    return list;
  }

  void print_op(const Op& op, int depth) {
    text_.append(2 * depth, ' ');
    if (!op.results.empty()) text_ += define(op.results) + " = ";
    text_ += name_of(op.kind);
    if (!op.operands.empty()) text_ += " " + use(op.operands);
    if (const std::string list = print_attributes(op); !list.empty()) text_ += " {" + list + "}";
    for (const Block& block : op.blocks) {
      if (&block != op.blocks.data()) text_ += " else";
      if (!block.arguments.empty()) text_ += " (" + define(block.arguments) + ")";
      print_body(block, depth);
    }
    text_ += '\n';
  }

  void print_body(const Block& block, int depth) {
    text_ += " {\n";
    for (const Op& op : block.ops) print_op(op, depth + 1);
    const std::string indent(2 * depth, ' ');
    if (!block.yields.empty()) text_ += concat(indent, "  yield ", use(block.yields), "\n");
    text_ += indent + "}";
  }

  const Program& program_;
  std::vector<int> numbers_;
  int next_number_ = 0;
  std::string text_;
};

}  // namespace

std::string print(const Type& type) {
  if (type.is_scalar()) return std::string(name_of(type.dtype));
  std::string shape;
  for (const int64_t size : type.shape)
    shape += concat(shape.empty() ? "" : "x", size == kDynamic ? "?" : concat(size));
  if (type.is_tile()) return concat(name_of(type.dtype), "[", shape, "]");
  std::string list(name_of(type.dtype));
  if (!shape.empty()) add_item(list, shape);
  if (type.writable) add_item(list, "writable");
  if (type.unit_axis != kNoAxis) add_item(list, concat("unit_axis=", type.unit_axis));
  if (type.aligned) add_item(list, "aligned");
  if (type.strided) add_item(list, "strided");
  return "array<" + list + ">";
}

std::string print(const Program& program) { return Printer(program).run(); }

}  // namespace zellige::ir
