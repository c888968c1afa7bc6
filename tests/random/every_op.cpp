#include "every_op.h"

#include "zellige/errors.h"

namespace zellige::test {

RandomProgram every_op_on_wild_values(uint64_t seed) {
  using enum ir::OpKind;
  constexpr int kDTypes = static_cast<int>(DType::F64) + 1, kWidth = 1000, kResults = 64;
  Dice dice(seed);
  Builder builder;
  Inputs inputs;
  const auto array = [&](DType dtype, int rows, bool writable) {
    inputs.emplace_back(HostArray(dice, dtype, {rows, kWidth}, HostArray::Layout::Ragged, 1, true));
    return builder.parameter(ir::Type::array(dtype, {rows, kWidth}, writable));
  };
  std::vector<ir::Value> sources, results;
  for (int i = 0; i < kDTypes; ++i) {
    sources.push_back(array(static_cast<DType>(i), 2, false));
    results.push_back(array(static_cast<DType>(i), kResults, true));
  }

  const ir::Value column = builder.new_value(ir::Type::scalar(DType::I32));
  std::vector<int> rows(kDTypes);
  const auto keep = [&](ir::Value value) {
    const int i = static_cast<int>(builder.type(value).dtype);
    builder.append(
        {Scatter, {results[i], builder.number(DType::I32, rows[i]++), column, value, builder.number(DType::Bool, 1)}});
  };
  const auto apply_all = [&](ir::Value source) {
    const DType dtype = builder.type(source).dtype;
    const auto element = [&](int row) {
      return builder.emit(Gather, {source, builder.number(DType::I32, row), column}, ir::Type::scalar(dtype));
    };
    const ir::Value a = element(0), b = element(1);
    for (int i = 0; i < kDTypes; ++i) keep(builder.cast(a, static_cast<DType>(i)));
    for (auto kind = Neg; kind <= Le; kind = static_cast<ir::OpKind>(static_cast<int>(kind) + 1)) {
      if (kind >= Exp2 && kind <= Erf) continue;
      try {
        keep(builder.elementwise(kind, kind < Add ? std::vector{a} : std::vector{a, b}));
      } catch (const CompileError&) {  // NOLINT(bugprone-empty-catch): the op does not take this dtype
      }
    }
  };
  const ir::Value count = builder.number(DType::I32, kWidth);
  builder.append({Grid, {count}, {}, {}, {builder.block({column}, [&] {
                    for (const ir::Value source : sources) apply_all(source);
                    return std::vector<ir::Value>();
                  })}});
  return {builder.finish(), std::move(inputs)};
}

}  // namespace zellige::test
