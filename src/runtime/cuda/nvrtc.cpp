#include "runtime/cuda/nvrtc.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/binary_cache.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/library.h"
#include "runtime/precompiled.h"
#include "support/check.h"
#include "support/system.h"

namespace zellige::runtime::cuda {
namespace {

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;
constexpr int kErrorCompilation = 6;

struct Compiled {
  std::string cubin;
  std::string log;
};

class Nvrtc {
 public:
  explicit Nvrtc(Library library) : library_(std::move(library)) {
    call("nvrtcVersion", &version_.major, &version_.minor);
    version_.path = library_.path();
    if (version_.major < kOldestMajor) {
      fail<DeviceError>("[cuda] ", version_.path, " is NVRTC ", version_.major, "; zellige needs 12 or newer");
    }
    // NVRTC asks the loader for this by its bare name, which finds a file off the loader's path only once it is loaded.
    const std::string folder = version_.path.substr(0, version_.path.rfind('/') + 1);
    const Library builtins(concat(folder, "libnvrtc-builtins.so.", version_.major, ".", version_.minor));
  }

  const NvrtcVersion& version() const { return version_; }

  Compiled compile(const std::string& source, const std::string& architecture) const {
    const std::string target = concat("--gpu-architecture=", architecture);
    // The IR rounds a product before adding to it, unless it says fma.
    std::vector<const char*> options = {target.c_str(), "--std=c++17", "--fmad=false", "--ptxas-options=-v"};
    // NVRTC's own cache would initialise the driver, and a hit in it has no log.
    if (std::pair(version_.major, version_.minor) >= std::pair(12, 9)) options.push_back("--no-cache");

    void* program = nullptr;
    const char* const* no_headers = nullptr;
    call("nvrtcCreateProgram", &program, source.c_str(), "kernel.cu", 0, no_headers, no_headers);
    const std::unique_ptr<void*, int (*)(void**)> owner(&program,
                                                        library_.function<int(void**)>("nvrtcDestroyProgram"));
    const int result = attempt("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());
    std::string log = read(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
    std::erase(log, '\0');
    if (result == kErrorCompilation) ZL_UNREACHABLE("NVRTC rejected the generated code:\n", log);
    if (result != kSuccess) {
      fail<DeviceError>("[cuda] NVRTC ", version_.major, ".", version_.minor, " (", version_.path,
                        ") cannot compile for ", architecture, "; set ZELLIGE_NVRTC to one that can. ",
                        describe(result), ": ", log);
    }
    return {read(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN"), log};
  }

 private:
  template <class... Arguments>
  int attempt(const char* name, Arguments... arguments) const {
    return library_.function<int(Arguments...)>(name)(arguments...);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int result = attempt(name, arguments...);
    if (result != kSuccess) fail<DeviceError>("[cuda] ", name, " failed with ", describe(result));
  }

  const char* describe(int result) const { return library_.function<const char*(int)>("nvrtcGetErrorString")(result); }

  std::string read(void* program, const char* get_size, const char* get_bytes) const {
    size_t size = 0;
    call(get_size, program, &size);
    std::string bytes(size, '\0');
    call(get_bytes, program, bytes.data());
    return bytes;
  }

  Library library_;
  NvrtcVersion version_;
};

struct Search {
  std::mutex mutex;
  std::vector<std::string> folders;
  std::map<std::string, Nvrtc> found;  // by the value of ZELLIGE_NVRTC
};

Search& search() {
  static auto* const state = new Search;
  return *state;
}

std::vector<std::string> candidates(const std::string& chosen, const std::vector<std::string>& added) {
  std::vector<std::string> folders, paths;
  if (chosen.empty()) {
    for (const std::string& folder : added) folders.push_back(folder + "/");
    folders.emplace_back();
    if (const std::string home = environment("CUDA_HOME"); !home.empty()) {
      folders.insert(folders.end(), {home + "/lib64/", home + "/lib/"});
    }
    folders.emplace_back("/usr/local/cuda/lib64/");
  } else {
    paths.push_back(chosen);
    folders.push_back(chosen + "/");
  }
  // A driver runs code from its own major version of CUDA and from older ones.
  const bool old_driver = driver_version() / 1000 == kOldestMajor;
  for (const int major : {old_driver ? kOldestMajor : kNewestMajor, old_driver ? kNewestMajor : kOldestMajor}) {
    for (const std::string& folder : folders) paths.push_back(concat(folder, "libnvrtc.so.", major));
  }
  return paths;
}

const Nvrtc& nvrtc() {
  const std::string chosen = environment("ZELLIGE_NVRTC");
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  if (const auto known = state.found.find(chosen); known != state.found.end()) return known->second;
  std::string reason;
  for (const std::string& path : candidates(chosen, state.folders)) {
    const Library library(path);
    if (library) return state.found.try_emplace(chosen, library).first->second;
    if (reason.empty()) reason = library.error();
  }
  if (!chosen.empty()) fail<DeviceError>("[cuda] ZELLIGE_NVRTC names no NVRTC that can be loaded (", reason, ")");
  fail<DeviceError>("[cuda] NVRTC 12 or 13 was not found. Run `pip install 'zellige[cuda]'`, or set ZELLIGE_NVRTC to ",
                    "the path of libnvrtc.so");
}

// The largest of the numbers that stand just before `unit`.
int largest_figure(const std::string& log, std::string_view unit) {
  int largest = 0;
  for (size_t end = log.find(unit); end != std::string::npos; end = log.find(unit, end + 1)) {
    size_t begin = end;
    while (begin > 0 && std::isdigit(static_cast<unsigned char>(log[begin - 1]))) --begin;
    if (begin < end) largest = std::max(largest, std::stoi(log.substr(begin, end - begin)));
  }
  return largest;
}

// Which NVRTC made a precompiled cubin matters only in that the driver's major version must be no older.
std::string precompiled_target(const std::string& architecture, int major) {
  return concat(architecture, " (CUDA ", major, ")");
}

}  // namespace

void add_nvrtc_folder(const std::string& folder) {
  const std::lock_guard lock(search().mutex);
  search().folders.push_back(folder);
}

NvrtcVersion nvrtc_version() { return nvrtc().version(); }

void require_driver_for_nvrtc() {
  const int driver_major = driver_version() / 1000;
  const NvrtcVersion version = nvrtc_version();
  if (version.major > driver_major) {
    fail<DeviceError>("[cuda] The driver is for CUDA ", driver_major, " and cannot run code from NVRTC ", version.major,
                      " (", version.path, "). Run `pip install nvidia-cuda-nvrtc-cu12`, or update the driver");
  }
}

std::string compile_to_cubin(const std::string& source, const std::string& architecture) {
  const Nvrtc& compiler = nvrtc();
  const auto& [major, minor, path] = compiler.version();
  return cached_binary(concat("nvrtc ", major, ".", minor, " ", path, " ", architecture, "\n", source),
                       [&] { return compiler.compile(source, architecture).cubin; });
}

std::string cubin_to_run(const std::string& kernel, const std::string& source, const std::string& architecture) {
  for (int major = driver_version() / 1000; major >= kOldestMajor; --major)
    if (auto found = find_precompiled(precompiled_target(architecture, major), source)) return std::move(*found);
  require_leave_to_compile(kernel, architecture);
  require_driver_for_nvrtc();
  return compile_to_cubin(source, architecture);
}

void precompile_cubin(const std::string& source, const std::string& architecture) {
  add_precompiled(precompiled_target(architecture, nvrtc_version().major), source,
                  [&] { return compile_to_cubin(source, architecture); });
}

Resources resources_of(const std::string& source, const std::string& architecture) {
  const std::string log = nvrtc().compile(source, architecture).log;
  const auto says = [&](std::string_view notice) { return log.find(notice) != std::string::npos; };
  const int registers = largest_figure(log, " registers");
  // A silent log would pass for a kernel with no spill.
  if (registers == 0) fail<DeviceError>("[cuda] ", nvrtc_version().path, " reported no kernel's resources");
  // C7517 is an injected wait; its words differ between releases.
  return {.registers = registers,
          .spill_bytes = largest_figure(log, " bytes spill stores") + largest_figure(log, " bytes spill loads"),
          .stack_bytes = largest_figure(log, " bytes stack frame"),
          .wgmma_serialized = says("instructions are serialized") || says("(C7517)"),
          .setmaxnreg_ignored = says("'setmaxnreg' ignored"),
          .log = log};
}

}  // namespace zellige::runtime::cuda
