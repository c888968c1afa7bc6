// Host twins of the instructions in backend/cuda/instructions.cpp. The emulator pastes this file over them.
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ static inline
#define __launch_bounds__(...)
#define LINE int line = __builtin_LINE()

template <class To, class From> DEVICE To bit_cast(From x) { return __builtin_bit_cast(To, x); }

using emulator::block_count;
using emulator::block_index;
using emulator::thread_index;
DEVICE void assume(bool holds) { if (!holds) emulator::fault("an assumption does not hold"); }
DEVICE u32 shared_base() { return emulator::kSharedBase; }

DEVICE void sync_block(LINE) { emulator::named_barrier(0, 0, line); }
DEVICE void sync_warp(LINE) { emulator::sync_warp(line); }
DEVICE void barrier_sync(u32 id, u32 threads, LINE) { emulator::named_barrier(id, threads, line); }
DEVICE u32 shuffle_word(u32 v, u32 lane) { return emulator::shuffle(v, lane); }
DEVICE u32 shuffle_word_xor(u32 v, u32 mask) { return emulator::shuffle(v, thread_index() ^ mask); }
DEVICE bool vote_any(bool b) {
  for (u32 mask = 1; mask < 32; mask *= 2) b |= shuffle_word_xor(b, mask);
  return b;
}

// Threads switch only where they synchronise, so any update is atomic.
DEVICE u32 count_up(u32* p, u32 last) {
  u32& counter = *(u32*)emulator::global(p, 4);
  const u32 old = counter;
  counter = old >= last ? 0 : old + 1;
  return old;
}
DEVICE void atomic_add(i32* p, i32 v) { *(u32*)emulator::global(p, 4) += v; }
DEVICE void atomic_add(i64* p, i64 v) { *(u64*)emulator::global(p, 8) += v; }
DEVICE void atomic_add(f32* p, f32 v) { *(f32*)emulator::global(p, 4) += v; }
template <class T, class V> DEVICE T fetch_sum(T* p, V v) {
  const T old = *(T*)emulator::global(p, sizeof(T));
  atomic_add(p, v);
  return old;
}
template <bool IsMax, class T> DEVICE T fetch_extreme(T* p, T v) {
  T& element = *(T*)emulator::global(p, sizeof(T));
  const T old = element;
  if (old == old && !(IsMax ? v <= old : old <= v)) element = v;
  return old;
}
template <class T, class V> DEVICE T fetch_max(T* p, V v) { return fetch_extreme<true, T>(p, v); }
template <class T, class V> DEVICE T fetch_min(T* p, V v) { return fetch_extreme<false, T>(p, v); }

template <class W> DEVICE void read_shared(u32 at, W& w) { emulator::read_shared(at, &w, sizeof w); }
template <class W> DEVICE void write_shared(u32 at, W w) { emulator::write_shared(at, &w, sizeof w); }
template <class W> DEVICE void write_shared_unordered(u32 at, W w) { __builtin_memcpy(emulator::update_shared(at, sizeof w), &w, sizeof w); }
DEVICE void add_shared(u32 at, f32 v) { *(f32*)emulator::update_shared(at, 4) += v; }
DEVICE void add_shared(u32 at, i32 v) { *(u32*)emulator::update_shared(at, 4) += v; }
DEVICE void add_shared(u32 at, i64 v) { *(u64*)emulator::update_shared(at, 8) += v; }
template <class W> DEVICE void read_global(const void* at, W& w, bool live) { w = live ? *(W*)emulator::global(at, sizeof w) : W{}; }
template <class W> DEVICE void read_readonly(const void* at, W& w, bool live) { read_global(at, w, live); }
template <class W> DEVICE void write_global(void* at, W w, bool live) { if (live) *(W*)emulator::global(at, sizeof w) = w; }

