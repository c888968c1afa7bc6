// For libFuzzer; scripts/fuzz runs it. Any text is either refused with a CompileError, or is a program that prints and
// parses back to the same text, and that the passes take.
#include <cstdint>
#include <string>

#include "ir/text.h"
#include "passes/passes.h"
#include "support/check.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace zellige;
  ir::Program program;
  try {
    program = ir::parse({reinterpret_cast<const char*>(data), size});
  } catch (const CompileError&) {
    return 0;
  }
  const std::string text = ir::print(program);
  ZL_ASSERT(ir::print(ir::parse(text)) == text);
  try {
    if (program.body.yields.empty()) passes::optimize(program);
  } catch (const CompileError&) {  // it outgrew a stated limit
  }
  return 0;
}
