# Most of a file's compile time goes on the standard library's templates, so a few neighbours are compiled as one.
# Private names must therefore differ within a folder, and each test file has a namespace of its own.
function(compile_by_folder target)
  set(most_together 10)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "^\\$<")  # another target's objects
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} folder)
    list(LENGTH in_${folder} count)
    list(APPEND in_${folder} ${source})
    math(EXPR part "${count} / ${most_together}")
    if(NOT source STREQUAL zellige_build_id_source)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_${part})
    endif()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()
