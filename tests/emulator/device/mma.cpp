// ldmatrix and mma.sync. Where each lane's values lie is given as NVIDIA's CuTe describes these instructions, in digits
// and strides, and not in the terms of the code generator, so that the two do not share a mistake.
#include <bit>
#include <cstring>

#include "block.h"
#include "control.h"

namespace emulator {
namespace {

constexpr int kRows = 16, kColumns = 8, kLineBytes = 16;

// A lane's number has a digit of base 4 and then one of base 8, and a value's has binary digits. Each has a stride.
struct Strides {
  std::array<int, 2> lane;
  std::array<int, 3> value;

  int index(int of_lane, int of_value) const {
    int sum = of_lane % 4 * lane[0] + of_lane / 4 * lane[1];
    for (int digit = 0; digit < 3; ++digit) sum += (of_value >> digit & 1) * value[digit];
    return sum;
  }
};

// These index a[k][m], b[k][n] and d[n][m].
constexpr Strides kHalfA{{32, 1}, {16, 8, 128}}, kHalfB{{16, 1}, {8, 64}};
constexpr Strides kTf32A{{16, 1}, {8, 64}}, kTf32B{{8, 1}, {32}};
constexpr Strides kSums{{32, 1}, {16, 8}};
// These index the 16-bit elements of the lines that the lanes name, one after another.
constexpr Strides kMatrices{{2, 8}, {1, 64, 128}}, kTransposedMatrices{{16, 1}, {8, 64, 128}};

struct Load {
  Address at;
  unsigned* to;
};

void load_lines(Warp& warp) {
  uint16_t elements[kLanes * kLineBytes / 2];
  const int first = self().index / kLanes * kLanes;
  unsigned banks = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const Address at = static_cast<Load*>(warp.operands[lane])->at;
    const Access access = block().threads[first + lane].access("an ldmatrix");
    std::memcpy(&elements[lane * kLineBytes / 2], block().shared.read(at, kLineBytes, access), kLineBytes);
    banks = (lane % 8 ? banks : 0) | 1u << at / kLineBytes % 8;
    counters().bank_conflicts += lane % 8 == 7 && banks != 0xFF;
  }
  const Strides& strides = warp.uniform ? kTransposedMatrices : kMatrices;
  for (int lane = 0; lane < kLanes; ++lane) {
    uint16_t values[8];
    for (int i = 0; i < 8; ++i) values[i] = elements[strides.index(lane, i)];
    std::memcpy(static_cast<Load*>(warp.operands[lane])->to, values, sizeof values);
  }
}

struct Product {
  float* d;
  const unsigned *a, *b;
};

float value_of(MmaType type, const unsigned* registers, int i) {
  if (type == MmaType::Tf32) return std::bit_cast<float>(registers[i] & 0xFFFFE000);  // the hardware truncates
  const uint16_t bits = registers[i / 2] >> i % 2 * 16;
  return type == MmaType::Bf16 ? std::bit_cast<float>(uint32_t{bits} << 16) : widen_f16(bits);
}

template <MmaType kType>
void multiply(Warp& warp) {
  constexpr bool kTf32 = kType == MmaType::Tf32;
  constexpr int kDepth = kTf32 ? 8 : 16;
  float a[kDepth * kRows], b[kDepth * kColumns], d[kColumns * kRows];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& mine = *static_cast<Product*>(warp.operands[lane]);
    for (int i = 0; i < kDepth / 2; ++i) a[(kTf32 ? kTf32A : kHalfA).index(lane, i)] = value_of(kType, mine.a, i);
    for (int i = 0; i < kDepth / 4; ++i) b[(kTf32 ? kTf32B : kHalfB).index(lane, i)] = value_of(kType, mine.b, i);
    for (int i = 0; i < 4; ++i) d[kSums.index(lane, i)] = mine.d[i];
  }
  for (int n = 0; n < kColumns; ++n) {
    for (int k = 0; k < kDepth; ++k) {
      for (int m = 0; m < kRows; ++m) d[n * kRows + m] += a[k * kRows + m] * b[k * kColumns + n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) static_cast<Product*>(warp.operands[lane])->d[i] = d[kSums.index(lane, i)];
  }
  ++counters().mmas;
}

}  // namespace

void load_matrices(Address at, bool transposed, unsigned* to, int line) {
  self().line = line;
  Load mine{at, to};
  meet_warp("an ldmatrix", transposed, &mine, load_lines);
}

void mma(MmaType type, float* d, const unsigned* a, const unsigned* b, int line) {
  using enum MmaType;
  self().line = line;
  Product mine{d, a, b};
  meet_warp("an mma.sync", uint64_t(type), &mine,
            type == Bf16  ? multiply<Bf16>
            : type == F16 ? multiply<F16>
                          : multiply<Tf32>);
}

}  // namespace emulator
