#include "zellige/target.h"

#include <charconv>

#include "zellige/support.h"

namespace zellige {
namespace {

struct GpuFamily {
  int first_capability;
  int shared_kibibytes, multiprocessors;
};

// Each row holds until the next.
constexpr GpuFamily kGpuFamilies[] = {
    {70, 96, 128},    // Volta
    {75, 64, 128},    // Turing
    {80, 163, 108},   // A100
    {81, 99, 128},    // Ampere's other cards
    {87, 163, 128},   // Orin
    {88, 99, 128},    // Ada
    {90, 227, 132},   // Hopper
    {100, 227, 148},  // Blackwell for data centres
    {110, 227, 128},  // Thor
    {120, 99, 128},   // Blackwell's other cards
};

bool names_gpu(const std::string& architecture) { return architecture.starts_with("sm_"); }

int capability_of(const std::string& gpu) {
  int capability = 0;
  std::from_chars(gpu.data() + 3, gpu.data() + gpu.size(), capability);
  return capability;
}

const GpuFamily& family_of(int capability) {
  const GpuFamily* family = kGpuFamilies;
  for (const GpuFamily& later : kGpuFamilies)
    if (later.first_capability <= capability) family = &later;
  return *family;
}

}  // namespace

Target::Target(std::string name) : architecture(std::move(name)) {
  if (!names_gpu(architecture)) return;
  capability = capability_of(architecture);
  const std::string plain = concat("sm_", capability);
  if (capability < kGpuFamilies[0].first_capability || (architecture != plain && architecture != plain + "a")) {
    fail("[cuda] '", architecture,
         "' is no GPU architecture that zellige supports; they are named like sm_80 and sm_90a, from sm_70 on");
  }
  shared_bytes = family_of(capability).shared_kibibytes * 1024;
  multiprocessors = family_of(capability).multiprocessors;
}

Target::Target(std::string name, int shared_bytes)
    : architecture(std::move(name)),
      capability(capability_of(architecture)),
      shared_bytes(shared_bytes),
      multiprocessors(family_of(capability).multiprocessors) {}

}  // namespace zellige
