#include "zellige/recording.h"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "ir/text.h"
#include "passes/batch.h"
#include "runtime/kernel_access.h"
#include "runtime/memory.h"
#include "support/check.h"
#include "zellige/cache.h"
#include "zellige/precision.h"
#include "zellige/support.h"

namespace zellige {
namespace {

using Slice = Recording::Slice;

constexpr size_t kKernelsKept = 256;

// Recordings that differ only in their sizes share their kernels, and so their machine code.
Kernel shared_kernel(const std::string& key, const std::function<ir::Program()>& build) {
  static auto& kernels = *new LruCache<const Kernel>(kKernelsKept);
  return *kernels.get(key, [&] { return Kernel(build()); });
}

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  int64_t number(int64_t lowest = INT64_MIN, int64_t highest = INT64_MAX) {
    int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc() || value < lowest || value > highest) fail("a recorded call is damaged");
    take(end - rest_.data() + 1);
    return value;
  }

  int count() { return static_cast<int>(number(0, static_cast<int64_t>(rest_.size()))); }

  std::string_view take(size_t size) {
    if (size > rest_.size()) fail("a recorded call is cut short");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  Slice slice(int buffers) {
    Slice slice{static_cast<int>(number(-1, buffers - 1)), number(0), {}};
    const auto dtype = static_cast<DType>(number(0, static_cast<int>(DType::F64)));
    std::vector<int64_t> shape(number(0, kMaxRank)), strides(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = number(0);
      strides[axis] = number(-(int64_t{1} << 48), int64_t{1} << 48);
    }
    slice.view = {nullptr, dtype, shape, strides};
    return slice;
  }

 private:
  std::string_view rest_;
};

// Programs that JAX has exported hold this text. The number changes only if old text would be misread, the IR's
// included.
constexpr std::string_view kHeader = "zellige recording ";
constexpr int kFormat = 1;

int64_t checksum(std::string_view text) {
  return static_cast<int64_t>(crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size()));
}

// What follows the format's number, the CRC-32 and the length.
std::string_view checked_body(std::string_view text) {
  if (!text.starts_with(kHeader)) fail("a recorded call is damaged, or is older than format 1; trace it again");
  Reader reader(text.substr(kHeader.size()));
  if (const int64_t format = reader.number(1); format > kFormat) {
    fail("a call that was recorded by a newer zellige is in format ", format, ", and this one reads up to format ",
         kFormat, "; upgrade zellige");
  }
  const int64_t expected = reader.number();
  const std::string_view body = reader.take(reader.number(0));
  if (checksum(body) != expected) fail("a recorded call is damaged; trace it again");
  return body;
}

int64_t copies(const std::vector<int64_t>& sizes, uint32_t levels) {
  int64_t count = 1;
  for (size_t level = 0; level < sizes.size(); ++level) {
    if ((levels >> level & 1) != 0) count *= sizes[level];
    if (count > kMaxAxisSize) fail("at most ", kMaxAxisSize, " calls can be mapped into one");
  }
  return count;
}

template <class Action>
void for_each_launch(const Recording& recording, std::span<const Recording::Buffer> buffers, Device device,
                     const Action& action) {
  if (!std::ranges::equal(buffers, recording.bytes, {}, &Recording::Buffer::bytes))
    fail("the buffers of a call are not of the sizes that were recorded");
  const auto bind = [&](const Slice& slice) {
    ArrayView view = slice.view;
    view.device = device;
    if (slice.buffer < 0 || view.size() == 0) return view;
    char* base = static_cast<char*>(buffers[slice.buffer].data);
    view.data = base + slice.offset;
    const ByteSpan span = span_of(view);
    if (span.begin < base || span.begin - base + span.bytes > buffers[slice.buffer].bytes)
      fail("a recorded call is damaged");
    return view;
  };
  const AllowTf32 precision(recording.allows_tf32);
  for (const Recording::Launch& launch : recording.launches) {
    std::vector<Argument> arguments;
    arguments.reserve(launch.arguments.size());
    for (const auto& argument : launch.arguments) {
      if (const auto* slice = std::get_if<Slice>(&argument)) arguments.emplace_back(bind(*slice));
      if (const auto* integer = std::get_if<int64_t>(&argument)) arguments.emplace_back(*integer);
      if (const auto* real = std::get_if<double>(&argument)) arguments.emplace_back(*real);
    }
    try {
      action(launch.kernel, arguments);
    } catch (const CompileError& error) {
      fail<CompileError>(error.what(), ". If this call was traced on another machine, trace it on this one");
    }
  }
}

}  // namespace

void Recording::run(std::span<const Buffer> buffers, Device device, const Stream& stream) const {
  for_each_launch(*this, buffers, device,
                  [&](const Kernel& kernel, Arguments arguments) { kernel(arguments, stream); });
}

void Recording::load(Device device) const {
  constexpr uintptr_t kAlignment = 256;
  std::vector<Buffer> stand_ins;  // which lie one after another, and are never read
  uintptr_t address = kAlignment;
  for (const int64_t size : bytes) {
    stand_ins.push_back({reinterpret_cast<void*>(address), size});
    address += round_up(static_cast<uintptr_t>(size), kAlignment);
  }
  for_each_launch(*this, stand_ins, device, runtime::KernelAccess::load);
}

