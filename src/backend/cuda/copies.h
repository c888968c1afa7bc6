// A tile's way into shared memory by cp.async, 16 bytes at a time. Neighbouring lanes cover one line of a panel, so
// they read adjacent bytes and write distinct banks. In each pass the block covers some lines of every panel.
#pragma once

#include <string>

#include "backend/cuda/emitter.h"
#include "backend/cuda/window.h"

namespace zellige::cuda {

// Each function adds to the emitter's open statement.
class TileCopy {
 public:
  TileCopy(Emitter& emitter, const ir::Op& load);

  // These two do nothing unless the load goes through pages. The lanes of a warp share out the lookups of its lines.
  void declare_pages() const;
  void look_up_pages() const;
  // All that is not live, up to the padded size, lands as zeros.
  void issue(const std::string& to) const;

 private:
  void issue_passes(const std::string& to, const Window& window, bool whole_chunks) const;
  int lines_of_warp() const { return kWarp / lanes_; }
  int lookups() const { return ceil_div(passes_ * lines_of_warp(), kWarp); }

  Emitter& emitter_;
  const ir::Op& load_;
  SharedLayout shared_;
  std::string pages_;
  int chunk_;           // elements in 16 bytes
  int lines_, length_;  // with their padding
  int lanes_;           // for each line
  int lines_of_pass_, passes_;
};

}  // namespace zellige::cuda
