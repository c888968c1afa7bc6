// The part of the prelude that names the hardware's instructions, mostly in PTX. The emulator has a twin of each.
#include "backend/cuda/primitives.h"
#include "support/check.h"

namespace zellige::cuda {
namespace {

constexpr std::string_view kCommonInstructions = R"cuda(
template <class To, class From> DEVICE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE void assume(bool holds) { __builtin_assume(holds); }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
extern __shared__ __align__(1024) u8 shared_memory[];
DEVICE u32 shared_base() { return u32(__cvta_generic_to_shared(shared_memory)); }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void barrier_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE u32 shuffle_word(u32 v, u32 lane) { return __shfl_sync(~0u, v, lane); }
DEVICE u32 shuffle_word_xor(u32 v, u32 mask) { return __shfl_xor_sync(~0u, v, mask); }
DEVICE bool vote_any(bool b) { return __any_sync(~0u, b); }

DEVICE void atomic_add(f32* p, f32 v) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(p), "f"(v) : "memory"); }
DEVICE void atomic_add(i32* p, i32 v) { asm volatile("red.global.add.s32 [%0], %1;" ::"l"(p), "r"(v) : "memory"); }
DEVICE void atomic_add(i64* p, i64 v) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory"); }
// These give the old value.
DEVICE f32 fetch_sum(f32* p, f32 v) { return atomicAdd(p, v); }
DEVICE i32 fetch_sum(i32* p, i32 v) { return atomicAdd(p, v); }
DEVICE i64 fetch_sum(i64* p, i64 v) { return atomicAdd((unsigned long long*)p, (unsigned long long)v); }
DEVICE i32 fetch_max(i32* p, i32 v) { return atomicMax(p, v); }
DEVICE i32 fetch_min(i32* p, i32 v) { return atomicMin(p, v); }
DEVICE i64 fetch_max(i64* p, i64 v) { return atomicMax((long long*)p, (long long)v); }
DEVICE i64 fetch_min(i64* p, i64 v) { return atomicMin((long long*)p, (long long)v); }
template <bool IsMax> DEVICE f32 fetch_extreme(f32* p, f32 v) {
  for (u32 seen = *(volatile u32*)p;;) {
    const f32 old = bit_cast<f32>(seen);
    if (old != old || (IsMax ? v <= old : old <= v)) return old;
    const u32 found = atomicCAS((u32*)p, seen, bit_cast<u32>(v));
    if (found == seen) return old;
    seen = found;
  }
}
DEVICE f32 fetch_max(f32* p, f32 v) { return fetch_extreme<true>(p, v); }
DEVICE f32 fetch_min(f32* p, f32 v) { return fetch_extreme<false>(p, v); }
DEVICE u32 count_up(u32* p, u32 last) { return atomicInc(p, last); }
DEVICE void add_shared(u32 at, f32 v) { asm volatile("red.shared.add.f32 [%0], %1;" ::"r"(at), "f"(v) : "memory"); }
DEVICE void add_shared(u32 at, i32 v) { asm volatile("red.shared.add.s32 [%0], %1;" ::"r"(at), "r"(v) : "memory"); }
DEVICE void add_shared(u32 at, i64 v) { asm volatile("red.shared.add.u64 [%0], %1;" ::"r"(at), "l"(v) : "memory"); }
// Of several threads' writes to one address, one lands whole.
template <class W> DEVICE void write_shared_unordered(u32 at, W w) {
  if constexpr (sizeof w == 8) asm volatile("st.shared.u64 [%0], %1;" ::"r"(at), "l"(bit_cast<u64>(w)) : "memory");
  else write_shared(at, w);
}

