# `cmake --install`. Installs the shared library, so consumers do not link its dependencies.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS unisono_shared EXPORT unisono INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/" "${PROJECT_BINARY_DIR}/include/" TYPE INCLUDE)
if(UNISONO_BUILD_TOOL)
  install(TARGETS unisono_tool)
endif()

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/unisono")
install(EXPORT unisono NAMESPACE unisono:: FILE unisono-config.cmake
        DESTINATION "${package_directory}")
write_basic_package_version_file(unisono-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/unisono-config-version.cmake" DESTINATION "${package_directory}")

# Paths are relative to the .pc file, because `cmake --install --prefix` can change the prefix.
file(RELATIVE_PATH relative_includedir "${CMAKE_INSTALL_FULL_LIBDIR}"
     "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file("${CMAKE_CURRENT_LIST_DIR}/unisono.pc.in" unisono.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/unisono.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
