find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN zellige ${binding_sources})
compile_by_folder(_core)
target_compile_definitions(_core PRIVATE ZELLIGE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE zellige)
# Only the entry point is exported, so that our LLVM never meets the one in JAX or Triton.
target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map)

install(TARGETS _core LIBRARY DESTINATION zellige COMPONENT python EXCLUDE_FROM_ALL)
