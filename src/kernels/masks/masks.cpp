#include <algorithm>

#include "masks/mask_data.h"
#include "zellige/support.h"

namespace zellige {

using lang::Expr;
using masking::MaskData;
using Parameters = std::vector<Expr>;
using enum masking::Parameter;

namespace {

template <class T>
void extend(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

// Its planner, and the check of its reads, must fit in a kernel.
constexpr size_t kMaxOperations = 30'000;

void require_few_enough(size_t operations) {
  if (operations > kMaxOperations) {
    fail<CompileError>("a mask may have at most ", kMaxOperations, " operations, and this one has ", operations,
                       "; put the numbers of its many parts in a table, or pass a bool array");
  }
}

Mask combine(const Mask& first, const Mask& second, Expr (*join)(const Expr&, const Expr&)) {
  MaskData a = MaskData::copy_of(first);
  const MaskData b = MaskData::copy_of(second);
  require_few_enough(a.function.operations() + b.function.operations());
  const auto body = [&](const Parameters& all) {
    const auto split = all.begin() + kParameters + static_cast<int>(a.host_masks.size());
    Parameters for_b(all.begin(), all.begin() + kParameters);
    for_b.insert(for_b.end(), split, all.end());
    const Expr left = a.function({all.begin(), split});
    return join(left, b.function(for_b));
  };
  a.function = MaskData::trace(body, a.host_masks.size() + b.host_masks.size());
  extend(a.host_masks, b.host_masks);
  extend(a.dense_shapes, b.dense_shapes);
  extend(a.buffers, b.buffers);
  a.holds_host_answers |= b.holds_host_answers;
  a.plan = nullptr;
  if (a.sort_keys.empty()) a.sort_keys = b.sort_keys;
  a.seeks_sort_keys &= b.seeks_sort_keys;
  return MaskData::wrap(std::move(a));
}

// A table of one row serves the whole batch.
Expr by_sample(const lang::Table& table, const Expr& b, const Expr& position) {
  if (table.array().rank == 1) return table(position);
  return table(table.array().shape[0] == 1 ? lang::constant(0, DType::I64) : b, position);
}

void require_within(std::string_view op, std::string_view name, int64_t value, int64_t low) {
  // Far above any length, and far below overflow.
  constexpr int64_t kHighest = int64_t{1} << 62;
  if (value < low || value > kHighest) fail("[", op, "] ", name, " must be from ", low, " to 2^62, not ", value);
}

constexpr int64_t kLowest = -(int64_t{1} << 62);

}  // namespace

MaskData MaskData::copy_of(const Mask& mask) {
  return mask.data_ ? *mask.data_ : MaskData{trace([](const Parameters&) { return true; })};
}

bool MaskData::does_nothing() const {
  static const std::string& always = *new std::string(copy_of({}).function.text());
  return sort_keys.empty() && seeks_sort_keys && function.text() == always;
}

std::vector<lang::Function> MaskData::functions() const {
  std::vector<lang::Function> all{function};
  extend(all, sort_keys);
  return all;
}

void MaskData::replace_tables(const std::function<Array(const Array&)>& replace) {
  function = function.with_tables(replace);
  for (lang::Function& key : sort_keys) key = key.with_tables(replace);
}

Mask MaskData::wrap(MaskData data) {
  Mask mask;
  mask.data_ = std::make_shared<const MaskData>(std::move(data));
  return mask;
}

lang::Function MaskData::trace(const lang::Function::Body& body, size_t extra) {
  std::vector<DType> dtypes(kParameters, DType::I64);
  dtypes.resize(kParameters + extra, DType::Bool);
  return lang::Function::trace(dtypes, body);
}

Mask Mask::traced(const Body& body) {
  const lang::Function function =
      MaskData::trace([&](const Parameters& at) { return body(at[kBatch], at[kHead], at[kQuery], at[kKey]); });
  if (function.result_dtype() != DType::Bool) {
    fail<CompileError>("a mask must return a boolean, not ", name_of(function.result_dtype()),
                       "; compare the value with something");
  }
  require_few_enough(function.operations());
  return MaskData::wrap({function});
}

Mask Mask::dense(const lang::Table& visible) {
  const Array& array = visible.array();
  if (array.dtype != DType::Bool)
    fail<TypeError>("a mask array must be bool, not ", to_string(array),
                    "; an additive bias belongs in a score function");
  if (array.rank > 4) fail("a mask array must broadcast to [B, Hq, Sq, Sk], unlike ", to_string(array));
  // An axis of size 1 is dropped, so that the mask does not count as reading its index.
  constexpr masking::Parameter kAxes[] = {kBatch, kHead, kRow, kKey};
  std::array<int64_t, 4> shape{1, 1, 1, 1};
  std::vector<int64_t> sizes, strides;
  std::vector<masking::Parameter> axes;
  for (int axis = 0; axis < array.rank; ++axis) {
    shape[4 - array.rank + axis] = array.shape[axis];
    if (array.shape[axis] == 1 || (array.strides[axis] == 0 && array.shape[axis] > 0)) continue;
    sizes.push_back(array.shape[axis]);
    strides.push_back(array.strides[axis]);
    axes.push_back(kAxes[4 - array.rank + axis]);
  }
  const lang::Table table(Array({array.data, array.dtype, sizes, strides, array.device}, array.owner()));
  const auto body = [&](const Parameters& at) {
    Parameters indices;
    for (const masking::Parameter axis : axes) indices.push_back(at[axis]);
    return table.at(indices);
  };
  return MaskData::wrap({MaskData::trace(body), {}, {shape}});
}

Mask Mask::on_host(HostMask mask) {
  if (!mask.fill) fail("a HostMask needs its `fill` function");
  return MaskData::wrap({MaskData::trace([](const Parameters& all) { return all.back(); }, 1), {std::move(mask)}});
}

Expr Mask::operator()(const Expr& b, const Expr& h, const Expr& i, const Expr& j) const {
  if (!data_) return true;
  if (!data_->host_masks.empty() || !data_->dense_shapes.empty() || data_->holds_host_answers ||
      !data_->buffers.empty())
    fail<CompileError>(
        "a mask array, lists of blocks, a host mask or a plan on a GPU cannot be called in a function; combine it "
        "with & or |");
  return data_->function({b, h, i, j, i});
}

Mask operator&(const Mask& a, const Mask& b) {
  if (!a.data_ || !b.data_) return a.data_ ? a : b;
  return combine(a, b, lang::operator&);
}

Mask operator|(const Mask& a, const Mask& b) { return combine(a, b, lang::operator|); }

Mask operator~(const Mask& mask) {
  return combine(mask, {}, [](const Expr& visible, const Expr&) { return ~visible; });
}

Mask masking::same_segment(const ArrayView& q_ids, const ArrayView& kv_ids) {
  return MaskData::wrap({MaskData::trace([&](const Parameters& at) {
    const Expr id = by_sample(lang::Table(q_ids), at[kBatch], at[kRow]);
    return id == by_sample(lang::Table(kv_ids), at[kBatch], at[kKey]);
  })});
}

namespace masks {

Mask causal(int64_t offset) {
  require_within("causal", "offset", offset, kLowest);
  return [=](const Expr&, const Expr&, const Expr& i, const Expr& j) { return j <= i + offset; };
}

Mask window(int64_t left, int64_t right) {
  require_within("window", "left", left, kLowest);
  require_within("window", "right", right, kLowest);
  if (left < -right)
    fail("[window] no key lies from i - ", left, " to i + ", right, "; left + right must be 0 or more");
  return [=](const Expr&, const Expr&, const Expr& i, const Expr& j) { return (i - left <= j) & (j <= i + right); };
}

Mask chunked(int64_t size) {
  require_within("chunked", "size", size, 1);
  return
      [=](const Expr&, const Expr&, const Expr& i, const Expr& j) { return floor_div(i, size) == floor_div(j, size); };
}

Mask prefix(int64_t length) {
  require_within("prefix", "length", length, 0);
  return [=](const Expr&, const Expr&, const Expr&, const Expr& j) { return j < length; };
}

Mask prefix(const lang::Table& lengths) {
  const Array& array = lengths.array();
  if (!is_integer(array.dtype)) fail<TypeError>("[prefix] lengths must be integers, not ", to_string(array));
  if (array.rank > 1) fail("[prefix] lengths must have shape [] or [B], not ", to_string(array));
  return [&](const Expr& b, const Expr&, const Expr&, const Expr& j) {
    return j < (array.rank == 0 ? lengths() : lengths(array.shape[0] == 1 ? lang::constant(0, DType::I64) : b));
  };
}

Mask documents(const lang::Table& ids) {
  if (ids.array().rank != 1 && ids.array().rank != 2)
    fail("[documents] ids must have shape [S] or [B, S], not ", to_string(ids.array()));
  return [&](const Expr& b, const Expr&, const Expr& i, const Expr& j) {
    return by_sample(ids, b, i) == by_sample(ids, b, j);
  };
}

Mask blocks(const lang::Table& indices, int64_t queries, int64_t keys) {
  const Array& array = indices.array();
  if (!is_integer(array.dtype)) fail<TypeError>("[blocks] indices must be integers, not ", to_string(array));
  if (array.rank < 2 || array.rank > 4)
    fail("[blocks] indices must broadcast to [B, Hq, query blocks, k], unlike ", to_string(array));
  for (const int64_t size : {queries, keys}) require_within("blocks", "size", size, 1);
  std::array<int64_t, 4> shape{1, 1, 1, 1};
  const auto body = [&](const Parameters& at) {
    Parameters list;
    for (int axis = 0; axis + 2 < array.rank; ++axis) {
      const int parameter = 4 - array.rank + axis;  // kBatch or kHead
      shape[parameter] = array.shape[axis];
      const bool is_shared = array.shape[axis] == 1 || (array.strides[axis] == 0 && array.shape[axis] > 0);
      list.push_back(is_shared ? lang::constant(0, DType::I64) : at[parameter]);
    }
    list.push_back(floor_div(at[kRow], queries));
    return indices.lists(list, at[kKey], std::min(keys, kMaxLength));
  };
  const lang::Function function = MaskData::trace(body);
  return MaskData::wrap({function, {}, {shape}});
}

}  // namespace masks

}  // namespace zellige
