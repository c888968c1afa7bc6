// Launches that are recorded now and run later, for a framework that traces (JAX).
//
// Library code never waits for a GPU's arrays, so it runs just as well on arrays that do not exist yet. Such arrays
// live on the abstract device. There, a launch is written down, scratch memory becomes a further result, and an upload
// becomes a constant.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "zellige/kernel.h"

namespace zellige {

// Stands for a dense row-major array. Views of it may be taken as usual.
ArrayView abstract_array(DType dtype, const std::vector<int64_t>& shape);

struct Recording {
  // A view whose `data` is null, and lies `offset` bytes into a buffer instead.
  struct Slice {
    int buffer = 0;  // -1 for an empty array that has no memory
    int64_t offset = 0;
    ArrayView view;
  };
  struct Launch {
    Kernel kernel;
    std::vector<std::variant<Slice, int64_t, double>> arguments;
  };

  // The size of each buffer: the inputs, the constants, the outputs, then the scratch. The first two kinds are only
  // read.
  std::vector<int64_t> bytes;
  int read_only = 0;
  std::vector<Launch> launches;
  bool allows_tf32 = false;  // as when it was recorded for a GPU; the thread that runs it has no say

  // Throws std::invalid_argument if the buffers are not those recorded.
  struct Buffer {
    void* data;
    int64_t bytes;
  };
  void run(std::span<const Buffer> buffers, Device device, const Stream& stream) const;
  // Compiles and loads all that `run` would, for buffers that are aligned to 16 bytes or more.
  void load(Device device) const;

  // Text that is the same in every process, and holds each kernel's IR. Later versions of zellige read it too.
  std::string serialize() const;
  static Recording parse(std::string_view text);

  // Does the work of a nest of loops of these sizes in as many launches as before. Bit l of `mapped[b]` says that input
  // b has a leading axis for level l, outermost first. Constants have none, outputs have all, and `bytes` tells the
  // scratch.
  Recording batched(const std::vector<int64_t>& sizes, std::vector<uint32_t> mapped, int outputs) const;
};

struct Recorded {
  Recording recording;
  std::vector<Array> constants;  // uint8, on the host
};

// Runs `body`, which passes the stream that it is given to whatever it calls on the abstract arrays `inputs` and
// `outputs`. Kernels are scheduled for `target`, but the recording runs on any device.
Recorded record(const Target& target, const std::vector<ArrayView>& inputs, const std::vector<ArrayView>& outputs,
                const std::function<void(const Stream&)>& body);

// XLA compiles again for each new size of an operand or a result, and the tables of a plan have other sizes for each
// mask. This gives the same work with all its constants in one buffer and all its scratch in another, both of a few
// standard sizes. One that it has no use for is left out.
Recorded pack(Recording recording, const std::vector<Array>& constants, int outputs);

}  // namespace zellige
