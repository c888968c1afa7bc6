"""Our declarations of XLA's foreign function interface, against the header in the installed jaxlib."""

import os
import subprocess
from pathlib import Path

import jax

SOURCE = Path(__file__).parents[3] / "src"

# Ours, XLA's, and their fields as `ours=theirs`.
STRUCTURES = [
    ("Version", "Api_Version", "major=major_version minor=minor_version"),
    ("Metadata", "Metadata", "version=api_version traits state_type=state_type_id"),
    ("MetadataExtension", "Metadata_Extension", "base=extension_base base.type=extension_base.type metadata"),
    ("Text", "ByteSpan", "data=ptr size=len"),
    ("Buffer", "Buffer", "type=dtype data rank shape=dims"),
    ("Buffers", "Args", "count=size kinds=types items=args"),
    ("Buffers", "Rets", "count=size kinds=types items=rets"),
    ("Attributes", "Attrs", "count=size kinds=types names values=attrs"),
    ("CreateError", "Error_Create_Args", "message code=errc"),
    ("DestroyError", "Error_Destroy_Args", "error"),
    ("GetStream", "Stream_Get_Args", "context=ctx stream"),
    ("Allocate", "DeviceMemory_Allocate_Args", "context=ctx bytes=size alignment data"),
    ("Free", "DeviceMemory_Free_Args", "context=ctx bytes=size data"),
    ("Schedule", "ThreadPool_Schedule_Args", "context=ctx task data"),
    ("CountThreads", "ThreadPool_NumThreads_Args", "context=ctx count=num_threads"),
    ("GetDevice", "DeviceOrdinal_Get_Args", "context=ctx ordinal=device_ordinal"),
    ("CallFrame", "CallFrame", "header.extension=extension_start api context=ctx stage"),
    ("CallFrame", "CallFrame", "operands=args results=rets attributes=attrs"),
    ("Api", "Api", "create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy"),
    ("Api", "Api", "get_stream=XLA_FFI_Stream_Get get_device=XLA_FFI_DeviceOrdinal_Get"),
    ("Api", "Api", "allocate=XLA_FFI_DeviceMemory_Allocate free=XLA_FFI_DeviceMemory_Free"),
    ("Api", "Api", "schedule=XLA_FFI_ThreadPool_Schedule count_threads=XLA_FFI_ThreadPool_NumThreads"),
]
ELEMENT_TYPES = (
    "Pred",
    "S8",
    "S16",
    "S32",
    "S64",
    "U8",
    "U16",
    "U32",
    "F16",
    "F32",
    "F64",
    "BF16",
    "F8E5M2",
    "F8E4M3FN",
)
CONSTANTS = {
    "kMajorVersion": "API_MAJOR",
    "kMetadataExtension": "Extension_Metadata",
    "kInitializeStage": "ExecutionStage_INITIALIZE",
    "kExecuteStage": "ExecutionStage_EXECUTE",
    "kStringAttribute": "AttrType_STRING",
    "kInvalidArgument": "Error_Code_INVALID_ARGUMENT",
    "kResourceExhausted": "Error_Code_RESOURCE_EXHAUSTED",
    "kInternal": "Error_Code_INTERNAL",
    **{f"ElementType::{name}": f"DataType_{name.upper()}" for name in ELEMENT_TYPES},
}


def test_the_declarations_match_xlas_header():
    claims = ["kMinorVersion <= XLA_FFI_API_MINOR"]
    claims += [f"int({ours}) == XLA_FFI_{theirs}" for ours, theirs in CONSTANTS.items()]
    for ours, theirs, fields in STRUCTURES:
        for names in (field.split("=") for field in fields.split()):
            claims.append(f"offsetof({ours}, {names[0]}) == offsetof(XLA_FFI_{theirs}, {names[-1]})")
            claims.append(f"sizeof({ours}::{names[0]}) == sizeof(XLA_FFI_{theirs}::{names[-1]})")
    program = '#include "runtime/xla/ffi_api.h"\n#include "xla/ffi/api/c_api.h"\n'
    program += "using namespace zellige::xla;\n" + "".join(f"static_assert({claim});\n" for claim in claims)
    folders = SOURCE, SOURCE.with_name("include"), jax.ffi.include_dir()
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders)]
    compiled = subprocess.run([*command, "-xc++", "-"], input=program, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
