#include <algorithm>
#include <charconv>
#include <iterator>
#include <unordered_map>

#include "ir/evaluate.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "support/check.h"

namespace zellige::ir {
namespace {

bool is_word_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
         std::string_view("_.+-?").find(c) != std::string_view::npos;
}

template <class Enum>
Enum named(std::string_view name, Enum last, std::string_view what) {
  for (int i = 0; i <= static_cast<int>(last); ++i)
    if (name_of(static_cast<Enum>(i)) == name) return static_cast<Enum>(i);
  fail<CompileError>("unknown ", what, " '", name, "'");
}

template <class Number>
Number to_number(std::string_view word, auto... base) {
  Number number{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number, base...);
  if (error != std::errc() || end != word.data() + word.size()) fail<CompileError>("bad number '", word, "'");
  return number;
}

std::vector<int64_t> to_shape(std::string_view word) {
  std::vector<int64_t> shape;
  for (size_t start = 0, end = 0; start <= word.size(); start = end + 1) {
    end = std::min(word.find('x', start), word.size());
    const std::string_view size = word.substr(start, end - start);
    shape.push_back(size == "?" ? kDynamic : to_number<int32_t>(size));
  }
  return shape;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Program run() {
    try {
      if (word() != "program") fail<CompileError>("expected 'program'");
      program_.name = word();
      program_.body = block(0);
      skip_space();
      if (at_ != text_.size()) fail<CompileError>("text follows the program");
    } catch (const CompileError& error) {
      fail<CompileError>("line ", 1 + std::count(text_.begin(), text_.begin() + token_end_, '\n'), ": ", error.what());
    }
    verify(program_);
    return std::move(program_);
  }

 private:
  void skip_space() {
    while (at_ < text_.size()) {
      if (text_.substr(at_, 2) == "//") {
        at_ = std::min(text_.find('\n', at_), text_.size());
      } else if (std::string_view(" \t\r\n").find(text_[at_]) != std::string_view::npos) {
        ++at_;
      } else {
        return;
      }
    }
  }
  bool next_is(char c) {
    skip_space();
    return at_ < text_.size() && text_[at_] == c;
  }
  bool accept(char c) {
    if (!next_is(c)) return false;
    token_end_ = ++at_;
    return true;
  }
  void expect(char c) {
    if (!accept(c)) fail<CompileError>("expected '", c, "'");
  }
  std::string_view word() {
    skip_space();
    const size_t start = at_;
    while (at_ < text_.size() && is_word_letter(text_[at_])) ++at_;
    token_end_ = at_;
    if (at_ == start) fail<CompileError>("expected a name or a number");
    return text_.substr(start, at_ - start);
  }
  std::string_view assigned_word() {
    expect('=');
    return word();
  }

  std::string assigned_text() {
    expect('=');
    expect('"');
    std::string text;
    while (at_ < text_.size() && text_[at_] != '"') {
      const bool is_escape = text_[at_] == '\\';
      text += is_escape ? static_cast<char>(to_number<uint8_t>(text_.substr(at_ + 1, 2), 16)) : text_[at_];
      at_ = std::min(at_ + (is_escape ? 3 : 1), text_.size());
    }
    expect('"');
    return text;
  }

  Type type() {
    const std::string_view name = word();
    if (name != "array") {
      Type result = Type::scalar(named(name, DType::F64, "dtype"));
      if (!accept('[')) return result;
      result.kind = Type::Kind::Tile;
      result.shape = to_shape(word());
      if (result.rank() != 2) fail<CompileError>("a tile has two sides");
      expect(']');
      return result;
    }
    expect('<');
    Type result = Type::array(named(word(), DType::F64, "dtype"), {});
    while (accept(',')) {
      const std::string_view item = word();
      if (item == "writable")
        result.writable = true;
      else if (item == "aligned")
        result.aligned = true;
      else if (item == "strided")
        result.strided = true;
      else if (item == "unit_axis")
        result.unit_axis = to_number<int>(assigned_word());
      else
        result.shape = to_shape(item);
    }
    expect('>');
    return result;
  }

  std::vector<Value> definitions() {
    std::vector<Value> values;
    if (!next_is('%')) return values;
    do {
      expect('%');
      const std::string_view name = word();
      expect(':');
      values.push_back(program_.new_value(type()));
      if (!names_.emplace(name, values.back()).second) fail<CompileError>("%", name, " is defined twice");
    } while (accept(','));
    return values;
  }

  // An op's operands stand on its own line, which is what tells them from the next op's results.
  std::vector<Value> uses() {
    std::vector<Value> values;
    if (!next_is('%') || text_.substr(token_end_, at_ - token_end_).find('\n') != std::string_view::npos) return values;
    do {
      expect('%');
      const std::string_view name = word();
      const auto found = names_.find(name);
      if (found == names_.end()) fail<CompileError>("%", name, " is not defined");
      values.push_back(found->second);
    } while (accept(','));
    return values;
  }

  Scalar constant(const Op& op, std::string_view number) const {
    if (op.results.size() != 1) fail<CompileError>("a constant has one result");
    const DType dtype = program_.type(op.result()).dtype;
    if (!is_float(dtype)) return Scalar::from_int(to_number<int64_t>(number));
    return convert(Scalar::from_float(to_number<double>(number)), DType::F64, dtype);
  }

  void attribute(Op& op) {
    Attributes& all = op.attributes;
    const std::string_view name = word();
    if (name == "value")
      all.value = constant(op, assigned_word());
    else if (name == "axis")
      all.axis = to_number<int>(assigned_word());
    else if (name == "step")
      all.step = to_number<int>(assigned_word());
    else if (name == "span")
      all.span = to_number<int>(assigned_word());
    else if (name == "order")
      std::ranges::copy(to_shape(assigned_word()), std::back_inserter(all.order));
    else if (name == "row_axis")
      all.row_axis = to_number<int>(assigned_word());
    else if (name == "col_axis")
      all.col_axis = to_number<int>(assigned_word());
    else if (name == "reduction")
      all.reduction = named(assigned_word(), Reduction::NanMax, "reduction");
    else if (name == "transpose_a")
      all.transpose_a = true;
    else if (name == "transpose_b")
      all.transpose_b = true;
    else if (name == "dynamic")
      all.schedule.dynamic = true;
    else if (name == "brief")
      all.schedule.brief = true;
    else if (name == "rare")
      all.schedule.rare = true;
    else if (name == "skips_ones")
      all.schedule.skips_ones = true;
    else if (name == "warpgroups")
      all.schedule.warpgroups = to_number<int>(assigned_word());
    else if (name == "blocks_at_once")
      all.schedule.blocks_at_once = to_number<int>(assigned_word());
    else if (name == "stages")
      all.schedule.stages = to_number<int>(assigned_word());
    else if (name == "text")
      all.text = assigned_text();
    else
      fail<CompileError>("unknown attribute '", name, "'");
  }

  void finish_op(Op& op, int depth) {
    op.operands = uses();
    if (op.kind != OpKind::If && accept('{')) {
      do attribute(op);
      while (accept(','));
      expect('}');
    }
    if (op.kind == OpKind::For || op.kind == OpKind::If || op.kind == OpKind::Grid)
      op.blocks.push_back(block(depth + 1));
    if (op.kind == OpKind::If) {
      if (word() != "else") fail<CompileError>("expected 'else'");
      op.blocks.push_back(block(depth + 1));
    }
    verify_op(program_, op);
  }

  Block block(int depth) {
    if (depth > kMaxNesting) fail<CompileError>("blocks may nest at most ", kMaxNesting, " deep");
    Block result;
    if (accept('(')) {
      result.arguments = definitions();
      expect(')');
    }
    expect('{');
    while (!next_is('}')) {
      Op op;
      op.results = definitions();
      if (!op.results.empty()) expect('=');
      const std::string_view name = word();
      if (name == "yield" && op.results.empty()) {
        result.yields = uses();
        break;
      }
      op.kind = named(name, OpKind::Listed, "op");
      finish_op(op, depth);
      result.ops.push_back(std::move(op));
    }
    expect('}');
    return result;
  }

  std::string_view text_;
  size_t at_ = 0;
  size_t token_end_ = 0;
  Program program_;
  std::unordered_map<std::string_view, Value> names_;
};

}  // namespace

Program parse(std::string_view text) { return Parser(text).run(); }

}  // namespace zellige::ir
