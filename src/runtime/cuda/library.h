#pragma once

#include <string>

namespace zellige::runtime::cuda {

// A shared library that is loaded at run time and never unloaded, since its code may still run at process exit.
class Library {
 public:
  // Takes a path, or a name for the loader to search. On failure it is false, and `error` says why.
  explicit Library(const std::string& path);

  explicit operator bool() const { return handle_ != nullptr; }
  const std::string& error() const { return error_; }
  // The file that was loaded.
  std::string path() const;

  // Throws DeviceError if the library lacks it.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  void* handle_;
  std::string error_;
};

}  // namespace zellige::runtime::cuda
