#pragma once

#include "masks/mask_data.h"
#include "masks/positions.h"

namespace zellige::masking {

// Evaluates a mask's host masks at these sizes and offset, and gives the mask with tables of their answers in their
// place. An offset on a GPU is waited for.
MaskData evaluate_host_masks(const MaskData& mask, const Extents& extents, const Offset& offset, const Stream& stream);

}  // namespace zellige::masking
