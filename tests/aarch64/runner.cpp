// Runs one launch of the grid that it is linked with. It has no C library, so that it links and starts in
// milliseconds, and so that code which calls anything but what compile.h promises does not link.
#include <stddef.h>

#include "launch.h"

extern "C" {

void grid(const int64_t* arguments, void* arena, int32_t* locks, int32_t index);
extern const int64_t arena_bytes;

// Its fifth and sixth arguments are those that mmap wants for memory of no file.
int64_t system_call(int64_t, int64_t, int64_t, int64_t, int64_t number);
asm("system_call: mov x8, x4; mov x4, -1; mov x5, 0; svc 0; ret");

int32_t zellige_interrupt_word = 0;
int32_t zellige_must_stop() { return 0; }

void* memcpy(void* to, const void* from, size_t count) {
  for (size_t i = 0; i < count; ++i) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  return to;
}

void* memset(void* to, int byte, size_t count) {
  for (size_t i = 0; i < count; ++i) static_cast<char*>(to)[i] = static_cast<char>(byte);
  return to;
}
}

namespace zellige::test::aarch64 {
namespace {

enum SystemCall : int64_t { kRead = 63, kWrite = 64, kExit = 93, kMap = 222, kProtect = 226 };
constexpr int64_t kPage = 4096, kReadAndWrite = 3, kPrivateAndAnonymous = 0x22;

int64_t call(SystemCall number, int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) {
  return system_call(a, b, c, d, number);
}

void transfer(SystemCall number, void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t moved = call(number, number == kWrite, reinterpret_cast<int64_t>(data) + done, bytes - done);
    if (moved <= 0) call(kExit, 2);
    done += moved;
  }
}

// It starts so far into a page, and the pages on both sides cannot be touched.
char* allocate(int64_t bytes, int64_t offset = 0) {
  const int64_t usable = (offset + bytes + kPage - 1) / kPage * kPage;
  const int64_t start = call(kMap, 0, usable + 2 * kPage, 0, kPrivateAndAnonymous) + kPage;
  call(kProtect, start, usable, kReadAndWrite);
  return reinterpret_cast<char*>(start + offset);
}

template <class T>
T* receive(int64_t count, int64_t offset = 0) {
  char* data = allocate(count * sizeof(T), offset);
  transfer(kRead, data, count * sizeof(T));
  return reinterpret_cast<T*>(data);
}

void run() {
  const Launch& launch = *receive<Launch>(1);
  int64_t* arguments = receive<int64_t>(launch.arguments);
  auto* regions = reinterpret_cast<Region*>(allocate(launch.regions * sizeof(Region)));
  auto* copies = reinterpret_cast<char**>(allocate(launch.regions * sizeof(char*)));
  for (int64_t i = 0; i < launch.regions; ++i) {
    transfer(kRead, &regions[i], sizeof(Region));
    copies[i] = receive<char>(regions[i].bytes, regions[i].address % kPage);
  }
  const Pointer* pointers = receive<Pointer>(launch.pointers);
  for (int64_t i = 0; i < launch.pointers; ++i) {
    const auto [argument, region] = pointers[i];
    arguments[argument] += reinterpret_cast<int64_t>(copies[region]) - regions[region].address;
  }

  char* arena = allocate(arena_bytes, -arena_bytes & (kPage - 64));
  memset(arena, 0xFF, arena_bytes);  // NaN in every dtype
  auto* locks = reinterpret_cast<int32_t*>(allocate(kPage));
  for (int32_t index = 0; index < launch.indices; ++index) grid(arguments, arena, locks, index);
  for (int64_t i = 0; i < launch.regions; ++i) transfer(kWrite, copies[i], regions[i].bytes);
}

}  // namespace

extern "C" void _start() {
  run();
  call(kExit, 0);
}

}  // namespace zellige::test::aarch64
