// The part of the prelude that is plain C++, around that of instructions.cpp.
#include "backend/cuda/primitives.h"

#include "support/check.h"

namespace zellige::cuda {
namespace {

constexpr std::string_view kTypes = R"cuda(#define DEVICE __device__ __forceinline__
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };
struct alignas(64) TensorMap { u64 opaque[16]; };

)cuda";

constexpr std::string_view kCommonHelpers = R"cuda(
template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T> constexpr bool kHalf = kSame<T, f16> || kSame<T, bf16>;
template <class T> constexpr bool kFloat = kSame<T, f32> || kSame<T, f64>;
template <int Bytes> struct WordOf { using Type = Vector<u32, Bytes / 4>; };
template <> struct WordOf<1> { using Type = u8; };
template <> struct WordOf<2> { using Type = u16; };
template <> struct WordOf<4> { using Type = u32; };
template <class T> using Word = typename WordOf<sizeof(T)>::Type;
template <class T> DEVICE T from_word(Word<T> w) { if constexpr (kSame<T, bool>) return w != 0; else return bit_cast<T>(w); }

template <class T> DEVICE T load_shared(u32 at) { Word<T> w; read_shared(at, w); return from_word<T>(w); }
template <class T> DEVICE T load_global(const T* p, bool live = true) { Word<T> w; read_global(p, w, live); return from_word<T>(w); }
template <class T> DEVICE T load_readonly(const T* p, bool live = true) { Word<T> w; read_readonly(p, w, live); return from_word<T>(w); }
template <class T> DEVICE void store_shared(u32 at, T v) { write_shared(at, bit_cast<Word<T>>(v)); }
template <class T> DEVICE void store_global(T* p, T v, bool live = true) { write_global(p, bit_cast<Word<T>>(v), live); }

template <class T, class Move> DEVICE T move_words(T v, Move move) {
  const Word<T> w = bit_cast<Word<T>>(v);
  if constexpr (sizeof(T) == 8) return bit_cast<T>(Word<T>{{move(w.at[0]), move(w.at[1])}});
  else return from_word<T>(move(w));
}
template <class T> DEVICE T shuffle(T v, u32 lane) { return move_words(v, [=](u32 w) { return shuffle_word(w, lane); }); }
template <class T> DEVICE T shuffle_xor(T v, u32 mask) { return move_words(v, [=](u32 w) { return shuffle_word_xor(w, mask); }); }

