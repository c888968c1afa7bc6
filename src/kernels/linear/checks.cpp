#include "linear/checks.h"

#include "zellige/memory.h"

namespace zellige::linear {

Checks::Checks(std::string call, std::string_view first_name, const ArrayView& first) : call_(std::move(call)) {
  input(first_name, first);
}

void Checks::floats(std::string_view name, DType dtype) const {
  if (dtype != DType::F32 && dtype != DType::BF16 && dtype != DType::F16)
    refuse<TypeError>(name, " must be float32, bfloat16 or float16, not ", name_of(dtype), "; cast it");
}

void Checks::input(std::string_view name, const std::optional<ArrayView>& array) {
  if (!array) return;
  floats(name, array->dtype);
  seen_.emplace_back(name, *array);
  if (const auto& [first_name, first] = seen_.front(); array->device != first.device) {
    refuse(name, " is on ", to_string(array->device), ", but ", first_name, " is on ", to_string(first.device),
           "; move them to one device");
  }
}

void Checks::input(std::string_view name, const std::optional<ArrayView>& array, const Shape& shape,
                   std::optional<DType> dtype) {
  input(name, array);
  if (!array) return;
  const ArrayView wanted(nullptr, dtype.value_or(array->dtype), shape, array->device);
  if (wanted.dtype != array->dtype)
    refuse<TypeError>(name, " must be ", to_string(wanted), ", not ", to_string(*array));
  if (shape_of(*array) != shape) refuse(name, " must be ", to_string(wanted), ", not ", to_string(*array));
}

void Checks::output(std::string_view name, const std::optional<ArrayView>& array, const Shape& shape, DType dtype) {
  if (!array) return;
  input(name, array, shape, dtype);
  if (may_overlap_itself(*array)) refuse(name, " is written, but its strides make elements overlap");
  for (size_t i = 0; i + 1 < seen_.size(); ++i) {
    if (may_overlap(*array, seen_[i].second))
      refuse(name, " overlaps ", seen_[i].first, "; give the result its own memory");
  }
}

void Checks::gradient(std::string_view of, const std::optional<ArrayView>& gradient,
                      const std::optional<ArrayView>& array) {
  if (!gradient) return;
  if (!array) refuse("there is no ", of, ", so it has no gradient");
  output(concat("the gradient of ", of), gradient, shape_of(*array), array->dtype);
}

}  // namespace zellige::linear
