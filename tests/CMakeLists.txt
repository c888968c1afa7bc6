find_package(GTest REQUIRED)
add_compile_options($<$<CONFIG:Release>:-O1>)  # more would take longer to compile than it saves

# One executable for each folder of tests, named after it: backend/cpu gives test_backend_cpu.
function(add_test_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(REMOVE_ITEM sources ${generator_sources})
  if(NOT sources)
    return()
  endif()
  string(REPLACE "/" "_" name test_${folder})
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/kernels
                                             ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${ARGN} zellige GTest::gmock GTest::gtest_main)
  compile_by_folder(${name})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ZELLIGE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
endfunction()

file(GLOB generator_sources CONFIGURE_DEPENDS random/*.cpp)
list(FILTER generator_sources EXCLUDE REGEX "_test\\.cpp$")
add_library(test_generator OBJECT ${generator_sources})
compile_by_folder(test_generator)
target_include_directories(test_generator PUBLIC ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_generator PUBLIC zellige)

add_subdirectory(aarch64)
add_subdirectory(emulator)
add_subdirectory(fuzz)

add_test_folder(ir)
add_test_folder(passes)
add_test_folder(language)
add_test_folder(runtime)
add_test_folder(backend/cpu test_aarch64)
add_test_folder(backend/cuda test_gpu)
add_test_folder(runtime/cuda test_gpu)
add_test_folder(random test_generator test_gpu test_aarch64)
add_test_folder(views test_gpu)
add_test_folder(kernels/attention test_gpu test_aarch64)
add_test_folder(kernels/grouped test_gpu)
add_test_folder(kernels/linear test_gpu test_aarch64)
add_test_folder(kernels/paged test_gpu test_aarch64)
add_test_folder(kernels/recurrent)
add_test_folder(kernels/varlen test_gpu)

# The longest start first, so that no core waits at the end.
set_tests_properties(test_kernels_attention test_backend_cuda test_random PROPERTIES COST 100)

find_path(ZELLIGE_CUDA_HEADERS cuda.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
if(ZELLIGE_CUDA_HEADERS)
  target_include_directories(test_runtime_cuda SYSTEM PRIVATE ${ZELLIGE_CUDA_HEADERS})
endif()
