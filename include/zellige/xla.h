// XLA custom calls that run any Recording. They keep no state, so a program from JAX's persistent cache needs nothing
// from the process that traced it.
//
// The one attribute is the serialised recording. The operands are its inputs and constants, and the results are its
// outputs and scratch, all dense and row-major.
#pragma once

namespace zellige::xla {

// The first jaxlib with the version of XLA's interface that they speak. An older one refuses the handlers, or aborts
// the process.
inline constexpr char kOldestJaxlib[] = "0.10.0";

// XLA_FFI_Error and XLA_FFI_CallFrame.
struct Error;
struct CallFrame;

// Returns once the work is done, which it shares with XLA's thread pool.
Error* run_on_cpu(CallFrame* frame) noexcept;
// For the initialize stage, which comes before each run of a program, and which all its GPUs finish before any goes on.
// It compiles and loads the kernels. Loading waits for the GPU, so in the midst of a run it could wait for ever on a
// collective whose peer is waiting too.
Error* load_on_cuda(CallFrame* frame) noexcept;
// Enqueues the work on XLA's stream.
Error* run_on_cuda(CallFrame* frame) noexcept;

}  // namespace zellige::xla
