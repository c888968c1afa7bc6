// Built for AArch64, to see what the back end makes of each CPU that qemu poses as.
#include <cstdio>

#include "../../src/backend/cpu/host.h"

int main() {
  for (const std::string& target : zellige::cpu::targets_for(zellige::cpu::this_host())) std::puts(target.c_str());
}
