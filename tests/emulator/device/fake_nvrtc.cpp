// NVRTC's functions. The "cubin" is the architecture's name and then the source, which the fake driver builds.
#include <cstring>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 12, *minor = 0;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_INVALID_OPTION"; }

int nvrtcCreateProgram(void** program, const char* source, const char*, int, const char* const*, const char* const*) {
  *program = new std::string(source);
  return 0;
}

int nvrtcDestroyProgram(void** program) {
  delete static_cast<std::string*>(*program);
  return 0;
}

int nvrtcCompileProgram(void* program, int count, const char** options) {
  constexpr std::string_view kTarget = "--gpu-architecture=";
  std::string architecture;
  bool fuses = true;
  for (int i = 0; i < count; ++i) {
    const std::string_view option = options[i];
    if (option.starts_with(kTarget)) architecture = option.substr(kTarget.size());
    if (option == "--fmad=false") fuses = false;
  }
  // The host build never fuses a product into a sum, so it would hide that a GPU does.
  if (architecture.empty() || fuses) return 5;
  static_cast<std::string*>(program)->insert(0, architecture + "\n");
  return 0;
}

int nvrtcGetProgramLogSize(void*, size_t* size) {
  *size = 1;
  return 0;
}

int nvrtcGetProgramLog(void*, char* log) {
  *log = '\0';
  return 0;
}

int nvrtcGetCUBINSize(void* program, size_t* size) {
  *size = static_cast<std::string*>(program)->size() + 1;
  return 0;
}

int nvrtcGetCUBIN(void* program, char* cubin) {
  const std::string& text = *static_cast<std::string*>(program);
  std::memcpy(cubin, text.c_str(), text.size() + 1);
  return 0;
}
}
#pragma GCC visibility pop
