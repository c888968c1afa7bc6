// A problem made ready for a target, as a kernel and its arguments.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "attention/backward.h"
#include "attention/forward.h"
#include "attention/setup.h"

namespace zellige::attend {

class ForwardCall {
 public:
  ForwardCall(const Problem& problem, const AttentionOutputs& outputs, const Target& target,
              int64_t bit_pool_bytes = masking::kBitPoolBytes);

  const Kernel& kernel() const { return *kernel_; }
  // The careful kernel, which takes the same arguments if the call can hide pairs.
  Kernel repair_kernel() const;
  Arguments arguments() const { return setup_.arguments.values(); }
  void run(const Stream& stream) const;

 private:
  Schedule schedule_;
  Setup setup_;
  std::optional<Kernel> kernel_;  // once the constructor has chosen it
  std::optional<Array> marks_;
};

class BackwardCall {
 public:
  BackwardCall(const Problem& problem, const AttentionGradientViews& gradients, const AttentionOutputs& outputs,
               const AttentionCotangents& cotangents, const Target& target,
               int64_t bit_pool_bytes = masking::kBitPoolBytes);

  const Kernel& kernel() const { return *kernel_; }
  Kernel repair_kernel() const;
  Arguments arguments() const { return setup_.arguments.values(); }
  void run(const Stream& stream) const;

 private:
  const Array& keep_scratch(const std::vector<int64_t>& shape, const Problem& problem);

  BackwardVariant variant_;
  Setup setup_;
  std::optional<Kernel> kernel_;  // once the constructor has chosen it
  std::vector<Array> scratch_;
  std::optional<Array> marks_;
};

}  // namespace zellige::attend
