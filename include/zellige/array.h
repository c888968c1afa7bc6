#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "zellige/dtype.h"

namespace zellige {

inline constexpr int kMaxRank = 8;
inline constexpr int64_t kMaxAxisSize = INT32_MAX;

struct Device {
  // Abstract is private to zellige: it is where arrays are while a framework traces them.
  enum class Kind : uint8_t { Cpu, Cuda, Abstract };
  Kind kind = Kind::Cpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Kind::Cuda, index}; }
  bool is_cpu() const { return kind == Kind::Cpu; }
  bool is_cuda() const { return kind == Kind::Cuda; }
  bool operator==(const Device&) const = default;
};

std::string to_string(Device device);

// Where a call on a GPU runs and gets its temporary memory. Calls on a CPU ignore it.
struct Stream {
  void* handle = nullptr;  // a CUstream; null is the default stream
  // Returns device memory, aligned to 256 bytes, that lasts until the call's work on this stream is done. If empty,
  // zellige uses the driver's stream-ordered pool.
  std::function<void*(size_t bytes)> allocate;
};

// An array that someone else owns. Strides count elements and may be zero or negative.
struct ArrayView {
  void* data = nullptr;
  DType dtype = DType::F32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  ArrayView() = default;
  // A dense row-major array.
  ArrayView(const void* data, DType dtype, const std::vector<int64_t>& shape, Device device = {});
  ArrayView(const void* data, DType dtype, const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
            Device device = {});

  // The same elements of the same memory.
  bool operator==(const ArrayView& other) const;

  int64_t size() const;
  ArrayView swap_axes(int a, int b) const;
  ArrayView insert_axis(int axis) const;
};

// Such as "float32[2, 8, 64] on cpu".
std::string to_string(const ArrayView& array);

// A view that shares the ownership of its memory.
class Array : public ArrayView {
 public:
  Array() = default;
  Array(const ArrayView& view, std::shared_ptr<void> owner) : ArrayView(view), owner_(std::move(owner)) {}

  // Dense and uninitialised. On a GPU it is allocated and freed in the order of `stream`, which must outlive it.
  static Array empty(DType dtype, const std::vector<int64_t>& shape, Device device = {}, const Stream& stream = {});

  const std::shared_ptr<void>& owner() const { return owner_; }

 private:
  std::shared_ptr<void> owner_;
};

}  // namespace zellige
