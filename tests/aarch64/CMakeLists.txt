# What lets a test program run its kernels under qemu; see qemu.cpp. scripts/test-aarch64 builds the rest of this folder.
# Only the tests link a second code generator, so that the library does not grow.
ask_llvm_config(llvm_targets --targets-built)
add_library(test_aarch64 INTERFACE)
if(ZELLIGE_SANITIZE OR NOT AArch64 IN_LIST llvm_targets)
  return()
endif()

ask_llvm_config(aarch64_libraries --link-static --libfiles aarch64codegen)
add_library(test_qemu OBJECT qemu.cpp)
target_include_directories(test_qemu PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_qemu PRIVATE zellige zellige_llvm)
target_sources(test_aarch64 INTERFACE $<TARGET_OBJECTS:test_qemu>)
target_link_libraries(test_aarch64 INTERFACE ${aarch64_libraries} ${llvm_system_libraries})
