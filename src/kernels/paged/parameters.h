// What the grids of paged attention share. Constructing Parameters declares the kernel's.
#pragma once

#include <optional>

#include "attention/repair.h"
#include "attention/scaling.h"
#include "paged/batch.h"
#include "paged/schedule.h"
#include "zellige/signature.h"

namespace zellige::paged {

// All that a kernel is compiled for, but its schedule.
struct Variant : Model {
  bool has_window, has_soft_cap;
  bool scales_first;  // the scale is not one that the softmax can take as its unit
  std::optional<DType> sinks;

  bool operator==(const Variant&) const = default;
};

// The kinds of work that the Batch counts.
enum Work : uint8_t {
  kPrefillBlocks,  // for each query head
  kDecodePieces,   // for each key head
  kDecodeSlots,    // in the scratch of the pieces
  kDecodeTokens,
  kKindsOfWork,
};

struct Parameters {
  const Variant& variant;
  const Schedule& schedule;
  bool is_careful;  // see attention/repair.h
  lang::Ref marks = attend::declare_marks(is_careful, {lang::kAnySize, variant.heads()});
  lang::Ref q = lang::input("q", variant.dtype, {lang::kAnySize, variant.heads(), variant.head_size});
  lang::Ref cache = lang::input(
      "cache", variant.cache_dtype,
      {lang::kAnySize, variant.page_size, variant.kv_heads*(variant.is_separate() ? 1L : 2L), variant.head_size});
  lang::Ref values = variant.is_separate()
                         ? lang::input("values", variant.cache_dtype,
                                       {lang::kAnySize, variant.page_size, variant.kv_heads, variant.value_size()})
                         : cache;
  lang::Ref out = lang::output("out", variant.dtype, {lang::kAnySize, variant.heads(), variant.value_size()});
  lang::Ref lse =
      lang::output("lse", DType::F32, {lang::kAnySize, variant.heads()});  // has no rows if it is not wanted
  lang::Expr scale = lang::parameter("scale", DType::F32);
  lang::Expr v_scale = lang::parameter("v_scale", DType::F32);
  lang::Expr soft_cap = lang::parameter("soft_cap", DType::F32);
  lang::Expr window = lang::parameter("window", DType::I32);
  Batch batch{q.size(0), kKindsOfWork};
  std::optional<lang::Ref> sinks =
      variant.sinks ? std::optional(lang::input("sinks", *variant.sinks, {variant.heads()})) : std::nullopt;

  attend::Scaling scaling() const { return {scale, soft_cap, variant.has_soft_cap, variant.scales_first}; }

  // How many keys a table has room for.
  lang::Expr capacity() const { return batch.page_indices().size(1) * variant.page_size; }
  // The first key that the query at this position sees.
  lang::Expr first_key(const lang::Expr& position) const {
    return variant.has_window ? maximum(position - window + 1, 0) : lang::constant(0, DType::I32);
  }
};

}  // namespace zellige::paged