template <class T> DEVICE u32 pack(T low, T high) { return low.bits | u32(high.bits) << 16; }
template <class T> DEVICE T low_half(u32 pair) { return {u16(pair)}; }
template <class T> DEVICE T high_half(u32 pair) { return {u16(pair >> 16)}; }
DEVICE f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }
DEVICE f32 widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }
// As a float16 these bits are 256 times too small. Only those of a NaN carry into the top of its exponent.
DEVICE f32 widen(e4m3 x) {
  const u32 moved = (x.bits & 0x80) << 8 | (x.bits & 0x7F) << 7;
  return widen(f16{u16(moved | ((moved + 0x80) & 0x4000))}) * 256.0f;
}
// The instruction for this saturates, where NumPy overflows. `step`'s last place is a subnormal's, so adding it rounds.
template <int Fraction, int Bias, u32 Overflow, u32 NaN> DEVICE u8 round_f8(f32 x) {
  constexpr u32 dropped = 23 - Fraction, step = (128 - Bias + dropped) << 23;
  const u32 size = bit_cast<u32>(x) & 0x7FFFFFFF;
  const u32 normal = (size - ((127 - Bias) << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  const u32 subnormal = bit_cast<u32>(bit_cast<f32>(size) + bit_cast<f32>(step)) - step;
  return (x != x ? NaN : size < (128 - Bias) << 23 ? subnormal : normal < Overflow ? normal : Overflow) | bit_cast<u32>(x) >> 31 << 7;
}

template <class To, class From> DEVICE To cast(From x) {
  if constexpr (kSame<To, From>) return x;
  else if constexpr (kHalf<From> || kSame<From, e4m3> || kSame<From, e5m2>) return cast<To>(widen(x));
  else if constexpr (kSame<To, e4m3>) return {round_f8<3, 7, 0x7F, 0x7F>(f32(x))};
  else if constexpr (kSame<To, e5m2>) return {round_f8<2, 15, 0x7C, 0x7E>(f32(x))};
  else if constexpr (kSame<To, f16>) return round_f16(f32(x));
  else if constexpr (kSame<To, bf16>) return round_bf16(f32(x));
  else if constexpr (kFloat<From> && !kFloat<To> && !kSame<To, bool>) {
    constexpr i64 highest = ~0ull >> (64 - 8 * sizeof(To) + (To(-1) < 1)), lowest = To(-1) < 1 ? ~highest : 0;
    return x != x ? To(0) : x <= From(lowest) ? To(lowest) : x >= From(highest) ? To(highest) : To(x);
  } else return To(x);
}

// Integers wrap, which C++ promises only for unsigned ones.
template <class T> DEVICE T wrapping(T x) { return x; }
DEVICE u32 wrapping(i32 x) { return x; }
DEVICE u64 wrapping(i64 x) { return x; }
template <class T> DEVICE T op_neg(T x) { return -wrapping(x); }
template <class T> DEVICE T op_abs(T x) { return x < 0 ? op_neg(x) : x; }
template <class T> DEVICE T op_not(T x) { if constexpr (kSame<T, bool>) return !x; else return ~x; }
template <class T> DEVICE T op_add(T a, T b) { return wrapping(a) + wrapping(b); }
template <class T> DEVICE T op_sub(T a, T b) { return wrapping(a) - wrapping(b); }
template <class T> DEVICE T op_mul(T a, T b) { return wrapping(a) * wrapping(b); }
template <class T> DEVICE T op_div(T a, T b) { return a / b; }
template <class T> DEVICE T op_trunc_div(T a, T b) { return b == 0 ? 0 : b == -1 ? op_neg(a) : a / b; }
template <class T> DEVICE T op_rem(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }
template <class T> DEVICE T op_floor_div(T a, T b) { const T r = op_rem(a, b); return op_trunc_div(a, b) - (r != 0 && (r ^ b) < 0); }
template <class T> DEVICE T op_mod(T a, T b) { const T r = op_rem(a, b); return r != 0 && (r ^ b) < 0 ? r + b : r; }
template <class T> DEVICE T op_min(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T op_max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T op_and(T a, T b) { return a & b; }
template <class T> DEVICE T op_or(T a, T b) { return a | b; }
template <class T> DEVICE T op_xor(T a, T b) { return a ^ b; }
template <class T> DEVICE T op_shl(T a, T b) { return wrapping(b) < 8 * sizeof(T) ? wrapping(a) << b : 0; }
template <class T> DEVICE T op_shr(T a, T b) { return a >> (wrapping(b) < 8 * sizeof(T) ? b : T(8 * sizeof(T) - 1)); }
// -floor(-x / Divisor), in which the lowest x is its own negation.
template <class T, T Divisor> DEVICE T divide_rounding_up(T x) {
  constexpr T kLowest = T(1ull << (8 * sizeof(T) - 1));
  return x == kLowest ? (kLowest + 1) / -Divisor + 1 : x / Divisor + (x % Divisor > 0);
}
template <class T> DEVICE bool op_eq(T a, T b) { return a == b; }
template <class T> DEVICE bool op_ne(T a, T b) { return a != b; }
template <class T> DEVICE bool op_lt(T a, T b) { return a < b; }
template <class T> DEVICE bool op_le(T a, T b) { return a <= b; }
template <class T> DEVICE T op_select(bool condition, T a, T b) { return condition ? a : b; }

DEVICE bool is_far_from_zero(f32 x) { return op_abs(x) >= 0.625f; }
DEVICE f32 tanh_near_zero(f32 x) {
  const f32 s = x * x;
  const f32 high = op_fma(op_fma(-0.00571704702f, s, 0.020650588f), s, -0.0537435003f);
  return x * op_fma(op_fma(op_fma(high, s, 0.133314908f), s, -0.333332837f), s, 1.0f);
}
DEVICE f32 op_tanh(f32 x) {
  const f32 size = op_fma(-2.0f, reciprocal(op_exp2(op_abs(x) * 2.88539008f) + 1.0f), 1.0f), near = tanh_near_zero(x);
  const f32 far = bit_cast<f32>(bit_cast<u32>(size) | (bit_cast<u32>(x) & 1u << 31));
  return is_far_from_zero(x) ? far : near;
}

// Addresses may be computed from any index; only those inside the array are used.
template <class T> DEVICE T* moved(T* p, u64 elements) { return p + i64(elements); }
template <class T> struct Shared { u32 at; };
template <class T> DEVICE Shared<T> moved(Shared<T> p, u64 elements) { return {p.at + u32(elements) * u32(sizeof(T))}; }
template <class T> DEVICE T load_scratch(Shared<T> p, bool live = true) { return live ? load_shared<T>(p.at) : T{}; }
template <class T> DEVICE void store_scratch(Shared<T> p, T v, bool live = true) { if (live) store_shared(p.at, v); }
template <class T> DEVICE void scatter_scratch(Shared<T> p, T v, bool live) { if (live) write_shared_unordered(p.at, bit_cast<Word<T>>(v)); }
template <class T> DEVICE void atomic_add(Shared<T> p, T v) { add_shared(p.at, v); }
template <int N, class T> DEVICE auto as_run(T* p) { return reinterpret_cast<Vector<T, N>*>(p); }
template <int N, class T> DEVICE auto as_run(const T* p) { return reinterpret_cast<const Vector<T, N>*>(p); }
template <int N, class T> DEVICE auto as_run(Shared<T> p) { return Shared<Vector<T, N>>{p.at}; }
template <class T> DEVICE bool is_aligned(T* p) { return u64(p) % sizeof(T) == 0; }
template <class T> DEVICE bool is_aligned(Shared<T> p) { return p.at % sizeof(T) == 0; }
template <class T> DEVICE bool inside(T index, i32 size) { return wrapping(index) < u32(size); }
DEVICE i32 narrowed(i64 origin) { return origin == i32(origin) ? i32(origin) : i32(1u << 31); }
template <class T> DEVICE u32 clamp_to(T x, i32 high) { return x < 0 ? 0 : x > high ? high : u32(x); }
DEVICE u32 room_after(i32 origin, i32 size) { return origin < size ? u32(size) - u32(origin) : 0; }
// The positions along one side of a tile that are valid and inside the array.
struct Span { u32 first, count; };
DEVICE Span live_span(i32 origin, u32 valid, i32 size) {
  const u32 first = origin < 0 ? 0 - u32(origin) : 0, end = op_min(valid, room_after(origin, size));
  return {first, end > first ? end - first : 0};
}
DEVICE bool within(u32 position, Span span) { return position - span.first < span.count; }
// A row of a table of pages, from a tile's first position on. A row outside the table is not `real`, and holds zeros.
template <u32 Slots, class T> struct PageTable { const T* row; bool real; u64 step; i32 entries, pages; i64 first; u32 skew; };
template <u32 Slots, class T, class P> DEVICE auto page_table(const T* row, bool real, u64 step, i32 entries, i32 pages, P position) {
  return PageTable<Slots, T>{row, real, step, entries, pages, op_floor_div<P>(position, Slots), u32(op_mod<P>(position, Slots))};
}
template <u32 Slots, class T> DEVICE u32 slot_of(PageTable<Slots, T> table, u32 line) { return (table.skew + line) % Slots; }
template <u32 Slots, class T> DEVICE i32 page_of(PageTable<Slots, T> table, u32 line, bool valid) {
  const i64 entry = op_add<i64>(table.first, (table.skew + line) / Slots);
  const bool listed = valid && inside(entry, table.entries);
  const T page = load_global(moved(table.row, u64(entry) * table.step), listed && table.real);
  return listed && inside(page, table.pages) ? i32(page) : -1;
}
template <class T> DEVICE T half_of(u32 pair, u32 which) { return which ? high_half<T>(pair) : low_half<T>(pair); }

)cuda";

constexpr std::string_view kOperandHelpers = R"cuda(#if __CUDA_ARCH__ < 890
// As widen(e4m3) does, for both at once.
DEVICE u32 widen_e4m3_pair(u16 pair) {
  const u32 both = (pair & 0xFFu) << 8 | (pair & 0xFF00u) << 16, moved = (both & 0x80008000) | (both >> 1 & 0x3F803F80);
  return multiply_f16_pairs(moved | ((moved + 0x00800080) & 0x40004000), 0x5C005C00);
}
#endif
// Two 8-bit floats as a pair of 16-bit ones, exactly. An e5m2 is the high byte of a float16.
template <class To, class From> DEVICE u32 widen_pair(From low, From high) {
  const u32 pair = kSame<From, e4m3> ? widen_e4m3_pair(low.bits | high.bits << 8) : low.bits << 8 | u32(high.bits) << 24;
  return kSame<To, f16> ? pair : pack_bf16(widen(low_half<f16>(pair)), widen(high_half<f16>(pair)));
}

// Where a byte of a line lies, in a tile that is cut into panels of `Width` bytes.
template <u32 Width, u32 PanelBytes> DEVICE u32 swizzled(u32 line, u32 byte) {
  return byte / Width * PanelBytes + line * Width + (byte % Width ^ line / (128 / Width) % (Width / 16) * 16);
}
// The same from a known place, some multiple of 8 lines down and some bytes along that carry into none of its own.
template <u32 Width, u32 PanelBytes> DEVICE u32 swizzled_from(u32 place, u32 lines, u32 bytes) {
  return (place ^ bytes % Width) + (bytes / Width * PanelBytes + lines * Width);
}

)cuda";

constexpr std::string_view kMmaHelpers = R"cuda(DEVICE Vector<u32, 4> round_tf32(Vector<u32, 4> v) {
  return {{round_tf32(v.at[0]), round_tf32(v.at[1]), round_tf32(v.at[2]), round_tf32(v.at[3])}};
}
DEVICE Vector<u32, 4> joined(Vector<u32, 2> a, Vector<u32, 2> b) { return {{a.at[0], a.at[1], b.at[0], b.at[1]}}; }
// Of the 16 bytes from a position on.
template <class T> DEVICE u32 live_bytes(u32 position, Span span) {
  return within(position, span) ? op_min(u32((span.first + span.count - position) * sizeof(T)), 16u) : 0;
}
// Among four adjacent lanes, the nth gets the nth pair of each.
template <class T> DEVICE Vector<T, 8> trade_pairs(Vector<T, 8> elements) {
  auto pairs = bit_cast<Vector<u32, 4>>(elements);
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 bit = 1 + i / 2, low = i % 2 * (3 - bit);
    const bool upper = thread_index() & bit;
    const u32 got = shuffle_word_xor(upper ? pairs.at[low] : pairs.at[low + bit], bit);
    pairs.at[low] = upper ? got : pairs.at[low];
    pairs.at[low + bit] = upper ? pairs.at[low + bit] : got;
  }
  return bit_cast<Vector<T, 8>>(pairs);
}
// Two lanes, four apart, hold the rows of a 2 x 2 matrix and get its columns.
template <class T> DEVICE Vector<T, 2> trade_corners(Vector<T, 2> row) {
  const bool upper = thread_index() & 4;
  const T got = shuffle_xor(upper ? row.at[0] : row.at[1], 4);
  return {{upper ? got : row.at[0], upper ? row.at[1] : got}};
}

)cuda";

