#pragma once

#include <stdexcept>

namespace zellige {

// Bad sizes, ranks, devices or values are reported as plain std::invalid_argument (ValueError in Python).

// An argument has the wrong dtype (TypeError in Python).
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// A kernel, mask or score function is faulty, or too large for its target.
class CompileError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// A GPU, its driver or NVRTC is missing or has failed.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A fault in zellige itself.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace zellige
