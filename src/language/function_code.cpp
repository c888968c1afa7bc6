#include "ir/text.h"
#include "language/tracer.h"

namespace zellige::lang {

Function FunctionCode::function() const {
  const ir::Program program = ir::parse(text_);
  std::vector<std::variant<Array, int64_t, double>> blanks;
  for (const ir::Value capture : std::span(program.body.arguments).last(captures_)) {
    const ir::Type& type = program.type(capture);
    if (type.is_array()) {
      blanks.emplace_back(Array({nullptr, type.dtype, std::vector<int64_t>(type.shape.size(), 0)}, nullptr));
    } else if (is_float(type.dtype)) {
      blanks.emplace_back(0.0);
    } else {
      blanks.emplace_back(int64_t{0});
    }
  }
  return Function::parse(text_, blanks);
}

size_t Function::operations() const { return data_->program.body.ops.size(); }

std::optional<Array> Function::table_at(int place) const {
  const auto* view = std::get_if<ArrayView>(&data_->captures.at(place));
  return view != nullptr ? std::optional(Array(*view, data_->owners[place])) : std::nullopt;
}

Expr Table::gather(const std::vector<Expr>& indices) const { return Tracer::current().capture(array_).at(indices); }

}  // namespace zellige::lang
