// NVRTC 12 or 13, loaded at first use. It needs no GPU. ZELLIGE_NVRTC may name its file or its folder. Otherwise it is
// sought in the added folders, on the loader's path, and under CUDA_HOME and /usr/local/cuda, first in a version that
// the driver can run.
#pragma once

#include <string>
#include <vector>

namespace zellige::runtime::cuda {

// For the folders of NVIDIA's Python packages. Has no effect once NVRTC has been found.
void add_nvrtc_folder(const std::string& folder);

struct NvrtcVersion {
  int major = 0;
  int minor = 0;
  std::string path;
};

// Throws DeviceError if there is no NVRTC.
NvrtcVersion nvrtc_version();

// Throws DeviceError if the driver is too old to run what NVRTC makes.
void require_driver_for_nvrtc();

// Through the disk cache.
std::string compile_to_cubin(const std::string& source, const std::string& architecture);

// One that the driver can load: a precompiled one, which needs no NVRTC, or else as above. `kernel` is for errors.
std::string cubin_to_run(const std::string& kernel, const std::string& source, const std::string& architecture);

void precompile_cubin(const std::string& source, const std::string& architecture);

// What the assembler says of a source; each figure is the largest among its kernels.
struct Resources {
  int registers = 0;
  int spill_bytes = 0;  // stores plus loads
  int stack_bytes = 0;
  bool wgmma_serialized = false;  // all of them, or one by a wait that the assembler added
  bool setmaxnreg_ignored = false;
  std::string log;
};

Resources resources_of(const std::string& source, const std::string& architecture);

}  // namespace zellige::runtime::cuda
