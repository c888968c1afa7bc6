# Defines zellige_llvm: LLVM's C API, linked statically. llvm-config is used because LLVM's CMake package fails on
# Debian and Ubuntu unless libraries that we never link are installed too.
set(llvm_config_names llvm-config)
foreach(version RANGE 30 14 -1)
  list(APPEND llvm_config_names llvm-config-${version})
endforeach()

function(llvm_is_usable result candidate)
  execute_process(COMMAND ${candidate} --version OUTPUT_VARIABLE version OUTPUT_STRIP_TRAILING_WHITESPACE)
  execute_process(COMMAND ${candidate} --link-static --libfiles orcjit RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed OR version VERSION_LESS 14)
    set(${result} FALSE PARENT_SCOPE)
  else()
    set(${result} TRUE PARENT_SCOPE)
  endif()
endfunction()

set(LLVM_CONFIG "" CACHE FILEPATH "The llvm-config of the LLVM to link")
if(LLVM_CONFIG)
  set(llvm_config_names ${LLVM_CONFIG})
endif()
set(llvm_found FALSE)
foreach(llvm_config IN LISTS llvm_config_names)
  llvm_is_usable(llvm_found ${llvm_config})
  if(llvm_found)
    set(llvm_config_found ${llvm_config})
    break()
  endif()
endforeach()
if(NOT llvm_found)
  message(FATAL_ERROR
    "zellige needs the static libraries of LLVM 14 or newer. On Debian or Ubuntu, run:\n"
    "    sudo apt-get install llvm-dev zlib1g-dev libzstd-dev\n"
    "For an LLVM elsewhere, set CMAKE_ARGS=-DLLVM_CONFIG=/path/to/llvm-config.")
endif()

function(ask_llvm_config result)
  execute_process(COMMAND ${llvm_config_found} ${ARGN} OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(answer UNIX_COMMAND "${answer}")
  set(${result} ${answer} PARENT_SCOPE)
endfunction()

ask_llvm_config(llvm_include --includedir)
ask_llvm_config(llvm_libraries --link-static --libfiles orcjit nativecodegen)
ask_llvm_config(llvm_system_libraries --link-static --system-libs)
# The parts that we link use none of these, and their development packages may be missing.
list(FILTER llvm_system_libraries EXCLUDE REGEX "z3|xml2|edit")

add_library(zellige_llvm INTERFACE)
target_include_directories(zellige_llvm SYSTEM INTERFACE $<BUILD_INTERFACE:${llvm_include}>)
target_link_libraries(zellige_llvm INTERFACE ${llvm_libraries} ${llvm_system_libraries})
# LLVM's symbols stay inside whatever links them, so that they never meet another copy of it.
list(TRANSFORM llvm_libraries REPLACE ".*/" "" OUTPUT_VARIABLE llvm_archives)
list(JOIN llvm_archives ":" llvm_archives)
target_link_options(zellige_llvm INTERFACE LINKER:--exclude-libs,${llvm_archives}
                    $<BUILD_INTERFACE:LINKER:--gc-sections> $<BUILD_INTERFACE:LINKER:--as-needed>)
