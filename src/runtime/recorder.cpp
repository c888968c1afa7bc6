// An abstract array's pointer is never followed. Its high bits name the buffer, and its low bits are the offset.
#include "runtime/recorder.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "support/check.h"
#include "zellige/precision.h"

namespace zellige {
namespace {

constexpr int kOffsetBits = 40;
constexpr uintptr_t kNames = uintptr_t{1} << 22;
constexpr int64_t kScratchAlignment = 256;

uintptr_t name_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) >> kOffsetBits; }
int64_t offset_of(const void* pointer) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(pointer) - (name_of(pointer) << kOffsetBits));
}

void* fresh_pointer(size_t bytes) {
  static std::atomic<uintptr_t> count{0};
  if (bytes >> kOffsetBits != 0) fail("a traced array must be smaller than 1 TiB, not ", bytes, " bytes");
  return reinterpret_cast<void*>((count++ % kNames + 1) << kOffsetBits);
}

class Recorder {
 public:
  enum class Role : uint8_t { Input, Constant, Output, Scratch };

  explicit Recorder(Target target) : target(std::move(target)) {}

  static Recorder& of(const Stream& stream) {
    if (stream.handle == nullptr)
      fail("this needs the values of arrays that are being traced; do it outside the trace");
    return *static_cast<Recorder*>(stream.handle);
  }

  void add(Role role, const void* pointer, int64_t bytes) {
    ZL_ASSERT(std::ranges::count(buffers_, name_of(pointer), &Buffer::name) == 0, "two buffers have one name");
    buffers_.push_back({role, name_of(pointer), bytes, {}});
  }

  void upload(void* to, const void* from, size_t bytes) {
    Buffer& buffer = buffers_[find(to)];
    if (buffer.role == Role::Scratch) {
      buffer.role = Role::Constant;
      buffer.contents = Array::empty(DType::U8, {buffer.bytes});
      std::memset(buffer.contents.data, 0, buffer.bytes);
    }
    ZL_ASSERT(buffer.role == Role::Constant && offset_of(to) + bytes <= buffer.bytes);
    std::memcpy(static_cast<char*>(buffer.contents.data) + offset_of(to), from, bytes);
  }

  void launch(const Kernel& kernel, Arguments arguments) {
    launches_.emplace_back(kernel, std::vector(arguments.begin(), arguments.end()));
  }

  Recorded finish() {
    std::ranges::stable_sort(buffers_, {}, &Buffer::role);
    Recorded result;
    result.recording.allows_tf32 = AllowTf32::is_allowed();
    for (const Buffer& buffer : buffers_) {
      result.recording.bytes.push_back(buffer.bytes);
      result.recording.read_only += buffer.role <= Role::Constant;
      if (buffer.role == Role::Constant) result.constants.push_back(buffer.contents);
    }
    for (const auto& [kernel, arguments] : launches_) {
      Recording::Launch& launch = result.recording.launches.emplace_back(Recording::Launch{kernel, {}});
      for (const Argument& argument : arguments)
        std::visit([&](const auto& value) { launch.arguments.emplace_back(recorded(value)); }, argument);
    }
    return result;
  }

  const Target target;

 private:
  struct Buffer {
    Role role;
    uintptr_t name;
    int64_t bytes;
    Array contents;
  };

  int find(const void* pointer) const {
    const auto found = std::ranges::find(buffers_, name_of(pointer), &Buffer::name);
    if (found == buffers_.end()) fail("a mask or a score reads a traced array that is not an input of this call");
    return static_cast<int>(found - buffers_.begin());
  }

  template <class Number>
  static Number recorded(Number number) {
    return number;
  }

  Recording::Slice recorded(const ArrayView& array) const {
    Recording::Slice slice{array.data == nullptr ? -1 : find(array.data), offset_of(array.data), array};
    slice.view.data = nullptr;
    return slice;
  }

  std::vector<Buffer> buffers_;
  std::vector<std::pair<Kernel, std::vector<Argument>>> launches_;
};

}  // namespace

ArrayView abstract_array(DType dtype, const std::vector<int64_t>& shape) {
  ArrayView array(nullptr, dtype, shape, {Device::Kind::Abstract});
  array.data = fresh_pointer(array.size() * bytes_of(dtype));
  return array;
}

Recorded record(const Target& target, const std::vector<ArrayView>& inputs, const std::vector<ArrayView>& outputs,
                const std::function<void(const Stream&)>& body) {
  Recorder recorder(target);
  for (const ArrayView& input : inputs)
    recorder.add(Recorder::Role::Input, input.data, input.size() * bytes_of(input.dtype));
  for (const ArrayView& output : outputs)
    recorder.add(Recorder::Role::Output, output.data, output.size() * bytes_of(output.dtype));
  body({&recorder});
  return recorder.finish();
}

const Target& runtime::recorded_target(const Stream& stream) { return Recorder::of(stream).target; }

void* runtime::record_allocation(size_t bytes, const Stream& stream) {
  void* pointer = fresh_pointer(bytes);
  // Whole multiples, so that the copies of a batched recording stay aligned.
  const int64_t padded = (static_cast<int64_t>(bytes) + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
  Recorder::of(stream).add(Recorder::Role::Scratch, pointer, padded);
  return pointer;
}

void runtime::record_upload(void* to, const void* from, size_t bytes, const Stream& stream) {
  Recorder::of(stream).upload(to, from, bytes);
}

void runtime::record_launch(const Kernel& kernel, Arguments arguments, const Stream& stream) {
  Recorder::of(stream).launch(kernel, arguments);
}

}  // namespace zellige
