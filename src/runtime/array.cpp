#include "zellige/array.h"

#include <algorithm>

#include "runtime/cuda/memory.h"
#include "runtime/memory.h"
#include "support/check.h"

namespace zellige {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 56;

std::string print_sizes(const int64_t* sizes, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += concat(i == 0 ? "" : ", ", sizes[i]);
  return "[" + text + "]";
}

void set_shape(ArrayView& array, const std::vector<int64_t>& shape) {
  if (shape.size() > kMaxRank) fail("an array may have at most ", kMaxRank, " axes, not ", shape.size());
  array.rank = static_cast<int>(shape.size());
  int64_t count = 1;
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    const int64_t size = array.shape[axis] = shape[axis];
    array.strides[axis] = count;
    if (size < 0 || size > kMaxAxisSize || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) ||
        count > kMaxBytes) {
      fail("an array cannot have the shape ", print_sizes(shape.data(), shape.size()), ": each size must be from 0 to ",
           kMaxAxisSize, ", and their product at most 2^56");
    }
  }
}

}  // namespace

std::string to_string(Device device) {
  return device.is_cuda() ? concat("cuda:", device.index) : device.is_cpu() ? "cpu" : "a trace";
}

std::string to_string(const ArrayView& array) {
  return concat(name_of(array.dtype), print_sizes(array.shape.data(), array.rank), " on ", to_string(array.device));
}

ArrayView::ArrayView(const void* data, DType dtype, const std::vector<int64_t>& shape, Device device)
    : data(const_cast<void*>(data)), dtype(dtype), device(device) {
  set_shape(*this, shape);
}

ArrayView::ArrayView(const void* data, DType dtype, const std::vector<int64_t>& shape,
                     const std::vector<int64_t>& strides, Device device)
    : ArrayView(data, dtype, shape, device) {
  if (strides.size() != shape.size())
    fail("an array of ", shape.size(), " axes cannot have ", strides.size(), " strides");
  std::copy(strides.begin(), strides.end(), this->strides.begin());
}

bool ArrayView::operator==(const ArrayView& other) const {
  bool same = data == other.data && dtype == other.dtype && device == other.device && rank == other.rank;
  for (int axis = 0; same && axis < rank; ++axis)
    same = shape[axis] == other.shape[axis] && (strides[axis] == other.strides[axis] || shape[axis] <= 1);
  return same;
}

int64_t ArrayView::size() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

ArrayView ArrayView::swap_axes(int a, int b) const {
  if (std::min(a, b) < 0 || std::max(a, b) >= rank) fail("cannot swap axes ", a, " and ", b, " of ", to_string(*this));
  ArrayView result = *this;
  std::swap(result.shape[a], result.shape[b]);
  std::swap(result.strides[a], result.strides[b]);
  return result;
}

ArrayView ArrayView::insert_axis(int axis) const {
  if (axis < 0 || axis > rank || rank == kMaxRank) fail("cannot insert axis ", axis, " into ", to_string(*this));
  ArrayView result = *this;
  for (int i = result.rank++; i > axis; --i) {
    result.shape[i] = shape[i - 1];
    result.strides[i] = strides[i - 1];
  }
  result.shape[axis] = 1;
  result.strides[axis] = 0;
  return result;
}

Array Array::empty(DType dtype, const std::vector<int64_t>& shape, Device device, const Stream& stream) {
  if (!device.is_cuda() && !device.is_cpu()) return scratch_array(dtype, shape, device, stream);
  ArrayView view(nullptr, dtype, shape, device);
  const size_t bytes = std::max<int64_t>(view.size(), 1) * bytes_of(dtype);
  std::shared_ptr<void> owner =
      device.is_cuda() ? runtime::cuda::allocate(device, bytes, stream.handle) : runtime::allocate_on_host(bytes);
  view.data = owner.get();
  return {view, std::move(owner)};
}

}  // namespace zellige
