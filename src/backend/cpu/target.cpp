#include "backend/cpu/target.h"

#include <algorithm>

#include "backend/cpu/host.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

Target extended(Target target, std::string_view name, std::string_view extensions, ProductTable products) {
  target.extends = target.name;
  target.name = name;
  target.extensions = extensions;
  target.products = products;
  return target;
}

std::vector<Target> make_targets() {
  const Target avx2 = {.name = "avx2",
                       .architecture = "x86_64",
                       .cpu = "x86-64-v3",
                       .tuned_for = "skylake",
                       .lanes = 8,
                       .registers = 16,
                       .has_floor = true,
                       .has_float16 = true,
                       .has_gather = true,
                       .products = avx2_products()};
  const Target avx512 = {.name = "avx512",
                         .architecture = "x86_64",
                         .cpu = "x86-64-v4",
                         .tuned_for = "skylake-avx512",
                         .lanes = 16,
                         .registers = 32,
                         .has_floor = true,
                         .has_float16 = true,
                         .has_gather = true,
                         .has_scalef = true};
  Target avx512_bf16 = extended(avx512, "avx512_bf16", "+avx512vnni,+avx512bf16", avx512_bf16_products());
  avx512_bf16.has_bfloat16 = true;
  Target stand_in = avx512;
  stand_in.name = kAvx512StandIn;
  stand_in.cpu = avx2.cpu;
  stand_in.has_scalef = false;
  const Target neon = {
      .name = "neon", .architecture = "aarch64", .registers = 32, .has_floor = true, .has_float16 = true};
  return {avx512_bf16,
          extended(avx512, "avx512_vnni", "+avx512vnni", avx512_vnni_products()),
          avx512,
          avx2,
          extended(neon, "neon_bf16", "+dotprod,+bf16", neon_bf16_products()),
          neon,
          {.name = "baseline"},
          stand_in,
          extended(stand_in, kBf16StandIn, "", modelled_avx512_bf16_products())};
}

}  // namespace

const Target& find_target(std::string_view name) {
  static const auto& targets = *new std::vector<Target>(make_targets());
  const auto found = std::ranges::find(targets, name, &Target::name);
  if (found != targets.end()) return *found;
  std::string known;
  for (const Target& target : targets) {
    if (!target.name.starts_with('_')) known += concat(known.empty() ? "" : ", ", target.name);
  }
  fail("there is no CPU target '", name, "'; choose one of ", known);
}

std::vector<std::string> host_targets() { return targets_for(this_host()); }

}  // namespace zellige::cpu
