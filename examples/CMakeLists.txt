add_executable(example_attention attention.cpp)
target_link_libraries(example_attention PRIVATE zellige::zellige)
add_test(NAME example_attention COMMAND example_attention)
set_tests_properties(example_attention PROPERTIES ENVIRONMENT ZELLIGE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)

# scripts/check-install builds this one against an installed zellige; here it is only made known to clang-tidy.
add_library(example_outside_project OBJECT EXCLUDE_FROM_ALL outside_project/main.cpp)
target_link_libraries(example_outside_project PRIVATE zellige::zellige)
