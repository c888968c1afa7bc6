#include <algorithm>
#include <map>

#include "zellige/cache.h"

namespace zellige::detail {
namespace {

struct KeptKernel {
  std::any options;
  Kernel kernel;
};

// The most recently used comes first, so a program's few busy kernels are found at once.
using KeptKernels = std::vector<std::unique_ptr<KeptKernel>>;

KeptKernels& kernels_named(std::string_view name) {
  static auto& by_name = *new std::map<std::string, KeptKernels, std::less<>>;
  const auto found = by_name.find(name);
  return found != by_name.end() ? found->second : by_name[std::string(name)];
}

bool move_to_front(KeptKernels& kernels, const OptionsTest& matches) {
  const auto found = std::ranges::find_if(kernels, [&](const auto& kept) { return matches(kept->options); });
  if (found == kernels.end()) return false;
  std::rotate(kernels.begin(), found, found + 1);
  return true;
}

}  // namespace

std::optional<Kernel> find_kernel(std::string_view name, const OptionsTest& matches) {
  const auto lock = lock_caches();
  KeptKernels& kernels = kernels_named(name);
  return move_to_front(kernels, matches) ? std::optional(kernels.front()->kernel) : std::nullopt;
}

Kernel keep_kernel(std::string_view name, const OptionsTest& matches, std::any options, const Kernel& kernel) {
  auto fresh = std::make_unique<KeptKernel>(KeptKernel{std::move(options), kernel});
  std::unique_ptr<KeptKernel> evicted;  // both outlive the lock
  const auto lock = lock_caches();
  KeptKernels& kernels = kernels_named(name);
  if (!move_to_front(kernels, matches)) kernels.insert(kernels.begin(), std::move(fresh));
  if (kernels.size() > kKernelsKept) {
    evicted = std::move(kernels.back());
    kernels.pop_back();
  }
  return kernels.front()->kernel;
}

}  // namespace zellige::detail
