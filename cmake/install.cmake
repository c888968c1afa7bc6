# What `cmake --install` gives to find_package(zellige). A wheel takes only the component `python`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(zellige_package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/zellige)
install(TARGETS zellige zellige_llvm EXPORT zellige INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/zellige TYPE INCLUDE)
install(EXPORT zellige NAMESPACE zellige:: FILE zellige-targets.cmake DESTINATION ${zellige_package_dir})
write_basic_package_version_file(zellige-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/zellige-config.cmake ${PROJECT_BINARY_DIR}/zellige-config-version.cmake
        DESTINATION ${zellige_package_dir})
