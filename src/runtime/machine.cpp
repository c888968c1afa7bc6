#include "zellige/machine.h"

#include "backend/cpu/target.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/status.h"
#include "runtime/executable.h"

namespace zellige {

std::vector<std::string> cpu_targets() { return cpu::host_targets(); }

Target default_target(Device device) {
  return device.is_cpu() ? runtime::default_cpu_target() : runtime::cuda_target(device);
}

CudaStatus cuda_status() {
  auto [driver, devices, nvrtc, problems] = runtime::cuda::status();
  return {std::move(driver), std::move(devices), std::move(nvrtc), std::move(problems)};
}

void add_nvrtc_folder(const std::string& folder) { runtime::cuda::add_nvrtc_folder(folder); }

}  // namespace zellige