DEVICE f32 op_exp2(f32 x) { f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE f32 op_log2(f32 x) { return log2f(x); }
DEVICE f32 reciprocal(f32 x) { f32 y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE f32 op_erf(f32 x) { return erff(x); }
DEVICE f32 op_bitcast(i32 x) { return bit_cast<f32>(x); }
DEVICE i32 op_bitcast(f32 x) { return bit_cast<i32>(x); }
DEVICE f64 op_bitcast(i64 x) { return bit_cast<f64>(x); }
DEVICE i64 op_bitcast(f64 x) { return bit_cast<i64>(x); }
DEVICE f32 op_floor(f32 x) { return floorf(x); }
DEVICE f64 op_floor(f64 x) { return floor(x); }
DEVICE f32 op_sqrt(f32 x) { return __fsqrt_rn(x); }
DEVICE f64 op_sqrt(f64 x) { return __dsqrt_rn(x); }
DEVICE f32 op_abs(f32 x) { return fabsf(x); }
DEVICE f64 op_abs(f64 x) { return fabs(x); }
DEVICE f32 op_fma(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f64 op_fma(f64 a, f64 b, f64 c) { return fma(a, b, c); }
DEVICE f32 op_nan_max(f32 a, f32 b) { return fmaxf(a, b); }
DEVICE f64 op_nan_max(f64 a, f64 b) { return fmax(a, b); }

DEVICE f32 widen(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE f16 round_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
#if __CUDA_ARCH__ >= 800
DEVICE bf16 round_bf16(f32 x) { bf16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
DEVICE u32 pack_f16(f32 low, f32 high) { u32 v; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(v) : "f"(high), "f"(low)); return v; }
DEVICE u32 pack_bf16(f32 low, f32 high) { u32 v; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(v) : "f"(high), "f"(low)); return v; }
DEVICE f32 op_min(f32 a, f32 b) { f32 y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
DEVICE f32 op_max(f32 a, f32 b) { f32 y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#else
DEVICE bf16 round_bf16(f32 x) {
  const u32 v = bit_cast<u32>(x);
  return {u16(x != x ? 0x7FFF : (v + 0x7FFF + (v >> 16 & 1)) >> 16)};
}
DEVICE u32 pack_f16(f32 low, f32 high) { return round_f16(low).bits | u32(round_f16(high).bits) << 16; }
DEVICE u32 pack_bf16(f32 low, f32 high) { return round_bf16(low).bits | u32(round_bf16(high).bits) << 16; }
#endif

)cuda";

constexpr std::string_view kOperandInstructions = R"cuda(
// What is computed from the result stays where it is written. Hoisted out of a loop, each address would hold a register.
DEVICE u32 unhoisted(u32 x) { asm volatile("" : "+r"(x)); return x; }
#if __CUDA_ARCH__ >= 890
DEVICE u32 widen_e4m3_pair(u16 pair) { u32 v; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(v) : "h"(pair)); return v; }
#else
DEVICE u32 multiply_f16_pairs(u32 a, u32 b) { u32 v; asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(v) : "r"(a), "r"(b)); return v; }
#endif

)cuda";

constexpr std::string_view kMmaInstructions = R"cuda(
DEVICE void copy_async(u32 to, const void* from, bool live) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
               ::"r"(to), "l"(from), "r"(i32(live)) : "memory");
}
DEVICE void copy_async_bytes(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Awaits only this thread's copies. Others see them after a barrier.
template <int Pending> DEVICE void copy_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

DEVICE u32 round_tf32(u32 x) { u32 y; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(bit_cast<f32>(x))); return y; }

)cuda";

constexpr std::string_view kHopperInstructions = R"cuda(
// Orders a thread's ordinary accesses to shared memory against those of TMA and wgmma.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void mbarrier_init(u32 bar, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(arrivals) : "memory");
}
DEVICE void mbarrier_arrive(u32 bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
DEVICE void mbarrier_arrive_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
// Returns once the phase with this parity is over. On a fresh barrier, parity 1 returns at once.
DEVICE void mbarrier_wait(u32 bar, u32 parity) {
  asm volatile("{ .reg .pred done;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra again; }" ::"r"(bar), "r"(parity) : "memory");
}

// True in one lane, always the same. Unlike a test of the lane, this tells ptxas so, which spares each TMA a loop.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int N> DEVICE void registers_grow() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> DEVICE void registers_shrink() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }

DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once this thread's committed stores have read shared memory.
DEVICE void bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A warp stores four 8 x 8 matrices of 16-bit elements. Lane l holds row l / 4, columns l % 4 * 2 and the next, of each,
// and says where the 16 bytes of row l % 8 of matrix l / 8 go; or, transposed, of that column.
DEVICE void store_matrices(u32 at, Vector<u32, 4> m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(at), "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3]) : "memory");
}
DEVICE void store_matrices_transposed(u32 at, Vector<u32, 4> m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(at), "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3]) : "memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }
// Stops the compiler from moving uses of wgmma registers across a fence or a wait.
template <int N> DEVICE void pin(f32 (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(r[i])::"memory");
}
template <int N> DEVICE void pin(u32 (&r)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(r[i])::"memory");
}

)cuda";