DEVICE f32 op_exp2(f32 x) { return x < -126.f ? 0.f : __builtin_exp2f(x); }
DEVICE f32 op_log2(f32 x) { return __builtin_log2f(x); }
DEVICE f32 reciprocal(f32 x) { return 1.f / x; }
DEVICE f32 op_erf(f32 x) { return __builtin_erff(x); }
DEVICE f32 op_bitcast(i32 x) { return bit_cast<f32>(x); }
DEVICE i32 op_bitcast(f32 x) { return bit_cast<i32>(x); }
DEVICE f64 op_bitcast(i64 x) { return bit_cast<f64>(x); }
DEVICE i64 op_bitcast(f64 x) { return bit_cast<i64>(x); }
DEVICE f32 op_floor(f32 x) { return __builtin_floorf(x); }
DEVICE f64 op_floor(f64 x) { return __builtin_floor(x); }
DEVICE f32 op_sqrt(f32 x) { return __builtin_sqrtf(x); }
DEVICE f64 op_sqrt(f64 x) { return __builtin_sqrt(x); }
DEVICE f32 op_abs(f32 x) { return __builtin_fabsf(x); }
DEVICE f64 op_abs(f64 x) { return __builtin_fabs(x); }
DEVICE f32 op_fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
DEVICE f64 op_fma(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
DEVICE f32 op_nan_max(f32 a, f32 b) { return a > b || b != b ? a : b; }
DEVICE f64 op_nan_max(f64 a, f64 b) { return a > b || b != b ? a : b; }

DEVICE f32 widen(f16 x) { return emulator::widen_f16(x.bits); }
DEVICE f16 round_f16(f32 x) { return {emulator::round_f16(x)}; }
DEVICE bf16 round_bf16(f32 x) {
  const u32 v = bit_cast<u32>(x);
  return {u16(x != x ? 0x7FFF : (v + 0x7FFF + (v >> 16 & 1)) >> 16)};
}
DEVICE u32 pack_f16(f32 low, f32 high) { return round_f16(low).bits | u32(round_f16(high).bits) << 16; }
DEVICE u32 pack_bf16(f32 low, f32 high) { return round_bf16(low).bits | u32(round_bf16(high).bits) << 16; }

DEVICE u32 unhoisted(u32 x) { return x; }
DEVICE u32 multiply_f16_pairs(u32 a, u32 b) {
  return pack_f16(widen(f16{u16(a)}) * widen(f16{u16(b)}), widen(f16{u16(a >> 16)}) * widen(f16{u16(b >> 16)}));
}

using emulator::copy_commit;
DEVICE void copy_async(u32 to, const void* from, bool live, LINE) { emulator::copy_async(to, from, live ? 16 : 0, line); }
DEVICE void copy_async_bytes(u32 to, const void* from, u32 bytes, LINE) { emulator::copy_async(to, from, bytes, line); }
template <int Pending> DEVICE void copy_wait(LINE) { emulator::copy_wait(Pending, line); }

// To nearest, with ties away from zero.
DEVICE u32 round_tf32(u32 x) { return (x & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFE000 : (x + 0x1000) & 0xFFFFE000; }
DEVICE Vector<u32, 4> load_matrices(u32 at, LINE) { Vector<u32, 4> m; emulator::load_matrices(at, false, m.at, line); return m; }
DEVICE Vector<u32, 4> load_matrices_transposed(u32 at, LINE) { Vector<u32, 4> m; emulator::load_matrices(at, true, m.at, line); return m; }
#define DEFINE_MMA(name, type)                                          \
  DEVICE void name(f32* d, Vector<u32, 4> a, u32 b0, u32 b1, LINE) {    \
    const u32 b[] = {b0, b1};                                           \
    emulator::mma(emulator::MmaType::type, d, a.at, b, line);           \
  }
DEFINE_MMA(mma_bf16, Bf16)
DEFINE_MMA(mma_f16, F16)
DEFINE_MMA(mma_tf32, Tf32)

#if EMULATE_HOPPER
#define __CUDA_ARCH__ 900
using emulator::bulk_commit;
using emulator::bulk_wait_read;
using emulator::fence_proxy_async;

DEVICE void mbarrier_init(u32 bar, u32 arrivals, LINE) { emulator::mbarrier_init(bar, arrivals, line); }
DEVICE void mbarrier_arrive(u32 bar, LINE) { emulator::mbarrier_arrive(bar, 0, line); }
DEVICE void mbarrier_arrive_expect(u32 bar, u32 bytes, LINE) { emulator::mbarrier_arrive(bar, bytes, line); }
DEVICE void mbarrier_wait(u32 bar, u32 parity, LINE) { emulator::mbarrier_wait(bar, parity, line); }

// Not the first lane, which the hardware does not promise.
DEVICE bool elect_one() { return emulator::shuffle(thread_index(), 5) == thread_index(); }

template <int N> DEVICE void registers_grow(LINE) { emulator::set_registers(N, true, line); }
template <int N> DEVICE void registers_shrink(LINE) { emulator::set_registers(N, false, line); }


// A map that remembers the line where it was passed. The arguments after it are the coordinates and then an address.
struct MapAtLine {
  MapAtLine(const TensorMap& map, LINE) : map(&map), line(line) {}
  const TensorMap* map;
  int line;
};
template <class... X> DEVICE void tma_load(u32 to, MapAtLine m, X... rest) {
  const int x[] = {int(rest)...}, rank = sizeof...(X) - 1;
  emulator::tma_load(to, m.map, x, rank, x[rank], m.line);
}
template <bool Add = false, class... X> DEVICE void tma_store(MapAtLine m, X... rest) {
  const int x[] = {int(rest)...}, rank = sizeof...(X) - 1;
  emulator::tma_store(x[rank], m.map, x, rank, Add, m.line);
}
template <class... X> DEVICE void tma_add(MapAtLine m, X... rest) { tma_store<true>(m, rest...); }

DEVICE void store_matrices(u32 at, Vector<u32, 4> m) {
  if (at % 16) emulator::fault("stmatrix at offset %u is misaligned", at - emulator::kSharedBase);
  const u32 lane = thread_index() % 32;
  for (u32 i = 0; i < 4; ++i) write_shared(emulator::shuffle(at, i * 8 + lane / 4) + lane % 4 * 4, m.at[i]);
}

DEVICE void store_matrices_transposed(u32 at, Vector<u32, 4> m) {
  if (at % 16) emulator::fault("stmatrix at offset %u is misaligned", at - emulator::kSharedBase);
  const u32 lane = thread_index() % 32;
  for (u32 i = 0; i < 8; ++i) {
    const u32 column = emulator::shuffle(at, i / 2 * 8 + lane % 4 * 2 + i % 2);
    write_shared(column + lane / 4 * 2, u16(m.at[i / 2] >> i % 2 * 16));
  }
}

DEVICE u32 widen_e4m3_pair(u16 pair) {
  const auto value_of = [](u32 bits) {
    const u32 exponent = bits >> 3 & 15, fraction = bits & 7;
    const f32 size = (bits & 127) == 127 ? __builtin_nanf("") : exponent ? ((8 + fraction) << exponent) / 1024.f : fraction / 512.f;
    return bits & 128 ? -size : size;
  };
  return pack_f16(value_of(pair & 255), value_of(pair >> 8));
}

DEVICE void wgmma_fence(LINE) { emulator::wgmma_fence(line); }
DEVICE void wgmma_commit(LINE) { emulator::wgmma_commit(line); }
template <int Pending> DEVICE void wgmma_wait(LINE) { emulator::wgmma_wait(Pending, line); }
template <int N> DEVICE void pin(f32 (&)[N]) {}
template <int N> DEVICE void pin(u32 (&)[N]) {}

#define DEFINE_WGMMA(name, bf16)                                                                                  \
  template <int MnA, int MnB, int N> DEVICE void name(f32 (&d)[N], u64 a, u64 b, bool accumulate, LINE) {         \
    emulator::wgmma({d, 2 * N, bf16, nullptr, a, b, MnA, MnB, accumulate}, line);                                 \
  }                                                                                                               \
  template <int MnB, int N> DEVICE void name(f32 (&d)[N], const u32* a, u64 b, bool accumulate, LINE) {           \
    emulator::wgmma({d, 2 * N, bf16, a, 0, b, false, MnB, accumulate}, line);                                     \
  }
DEFINE_WGMMA(wgmma_bf16, true)
DEFINE_WGMMA(wgmma_f16, false)
#endif

// UBSan's checks call these. NVRTC too may assume that such things never happen.
struct SourceLocation {
  const char* file;
  unsigned line;
};
#define DEFINE_HANDLER(name, what)                                              \
  extern "C" void __ubsan_handle_##name##_abort(void* at, void*, void*) {       \
    emulator::fault(what " in line %u", ((SourceLocation*)at)->line);           \
  }
DEFINE_HANDLER(add_overflow, "signed overflow")
DEFINE_HANDLER(sub_overflow, "signed overflow")
DEFINE_HANDLER(mul_overflow, "signed overflow")
DEFINE_HANDLER(divrem_overflow, "undefined division")
DEFINE_HANDLER(shift_out_of_bounds, "undefined shift")
extern "C" void __ubsan_handle_negate_overflow_abort(void* at, void*) { __ubsan_handle_sub_overflow_abort(at, 0, 0); }
extern "C" void __ubsan_handle_out_of_bounds_abort(void* at, void*) {
  emulator::fault("index outside an array of registers in line %u", ((SourceLocation*)at)->line);
}

template <auto Kernel, class... P> constexpr emulator::Entry entry_of(void (*)(P...), int max_threads, int min_blocks = 1) {
  const auto call = [](void** arguments) {
    // Braces evaluate from left to right.
    struct InOrder { InOrder(const P&... p) { Kernel(p...); } };
    InOrder{*static_cast<P*>(*arguments++)...};
  };
  return {call, max_threads, min_blocks, sizeof...(P), {sizeof(P)...}};
}
