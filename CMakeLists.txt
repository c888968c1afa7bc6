cmake_minimum_required(VERSION 3.22)
project(zellige VERSION 0.1.0 LANGUAGES C CXX)

option(ZELLIGE_TESTS "Build the C++ tests" OFF)
option(ZELLIGE_PYTHON "Build the Python module" OFF)
option(ZELLIGE_SANITIZE "Build with ASan and UBSan" OFF)
option(ZELLIGE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The interpreter must round each operation by itself, as generated code does.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare -ffp-contract=off)
if(ZELLIGE_WERROR)
  add_compile_options(-Werror)
endif()
if(ZELLIGE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

include(cmake/llvm.cmake)
include(cmake/unity.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

file(GLOB_RECURSE zellige_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE zellige_kernel_sources CONFIGURE_DEPENDS src/kernels/*.cpp)
list(REMOVE_ITEM zellige_sources ${zellige_kernel_sources})
include(cmake/build_id.cmake)

# The library's kernels see only the public headers and their own, so anyone could have written them.
add_library(zellige_kernels OBJECT ${zellige_kernel_sources})
target_include_directories(zellige_kernels PRIVATE include src/kernels)
target_link_libraries(zellige_kernels PRIVATE ZLIB::ZLIB)
compile_by_folder(zellige_kernels)

add_library(zellige STATIC ${zellige_sources} ${zellige_build_id_source} $<TARGET_OBJECTS:zellige_kernels>)
add_library(zellige::zellige ALIAS zellige)
target_compile_features(zellige PUBLIC cxx_std_20)
target_include_directories(zellige PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(zellige PRIVATE zellige_llvm OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})

compile_by_folder(zellige)
if(ZELLIGE_SANITIZE)
  # The tests spend most of their time in these.
  set_source_files_properties(src/backend/interpreter/interpreter.cpp src/ir/evaluate.cpp src/ir/ir.cpp
                              PROPERTIES COMPILE_OPTIONS -O2)
endif()

include(cmake/install.cmake)
if(ZELLIGE_PYTHON)
  add_subdirectory(python)
endif()
if(ZELLIGE_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
