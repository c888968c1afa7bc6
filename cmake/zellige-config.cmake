# Defines zellige::zellige. It is a static library, so the LLVM that it was built with must still be installed.
include(CMakeFindDependencyMacro)
find_dependency(OpenMP COMPONENTS CXX)
find_dependency(Threads)
find_dependency(ZLIB)
include(${CMAKE_CURRENT_LIST_DIR}/zellige-targets.cmake)
