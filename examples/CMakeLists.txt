foreach(name attention op)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE zellige::zellige)
  add_test(NAME example_${name} COMMAND example_${name})
  set_tests_properties(example_${name} PROPERTIES ENVIRONMENT ZELLIGE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
endforeach()

# scripts/check-install builds this one against an installed zellige; here it is only made known to clang-tidy.
add_library(example_outside_project OBJECT EXCLUDE_FROM_ALL outside_project/main.cpp)
target_link_libraries(example_outside_project PRIVATE zellige::zellige)
