// The part of XLA's foreign function interface that zellige uses, so that building needs no jaxlib and the result does
// not depend on which one was installed. A test compares all of it with the headers in jaxlib.
#pragma once

#include <cstddef>
#include <cstdint>

#include "zellige/xla.h"

namespace zellige::xla {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 3;

inline constexpr int kMetadataExtension = 1;
inline constexpr int kInitializeStage = 2;
inline constexpr int kExecuteStage = 3;
inline constexpr int kStringAttribute = 4;
inline constexpr int kInvalidArgument = 3;
inline constexpr int kResourceExhausted = 8;
inline constexpr int kInternal = 13;
// XLA refuses to allocate with any larger alignment.
inline constexpr size_t kMaxAlignment = 16;

enum class ElementType : int32_t {  // NOLINT(performance-enum-size): XLA's is this wide
  Pred = 1,
  S8 = 2,
  S16 = 3,
  S32 = 4,
  S64 = 5,
  U8 = 6,
  U16 = 7,
  U32 = 8,
  F16 = 10,
  F32 = 11,
  F64 = 12,
  BF16 = 16,
  F8E5M2 = 19,
  F8E4M3FN = 20,
};

struct Context;

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

// Nearly every structure begins so. `size` is in bytes, and may exceed what XLA expects.
struct Header {
  size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
  int64_t state_type;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Text {
  const char* data;
  size_t size;
};

struct Buffer {
  Header header;
  ElementType type;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  Buffer* const* items;
};

struct Attributes {
  Header header;
  int64_t count;
  const int* kinds;
  Text* const* names;
  void* const* values;
};

struct CreateError {
  Header header{sizeof(CreateError)};
  const char* message;
  int code;
};

struct DestroyError {
  Header header{sizeof(DestroyError)};
  Error* error;
};

struct GetStream {
  Header header{sizeof(GetStream)};
  Context* context;
  void* stream;
};

struct Allocate {
  Header header{sizeof(Allocate)};
  Context* context;
  size_t bytes, alignment;
  void* data;
};

struct Free {
  Header header{sizeof(Free)};
  Context* context;
  size_t bytes;
  void* data;
};

struct Schedule {
  Header header{sizeof(Schedule)};
  Context* context;
  void (*task)(void* data);
  void* data;
};

struct CountThreads {
  Header header{sizeof(CountThreads)};
  Context* context;
  int64_t* count;
};

struct GetDevice {
  Header header{sizeof(GetDevice)};
  Context* context;
  int32_t ordinal;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(CreateError*);
  const void* get_message;
  void (*destroy_error)(DestroyError*);
  const void* register_handler;
  Error* (*get_stream)(GetStream*);
  const void* types_and_state[4];
  Error* (*allocate)(Allocate*);
  Error* (*free)(Free*);
  Error* (*schedule)(Schedule*);
  Error* (*count_threads)(CountThreads*);
  const void* futures_and_run_id[4];
  Error* (*get_device)(GetDevice*);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

}  // namespace zellige::xla