std::string Recording::serialize() const {
  std::string text = concat(bytes.size(), " ", read_only, " ", int{allows_tf32}, " ");
  for (const int64_t size : bytes) text += concat(size, " ");
  text += concat(launches.size(), "\n");
  for (const Launch& launch : launches) {
    const std::string& program = launch.kernel.text();
    text += concat(program.size(), "\n", program, launch.arguments.size(), "\n");
    for (const auto& argument : launch.arguments) {
      text += concat(argument.index(), " ");
      if (const auto* integer = std::get_if<int64_t>(&argument)) text += concat(*integer, " ");
      if (const auto* real = std::get_if<double>(&argument)) text += concat(std::bit_cast<int64_t>(*real), " ");
      if (const auto* slice = std::get_if<Slice>(&argument)) {
        const ArrayView& view = slice->view;
        text += concat(slice->buffer, " ", slice->offset, " ", static_cast<int>(view.dtype), " ", view.rank, " ");
        for (int axis = 0; axis < view.rank; ++axis) text += concat(view.shape[axis], " ", view.strides[axis], " ");
      }
    }
  }
  return concat(kHeader, kFormat, " ", checksum(text), " ", text.size(), "\n", text);
}

Recording Recording::parse(std::string_view text) {
  Reader reader(checked_body(text));
  Recording recording;
  const int buffers = reader.count();
  recording.read_only = static_cast<int>(reader.number(0, buffers));
  recording.allows_tf32 = reader.number(0, 1) != 0;
  for (int i = 0; i < buffers; ++i) recording.bytes.push_back(reader.number(0));
  for (int launches = reader.count(); launches > 0; --launches) {
    const std::string program(reader.take(reader.count()));
    Launch& launch =
        recording.launches.emplace_back(Launch{shared_kernel(program, [&] { return ir::parse(program); }), {}});
    for (int arguments = reader.count(); arguments > 0; --arguments) {
      const int64_t kind = reader.number(0, 2);
      if (kind == 0) launch.arguments.emplace_back(reader.slice(buffers));
      if (kind == 1) launch.arguments.emplace_back(reader.number());
      if (kind == 2) launch.arguments.emplace_back(std::bit_cast<double>(reader.number()));
    }
  }
  return recording;
}

Recording Recording::batched(const std::vector<int64_t>& sizes, std::vector<uint32_t> mapped, int outputs) const {
  if (sizes.size() > passes::kMaxBatchLevels) fail("at most ", passes::kMaxBatchLevels, " maps can be nested");
  const uint32_t all = (1u << sizes.size()) - 1;
  mapped.resize(read_only);
  mapped.resize(read_only + outputs, all);
  mapped.resize(bytes.size());

  // A launch is mapped if it touches a mapped buffer, and then so is all that it writes. A mask that is the same for
  // the whole nest is thus planned once.
  const auto is_mapped = [&](const Launch& launch) {
    return std::ranges::any_of(launch.arguments, [&](const auto& argument) {
      const auto* slice = std::get_if<Slice>(&argument);
      return slice != nullptr && slice->buffer >= 0 && mapped[slice->buffer] != 0;
    });
  };
  const auto writes = [](const Launch& launch, size_t index) {
    const ir::Program& program = runtime::KernelAccess::program_of(launch.kernel);
    return program.type(program.body.arguments[index]).writable;
  };
  for (std::vector<uint32_t> before; before != mapped;) {
    before = mapped;
    for (const Launch& launch : launches) {
      for (size_t i = 0; i < launch.arguments.size() && is_mapped(launch); ++i)
        if (writes(launch, i) && std::get<Slice>(launch.arguments[i]).buffer >= 0)
          mapped[std::get<Slice>(launch.arguments[i]).buffer] = all;
    }
  }

  Recording result = *this;
  for (size_t buffer = 0; buffer < bytes.size(); ++buffer) {
    if (__builtin_mul_overflow(bytes[buffer], copies(sizes, mapped[buffer]), &result.bytes[buffer]))
      fail("the mapped arrays are too large");
  }
  for (Launch& launch : result.launches) {
    if (!is_mapped(launch)) continue;
    std::vector<uint32_t> levels(launch.arguments.size());
    std::string key = concat(sizes.size(), ":");
    for (size_t i = 0; i < levels.size(); ++i) {
      auto* slice = std::get_if<Slice>(&launch.arguments[i]);
      if (slice != nullptr) levels[i] = slice->buffer >= 0 ? mapped[slice->buffer] : writes(launch, i) ? all : 0;
      key += concat(levels[i], ",");
      if (levels[i] == 0) continue;
      slice->view = slice->view.insert_axis(0);
      slice->view.shape[0] = copies(sizes, levels[i]);
      slice->view.strides[0] = slice->buffer < 0 ? 0 : bytes[slice->buffer] / bytes_of(slice->view.dtype);
    }
    launch.arguments.insert(launch.arguments.end(), sizes.begin(), sizes.end());
    launch.kernel = shared_kernel(key + launch.kernel.text(), [&] {
      return passes::batch(runtime::KernelAccess::program_of(launch.kernel), static_cast<int>(sizes.size()), levels);
    });
  }
  return result;
}

}  // namespace zellige
