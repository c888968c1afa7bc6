# The disk cache's "compiler version" is a hash of the sources, so that no edit can be served a stale binary.
if(CMAKE_SCRIPT_MODE_FILE)
  file(GLOB_RECURSE files ${ROOT}/src/* ${ROOT}/include/*)
  set(hashes "")
  foreach(path IN LISTS files)
    file(SHA256 ${path} hash)
    string(APPEND hashes ${hash})
  endforeach()
  string(SHA256 id "${hashes}")
  file(WRITE ${OUTPUT}
       "namespace zellige::runtime {\nconst char* build_id() { return \"${VERSION}-${id}\"; }\n}\n")
else()
  file(GLOB_RECURSE zellige_hashed_files CONFIGURE_DEPENDS src/* include/*)
  set(zellige_build_id_source ${PROJECT_BINARY_DIR}/build_id.cpp)
  add_custom_command(
    OUTPUT ${zellige_build_id_source}
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DVERSION=${PROJECT_VERSION}
            -DOUTPUT=${zellige_build_id_source} -P ${CMAKE_CURRENT_LIST_FILE}
    DEPENDS ${zellige_hashed_files}
    VERBATIM)
endif()
