#pragma once

#include <string>
#include <string_view>

struct LLVMOrcOpaqueLLJIT;

namespace zellige::runtime {

// An object file, linked into this process for as long as this lives.
class LoadedObject {
 public:
  explicit LoadedObject(std::string_view object_file);
  LoadedObject(const LoadedObject&) = delete;
  LoadedObject& operator=(const LoadedObject&) = delete;
  ~LoadedObject();

  void* find(const std::string& symbol) const;

 private:
  LoadedObject();

  LLVMOrcOpaqueLLJIT* jit_ = nullptr;
};

}  // namespace zellige::runtime