// Such as "%3, %4, %5".
std::string numbered(std::string_view before, int first, int count, std::string_view after = "") {
  std::string text;
  for (int i = 0; i < count; ++i) text += concat(i ? ", " : "", before, first + i, after);
  return text;
}

// Reads and writes of one width. PTX has no 8-bit register, so a byte travels in a 16-bit one.
std::string memory_instructions(int bytes) {
  const int words = bytes > 4 ? bytes / 4 : 1;
  const bool vector = words > 1;
  const std::string type = vector ? concat("Vector<u32, ", words, ">") : concat("u", 8 * bytes);
  const std::string suffix = vector ? concat(".v", words, ".u32") : concat(".", type);
  const auto registers = [&](int first) {
    return vector ? concat("{", numbered("%", first, words), "}") : concat("%", first);
  };
  const auto operands = [&](std::string_view mode) {
    const std::string constraint = concat('"', mode, bytes < 4 ? "h" : "r", "\"(");
    return vector ? numbered(constraint + "w.at[", 0, words, "])") : constraint + "w)";
  };
  const std::string held = concat(bytes == 1 ? "u16" : type, " w");
  const std::string value_then_address = concat(suffix, " ", registers(0), ", [%", words, "];");
  const std::string address_then_value = concat(suffix, " [%0], ", registers(1), ";");
  // A predicate, unlike a branch, lets neighbouring accesses share the arithmetic of their addresses.
  const std::string if_live = concat("asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %", words + 1, ", 0; @p ");
  const auto read = [&](std::string_view name, std::string_view space, std::string_view clobber) {
    return concat("DEVICE void read_", name, "(const void* at, ", type, "& v, bool live) { ", held, "{}; ", if_live,
                  "ld.", space, value_then_address, " }\" : ", operands("+"), R"( : "l"(at), "r"(i32(live)))", clobber,
                  "); v = w; }\n");
  };
  return concat("DEVICE void read_shared(u32 at, ", type, "& v) { ", held, "; asm volatile(\"ld.shared",
                value_then_address, "\" : ", operands("="), " : \"r\"(at) : \"memory\"); v = w; }\n",
                "DEVICE void write_shared(u32 at, ", type, " v) { ", held, " = v; asm volatile(\"st.shared",
                address_then_value, R"(" ::"r"(at), )", operands(""), " : \"memory\"); }\n",
                read("global", "global", " : \"memory\""), read("readonly", "global.nc", ""),
                "DEVICE void write_global(void* at, ", type, " v, bool live) { ", held, " = v; ", if_live, "st.global",
                address_then_value, R"( }" ::"l"(at), )", operands(""), ", \"r\"(i32(live)) : \"memory\"); }\n");
}

// The whole box of a load counts towards the barrier's bytes, in bounds or not. An add is atomic for each element.
std::string tma_instructions(int rank) {
  const std::string coordinates = numbered("i32 x", 0, rank);
  const std::string operands = concat(numbered("\"r\"(x", 0, rank, ")"), " : \"memory\");\n}\n");
  const auto store = [&](std::string_view name, std::string_view head, std::string_view operation) {
    return concat("DEVICE void ", name, "(const TensorMap& map, ", coordinates, ", u32 from) {\n  asm volatile(\"",
                  head, ".async.bulk.tensor.", rank, "d.global.shared::cta", operation, ".bulk_group [%0, {",
                  numbered("%", 2, rank), "}], [%1];\"\n               ::\"l\"(&map), \"r\"(from), ", operands);
  };
  return concat("DEVICE void tma_load(u32 to, const TensorMap& map, ", coordinates, ", u32 bar) {\n",
                "  asm volatile(\"cp.async.bulk.tensor.", rank,
                "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {", numbered("%", 3, rank),
                "}], [%2];\"\n               ::\"r\"(to), \"l\"(&map), \"r\"(bar), ", operands,
                store("tma_store", "cp", ""), store("tma_add", "cp.reduce", ".add.tile"));
}

