#include "recurrent/call.h"

#include <algorithm>

#include "recurrent/finish.h"
#include "zellige/memory.h"

namespace zellige::recurrent {
namespace {

constexpr int kFewTokens = 2;  // of the average sequence
constexpr int kBlocksPerMultiprocessor = 2, kIndicesPerThread = 4;

}  // namespace

using linear::shape_of;

Call::Call(std::string name, std::string_view values_name, const ArrayView& values,
           const std::vector<const char*>& axes, const RecurrentOptions& options)
    : name_(std::move(name)),
      options_(options),
      values_(values),
      checks_(name_, values_name, values),
      site_(values.device, options.stream) {
  require_axes(values_name, values, axes);
  inputs_.push_back({values_name, values, true});
  pass(Role::Input, values_name, values);
  sequences_ = values.shape[0];
  if (options.cu_seqlens) check_sequences();
}

void Call::check_sequences() {
  const ArrayView& table = *options_.cu_seqlens;
  if (table.dtype != DType::I32 && table.dtype != DType::I64)
    checks_.refuse<TypeError>("cu_seqlens must be int32 or int64, not ", name_of(table.dtype));
  if (table.rank != 1 || table.shape[0] == 0)
    checks_.refuse("cu_seqlens must be [sequences + 1], not ", to_string(table));
  if (table.device != values_.device) {
    checks_.refuse("cu_seqlens is on ", to_string(table.device), ", but ", inputs_[0].name, " is on ",
                   to_string(values_.device), "; move them to one device");
  }
  if (values_.shape[0] != 1) {
    checks_.refuse("with cu_seqlens the sequences lie end to end in a batch of 1, but ", inputs_[0].name, " is ",
                   to_string(values_));
  }
  sequences_ = table.shape[0] - 1;
  pass(Role::Input, "cu_seqlens", table);
  may_have_strays_ = !table.device.is_cpu() || is_precompiling();
  if (!table.device.is_cpu()) return;

  const int64_t length = values_.shape[1];
  int64_t last = 0;
  for (int64_t i = 0; i <= sequences_; ++i) {
    const int64_t entry = integer_at(table, {i});
    if (entry < last || entry > length) {
      checks_.refuse("cu_seqlens[", i, "] is ", entry, ", but must be from ", last, " to ", length,
                     ": the sequences run forwards, within the tokens");
    }
    last = entry;
  }
  may_have_strays_ |= integer_at(table, {0}) > 0 || last < length;
}

bool Call::has_few_tokens() const { return values_.shape[0] * values_.shape[1] <= kFewTokens * sequences_; }

int64_t Call::parts_to_fill(int64_t pieces, int64_t most) const {
  const int threads = cpu_threads();
  const int slots = !is_cpu()      ? kBlocksPerMultiprocessor * site_.target.multiprocessors
                    : threads == 1 ? 1
                                   : kIndicesPerThread * threads;
  return std::max<int64_t>(std::min(ceil_div(slots, std::max<int64_t>(sequences_ * pieces, 1)), most), 1);
}

void Call::require_axes(std::string_view name, const ArrayView& array, const std::vector<const char*>& axes) const {
  if (array.rank != axes.size()) {
    std::string wanted;
    for (const char* axis : axes) wanted += concat(wanted.empty() ? "" : ", ", axis);
    checks_.refuse(name, " must be [", wanted, "], not ", to_string(array));
  }
  for (int axis = std::string_view(axes[0]) == "batch" ? 2 : 0; axis < array.rank; ++axis)
    if (array.shape[axis] == 0) checks_.refuse(name, " is ", to_string(array), ", but ", axes[axis], " may not be 0");
}

int Call::state_size(std::string_view what, int64_t size) const {
  if (size > kMaxStateSize) checks_.refuse(what, " may be at most ", kMaxStateSize, ", not ", size);
  return static_cast<int>(size);
}

void Call::pass(Role role, std::string_view name, const OptionalView& array) {
  if (!array) return;
  signature_.push_back({role, name, array->dtype, array->rank});
  arguments_.emplace_back(*array);
}

void Call::input(std::string_view name, const OptionalView& array, const Shape& shape) {
  if (!array) return;
  checks_.input(name, array, shape);
  inputs_.push_back({name, *array});
  pass(Role::Input, name, array);
}

void Call::token_input(std::string_view name, const OptionalView& array, Shape shape) {
  if (!array) return;
  shape.insert(shape.begin(), {values_.shape[0], values_.shape[1]});
  input(name, array, shape);
  inputs_.back().has_tokens = true;
}

void Call::number(std::string_view name, const Argument& value) {
  signature_.push_back({Role::Number, name, std::holds_alternative<double>(value) ? DType::F32 : DType::I64, 0});
  arguments_.push_back(value);
}

void Call::state(Shape shape) {
  shape.insert(shape.begin(), sequences_);
  state_shape_ = std::move(shape);
  input("initial_state", options_.initial_state, state_shape_);
}

RecurrentResult Call::allocate(DType state_dtype) const {
  return {Array::empty(values_.dtype, shape_of(values_), site_.device, site_.stream),
          Array::empty(state_dtype, state_shape_, site_.device, site_.stream)};
}

void Call::results(const RecurrentViews& results) {
  checks_.output("out", results.out, shape_of(values_), results.out.dtype);
  pass(Role::Result, "out", results.out);
  written_.push_back({"out", results.out, true});
  if (!results.final_state) return;
  checks_.output("final_state", results.final_state, state_shape_, results.final_state->dtype);
  pass(Role::Result, "final_state", results.final_state);
  written_.push_back({"final_state", *results.final_state});
}

void Call::cotangents(const RecurrentViews& cotangents, const OptionalView& initial_state_gradient) {
  checks_.input("the cotangent of out", cotangents.out, shape_of(values_));
  checks_.input("the cotangent of final_state", cotangents.final_state, state_shape_);
  pass(Role::Cotangent, "out", cotangents.out);
  pass(Role::Cotangent, "final_state", cotangents.final_state);
  gradient("initial_state", initial_state_gradient);
}

const Call::Known* Call::check_gradient(std::string_view of, const OptionalView& gradient) {
  const auto found = std::ranges::find(inputs_, of, &Known::name);
  const Known* input = found == inputs_.end() ? nullptr : &*found;
  checks_.gradient(of, gradient, input ? OptionalView(input->array) : std::nullopt);
  if (input && gradient) written_.push_back({of, *gradient, input->has_tokens});
  return input;
}

ArrayView Call::temporary(DType dtype, const Shape& shape) {
  return temporaries_.emplace_back(site_.scratch(dtype, shape));
}

// One kernel serves whichever gradients are wanted, since they share nearly all their work.
void Call::gradient(std::string_view of, const OptionalView& gradient) {
  if (const Known* input = check_gradient(of, gradient))
    pass(Role::Gradient, of, gradient ? *gradient : temporary(input->array.dtype, shape_of(input->array)));
}

void Call::gradient_in_parts(std::string_view of, const OptionalView& gradient, int64_t parts) {
  const Known* input = check_gradient(of, gradient);
  if (!input) return;
  if (gradient && gradient->dtype == DType::F32 && parts == 1 && !is_precompiling())
    return pass(Role::Gradient, of, gradient->insert_axis(0));
  Shape shape = shape_of(input->array);
  shape.insert(shape.begin(), parts);
  const ArrayView all = temporary(DType::F32, shape);
  pass(Role::Gradient, of, all);
  if (gradient) written_.back().parts = all;
}

void Call::finish() const {
  for (const Known& each : written_)
    if (each.parts) add_up(site_, each.array, *each.parts);
  if (!may_have_strays_ || !options_.cu_seqlens) return;
  const Strays strays(site_, *options_.cu_seqlens, values_.shape[1]);
  for (const Known& each : written_) strays.fill(each.array, each.has_tokens);
}

}  // namespace zellige::recurrent