constexpr std::string_view kHopperHelpers = R"cuda(// `swizzle` is 16 (none), 32, 64 or 128 bytes.
DEVICE u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, u32 swizzle) {
  const u64 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : swizzle == 32 ? 3 : 0;
  return u64((address & 0x3FFFF) >> 4) | u64(leading_bytes >> 4) << 16 | u64(stride_bytes >> 4) << 32 | mode << 62;
}
// Moves the start address; adding to the low word alone keeps the arithmetic 32-bit.
DEVICE u64 advance(u64 descriptor, u32 bytes) { return (descriptor & 0xFFFFFFFF00000000ull) | (u32(descriptor) + (bytes >> 4)); }
template <int N> DEVICE auto part_of(f32* accumulator) -> f32 (&)[N] { return *reinterpret_cast<f32(*)[N]>(accumulator); }

// Whether a box would reach elements of the array that are past the valid ones.
DEVICE bool overhangs(i32 origin, u32 valid, i32 size, u32 box) { return valid < box && valid < room_after(origin, size); }
// One warp zeroes all of a Lines x Length tile but the first `length` elements of its first `lines` lines.
template <class T, u32 Width, u32 PanelBytes, u32 Lines, u32 Length>
DEVICE void clear_tail(u32 tile, u32 lines, u32 length, u32 lane) {
  constexpr u32 kChunks = Length * sizeof(T) / 16;
#pragma unroll 1
  for (u32 i = lane; i < Lines * kChunks; i += 32) {
    const u32 line = i / kChunks, byte = i % kChunks * 16, live = line < lines ? length * sizeof(T) : 0;
    const u32 at = tile + swizzled<Width, PanelBytes>(line, byte);
    if (live <= byte) store_shared(at, Vector<u32, 4>{});
#pragma unroll 1
    for (u32 kept = live - byte; live > byte && kept < 16; kept += sizeof(T)) store_shared(at + kept, T{});
  }
}

)cuda";

}  // namespace

std::string prelude(const Target& target, const Products& products) {
  const bool hopper = target.has_wgmma();
  return concat(kTypes, kInstructionsBegin, instructions(target, products), kInstructionsEnd, kCommonHelpers,
                hopper || products.mma ? kOperandHelpers : "", products.mma ? kMmaHelpers : "",
                hopper ? kHopperHelpers : "");
}

std::string_view type_name(DType dtype) {
  constexpr std::string_view kNames[] = {"bool", "i8",   "u8",   "i16", "u16",  "i32", "u32",
                                         "i64",  "e4m3", "e5m2", "f16", "bf16", "f32", "f64"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace zellige::cuda
