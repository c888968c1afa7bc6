add_executable(fuzz_seeds EXCLUDE_FROM_ALL seeds.cpp)
target_link_libraries(fuzz_seeds PRIVATE test_generator)

# scripts/fuzz builds the fuzzer itself, with clang. This only keeps it compiling, and known to clang-tidy.
add_library(fuzz_parser OBJECT parser.cpp)
target_link_libraries(fuzz_parser PRIVATE test_generator)