// d[64 x N] (+)= a[64 x 16] * b[16 x N], with `a` in shared memory or in four registers of pairs. MnA and MnB mark
// operands that are stored MN-major.
std::string wgmma_instructions(WgmmaShape shape) {
  ZL_ASSERT(shape.dtype == DType::BF16 || shape.dtype == DType::F16);
  ZL_ASSERT(shape.columns >= 8 && shape.columns <= 256 && shape.columns % 8 == 0, shape.columns);
  const std::string_view type = type_name(shape.dtype);
  const int n = shape.columns / 2;
  const auto define = [&](std::string_view parameters, std::string_view a, std::string_view rest,
                          std::string_view inputs) {
    return concat("template <", parameters, "> DEVICE void wgmma_", type, "(f32 (&d)[", n, "], ", a,
                  ", u64 b, bool accumulate) {\n  asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %", n,
                  ", 0; wgmma.mma_async.sync.aligned.m64n", shape.columns, "k16.f32.", type, ".", type, " {",
                  numbered("%", 0, n), "}, ", rest, "; }\"\n               : ", numbered("\"+f\"(d[", 0, n, "])"),
                  "\n               : \"r\"(i32(accumulate)), ", inputs, ");\n}\n");
  };
  return define("int MnA, int MnB", "u64 a", concat(numbered("%", n + 1, 2), ", p, 1, 1, ", numbered("%", n + 3, 2)),
                R"("l"(a), "l"(b), "n"(MnA), "n"(MnB))") +
         define("int MnB", "const u32* a", concat("{", numbered("%", n + 1, 4), "}, %", n + 5, ", p, 1, 1, %", n + 6),
                R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(MnB))");
}

// A warp loads four matrices of 8 lines of 16 bytes, and lane l says where line l % 8 of matrix l / 8 is. Of each
// matrix it gets word l % 4 of line l / 4; or, transposed, element l / 4 of lines l % 4 * 2 and the next.
std::string ldmatrix_instruction(bool transposed) {
  return concat("DEVICE Vector<u32, 4> load_matrices", transposed ? "_transposed" : "",
                "(u32 at) {\n  Vector<u32, 4> m;\n  asm volatile(\"ldmatrix.sync.aligned.m8n8.x4",
                transposed ? ".trans" : "",
                ".shared.b16 {%0, %1, %2, %3}, [%4];\"\n               : ", numbered("\"=r\"(m.at[", 0, 4, "])"),
                " : \"r\"(at) : \"memory\");\n  return m;\n}\n");
}

// d[16 x 8] += a[16 x depth] * b[depth x 8]
std::string mma_instruction(std::string_view type, int depth) {
  return concat("DEVICE void mma_", type, "(f32* d, Vector<u32, 4> a, u32 b0, u32 b1) {\n",
                "  asm volatile(\"mma.sync.aligned.m16n8k", depth, ".row.col.f32.", type, ".", type,
                ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};\"\n               : ",
                numbered("\"+f\"(d[", 0, 4, "])"), "\n               : ", numbered("\"r\"(a.at[", 0, 4, "])"),
                ", \"r\"(b0), \"r\"(b1));\n}\n");
}

}  // namespace

std::string instructions(const Target& target, const Products& products) {
  ZL_ASSERT(target.has_wgmma() || products.wgmma.empty(), target.architecture, " has no wgmma");
  std::string text;
  for (int bytes = 1; bytes <= 16; bytes *= 2) text += memory_instructions(bytes);
  text += kCommonInstructions;
  if (target.has_wgmma() || products.mma) text += kOperandInstructions;
  if (products.mma) {
    text += concat(kMmaInstructions, ldmatrix_instruction(false), ldmatrix_instruction(true));
    text += concat(mma_instruction("bf16", 16), mma_instruction("f16", 16), mma_instruction("tf32", 8));
  }
  if (target.has_wgmma()) {
    text += kHopperInstructions;
    for (int rank = 1; rank <= 5; ++rank) text += tma_instructions(rank);
    for (const WgmmaShape& shape : products.wgmma) text += wgmma_instructions(shape);
  }
  return text;
}

}  // namespace zellige::cuda
