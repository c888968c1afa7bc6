#include "backend/cuda/scratch.h"

#include <algorithm>

#include "backend/cuda/emitter.h"

namespace zellige::cuda {

int64_t scratch_stride(const ir::Type& scratch, int axis) {
  const int bytes = bytes_of(scratch.dtype);
  int64_t stride = 1;
  for (int inner = scratch.rank() - 1; inner > axis; --inner) {
    stride = std::min<int64_t>(stride * scratch.shape[inner], kMaxWorkspaceBytes + 1);
    if (inner == scratch.rank() - 1 && inner > 0 && stride * bytes % 128 == 0) stride += 16 / bytes;
  }
  return stride;
}

int scratch_bytes(const ir::Type& scratch) {
  return round_up(std::max(static_cast<int>(scratch_stride(scratch, -1)), 1) * bytes_of(scratch.dtype), 16);
}

void lower_scratch(Emitter& emitter, const ir::Op& scratch) {
  const ir::Value array = scratch.result();
  const ir::Type& type = emitter.facts.type(array);
  const std::string_view element = type_name(type.dtype);
  const int bytes = scratch_bytes(type);
  if (emitter.placement.spilled_scratch.contains(&scratch)) {
    int& used = emitter.kernel.launch.workspace_bytes;
    if (used + bytes > kMaxWorkspaceBytes)
      fail<CompileError>("its scratch takes more than ", kMaxWorkspaceBytes, " bytes for one index");
    emitter.parameter({Parameter::Kind::Workspace}, "u8*", "workspace");
    emitter.line("const auto ", emitter.name(array), " = reinterpret_cast<", element, "*>(own + ", used, ");");
    used += bytes;
  } else {
    const bool each = emitter.placement.thread_per_index;
    const int buffer = emitter.new_buffer(array, {DType::U8, {1, bytes * (each ? emitter.placement.threads : 1)}});
    emitter.add(low::Statement::Kind::Allocate, buffer);
    emitter.line("const Shared<", element, "> ", emitter.name(array), " = {", emitter.kernel.buffers[buffer].name,
                 each ? concat(" + thread * ", bytes) : "", "};");
  }
  emitter.finish(emitter.facts.describe(scratch));
}

}  // namespace zellige::cuda
