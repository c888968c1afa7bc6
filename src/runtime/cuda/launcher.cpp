#include "runtime/cuda/launcher.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "ir/evaluate.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/memory.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/work_counters.h"
#include "support/check.h"
#include "zellige/support.h"

namespace zellige::runtime::cuda {
namespace {

using zellige::cuda::KernelLaunch;
using zellige::cuda::Module;
using zellige::cuda::Parameter;
using zellige::cuda::TensorMapLayout;

MapElement map_element(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::I8:
    case DType::U8:
    case DType::F8E4M3:
    case DType::F8E5M2:
      return MapElement::U8;
    case DType::I16:
    case DType::U16:
      return MapElement::U16;
    case DType::I32:
      return MapElement::I32;
    case DType::U32:
      return MapElement::U32;
    case DType::I64:
      return MapElement::I64;
    case DType::F16:
      return MapElement::F16;
    case DType::BF16:
      return MapElement::BF16;
    case DType::F32:
      return MapElement::F32;
    case DType::F64:
      return MapElement::F64;
  }
  ZL_UNREACHABLE("unknown dtype");
}

MapSwizzle map_swizzle(int bytes) {
  if (bytes == 128) return MapSwizzle::Bytes128;
  if (bytes == 64) return MapSwizzle::Bytes64;
  return bytes == 32 ? MapSwizzle::Bytes32 : MapSwizzle::None;
}

void encode(const ContextScope& context, TensorMap& map, const ArrayView& array, const TensorMapLayout& layout) {
  const size_t rank = layout.axes.size();
  ZL_ASSERT(rank >= 1 && rank <= kMaxMapRank && layout.box.size() == rank);
  uint64_t sizes[kMaxMapRank] = {}, strides[kMaxMapRank] = {};
  uint32_t box[kMaxMapRank] = {};
  const uint32_t steps[kMaxMapRank] = {1, 1, 1, 1, 1};
  uint64_t covered = 0;  // bytes, by the dimensions so far
  for (size_t i = 0; i < rank; ++i) {
    sizes[i] = array.shape[layout.axes[i]];
    box[i] = layout.box[i];
    // The stride of an axis of size 1 is never used, but cuda.h asks that it too cover the dimensions before it.
    const uint64_t stride = i > 0 && sizes[i] == 1 ? std::min(round_up(covered, kMapStrideUnit), kMaxMapStride)
                                                   : array.strides[layout.axes[i]] * bytes_of(array.dtype);
    covered = std::max(covered, stride * sizes[i]);
    if (i > 0) strides[i - 1] = stride;
  }
  context->encode_tensor_map(&map, map_element(array.dtype), rank, array.data, sizes, strides, box, steps,
                             kMapNoInterleave, map_swizzle(layout.swizzle_bytes), kMapPromote128Bytes, kMapFillZeros);
}

// Unloading a module waits for the whole device, so each one stays for good, and is shared by all that need it.
// Loading may wait for the device too, whose kernels may wait for another GPU's, so no two devices share a lock.
void* load_module(Device device, std::string cubin, const std::string& name) {
  struct Modules {
    std::mutex mutex;
    std::map<std::string, void*> by_cubin;
  };
  const ContextScope context(device);
  static auto* const devices = new std::deque<Modules>(device_count());
  Modules& modules = (*devices)[device.index];
  const std::lock_guard lock(modules.mutex);
  auto& [image, module] = *modules.by_cubin.try_emplace(std::move(cubin)).first;
  if (!module) check(context->load_module.attempt(&module, image.data()), context->load_module.name(), name);
  return module;
}

class Launcher : public Executable {
 public:
  Launcher(const ir::Program& program, const Module& module, Device device)
      : device_(device), types_(program.types), launches_(module.launches) {
    if (launches_.empty()) return;
    const std::string& architecture = properties_of(device).target.architecture;
    void* loaded =
        load_module(device, cubin_to_run(program.name, module.prelude + module.kernels, architecture), program.name);
    const ContextScope context(device);
    for (const KernelLaunch& launch : launches_) {
      // Under lazy loading, it is this call that puts the kernel on the device.
      context->module_function(&functions_.emplace_back(), loaded, launch.name.c_str());
      context->set_function_attribute(functions_.back(), kFunctionMaxDynamicSharedBytes, launch.shared_bytes);
      if (std::ranges::count(launch.parameters, Parameter::Kind::WorkCounter, &Parameter::kind) > 0)
        reserve_work_counter(device);
    }
  }

  void run_grid(int grid, int32_t count, const ir::Frame& frame, const Stream& stream) const override {
    const KernelLaunch& launch = launches_[grid];
    const ContextScope context(device_);
    // The driver copies the parameters at launch. A slot is large enough for any kind.
    std::vector<TensorMap> slots(launch.parameters.size());
    std::vector<void*> addresses(slots.size());
    const int resident = launch.blocks_per_multiprocessor * properties_of(device_).multiprocessors;
    const int blocks = resident ? std::min(count, resident) : count;
    std::shared_ptr<void> workspace;
    for (size_t i = 0; i < slots.size(); ++i) {
      const Parameter& parameter = launch.parameters[i];
      uint64_t& word = slots[i].opaque[0];  // little-endian, so it also holds narrower values
      addresses[i] = &slots[i];
      switch (parameter.kind) {
        case Parameter::Kind::Scalar:
          ir::write_element(&word, types_[parameter.value.id].dtype, frame.scalar(parameter.value));
          break;
        case Parameter::Kind::Pointer:
          word = reinterpret_cast<uintptr_t>(frame.array(parameter.value).data);
          break;
        case Parameter::Kind::Size:
          word = frame.array(parameter.value).shape[parameter.axis];
          break;
        case Parameter::Kind::Stride:
          word = frame.array(parameter.value).strides[parameter.axis];
          break;
        case Parameter::Kind::TensorMap:
          encode(context, slots[i], frame.array(parameter.value), parameter.map);
          break;
        case Parameter::Kind::Count:
          word = count;
          break;
        case Parameter::Kind::WorkCounter:
          word = reinterpret_cast<uintptr_t>(work_counter_for(context, device_, stream.handle));
          break;
        case Parameter::Kind::Workspace:
          workspace = allocate_scratch(device_, static_cast<size_t>(blocks) * launch.workspace_bytes, stream);
          word = reinterpret_cast<uintptr_t>(workspace.get());
          break;
      }
    }
    const int result = context->launch.attempt(functions_[grid], blocks, 1, 1, launch.threads, 1, 1,
                                               launch.shared_bytes, stream.handle, addresses.data(), nullptr);
    check(result, context->launch.name(), launch.name);
  }

 private:
  Device device_;
  std::vector<ir::Type> types_;
  std::vector<KernelLaunch> launches_;
  std::vector<void*> functions_;
};

}  // namespace

std::unique_ptr<Executable> make_launcher(const ir::Program& program, const Module& module, Device device) {
  return std::make_unique<Launcher>(program, module, device);
}

}  // namespace zellige::runtime::cuda
