// XLA's side of a custom call. It refuses what XLA's ffi_api.cc refuses, and gives no more than that promises.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "gpu.h"
#include "runtime/xla/ffi_api.h"

namespace zellige::test {

class FakeXla {
 public:
  FakeXla() = default;  // for the CPU
  explicit FakeXla(const Gpu& gpu) : gpu_(&gpu) {}

  // Each gives the error's message, or nothing. The first `operands` arrays are operands, and all go as bytes.
  std::string initialize(const std::string& recording, const std::vector<Array>& arrays, int operands);
  std::string execute(const std::string& recording, const std::vector<Array>& arrays, int operands);

  // Whether every block was freed, and every error either destroyed or given back.
  bool is_all_returned() const { return blocks_.empty() && live_errors_ == 0; }

  size_t room = SIZE_MAX;  // for each allocation
  bool has_pool = true;
  int allocations = 0;
  int code = 0;  // of the last call's error
  // The pool starts none of them, as a busy one might not until the call has returned.
  std::vector<xla::Schedule> tasks;

 private:
  struct Api;
  struct Block {
    size_t bytes;
    std::shared_ptr<void> memory;
  };

  std::string call(int stage, const std::string& recording, const std::vector<Array>& arrays, int operands);

  const Gpu* gpu_ = nullptr;
  std::map<void*, Block> blocks_;
  int live_errors_ = 0;
};

}  // namespace zellige::test
