# Finds libuv by its header and library, since few distributions ship a CMake package for it and
# pkg-config is rare on Windows. Looks in libuv_ROOT, the CMake prefixes (vcpkg, Homebrew) and conda.
set(hints ${libuv_ROOT} $ENV{libuv_ROOT})
set(paths $ENV{CONDA_PREFIX} $ENV{CONDA_PREFIX}/Library)
find_path(LibUV_INCLUDE_DIR uv.h HINTS ${hints} PATHS ${paths} PATH_SUFFIXES include)
find_library(LibUV_LIBRARY NAMES uv libuv uv_a NAMES_PER_DIR HINTS ${hints} PATHS ${paths}
             PATH_SUFFIXES lib)

if(LibUV_INCLUDE_DIR)
  file(STRINGS "${LibUV_INCLUDE_DIR}/uv/version.h" lines REGEX "define UV_VERSION_(MAJOR|MINOR) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . LibUV_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibUV REQUIRED_VARS LibUV_LIBRARY LibUV_INCLUDE_DIR
                                  VERSION_VAR LibUV_VERSION)

if(LibUV_FOUND AND NOT TARGET LibUV::LibUV)
  add_library(LibUV::LibUV UNKNOWN IMPORTED)
  set_target_properties(LibUV::LibUV PROPERTIES IMPORTED_LOCATION "${LibUV_LIBRARY}"
                        INTERFACE_INCLUDE_DIRECTORIES "${LibUV_INCLUDE_DIR}")
  # Link dependencies of a static libuv.
  if(WIN32)
    target_link_libraries(LibUV::LibUV INTERFACE ws2_32 iphlpapi userenv psapi dbghelp ole32 shell32)
  else()
    target_link_libraries(LibUV::LibUV INTERFACE ${CMAKE_DL_LIBS})
  endif()
endif()
