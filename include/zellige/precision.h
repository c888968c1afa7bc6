// How exactly float32 products are computed.
#pragma once

namespace zellige {

// While one lives, the kernels that this thread runs or explains may round both operands of a float32 product to tf32,
// which has 10 bits of fraction. Sums stay float32. That puts them on the tensor cores of a GPU, from sm_80 on; a CPU
// takes no notice. Scopes nest, and outside all of them tf32 is not allowed.
class AllowTf32 {
 public:
  explicit AllowTf32(bool allowed = true);
  ~AllowTf32();
  AllowTf32(const AllowTf32&) = delete;
  AllowTf32& operator=(const AllowTf32&) = delete;

  static bool is_allowed();

 private:
  bool before_;
};

}  // namespace zellige
