# Installs the license of each library that a wheel is built with, from its sources or its system package.
set(license_directory "${SKBUILD_METADATA_DIR}/licenses")

function(unisono_install_license name)
  file(GLOB files LIST_DIRECTORIES false ${ARGN})
  if(NOT files)
    message(WARNING "The wheel will lack the license of ${name}. No file matches: ${ARGN}")
  endif()
  install(FILES ${files} DESTINATION "${license_directory}/${name}" COMPONENT python)
endfunction()

list(REMOVE_ITEM unisono_libraries googletest)
foreach(name ${unisono_libraries})
  FetchContent_GetProperties(${name} SOURCE_DIR source_directory)
  if(source_directory)
    unisono_install_license(${name} "${source_directory}/LICENSE*")
  else()
    unisono_install_license(${name} ${unisono_${name}_license_globs})
  endif()
endforeach()

if(UNISONO_BUILD_PYTHON)
  unisono_install_license(nanobind "${nanobind_DIR}/../../nanobind-*.dist-info/licenses/*")
  # nanobind's hash table has its license only in the header comment of its source.
  file(READ "${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h" source)
  string(FIND "${source}" " */" comment_end)
  string(SUBSTRING "${source}" 0 ${comment_end} notice)
  file(WRITE "${PROJECT_BINARY_DIR}/robin-map/LICENSE" "${notice}")
  unisono_install_license(robin-map "${PROJECT_BINARY_DIR}/robin-map/LICENSE")
endif()

if(UNISONO_STATIC_RUNTIME AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-libgcc-file-name
                  OUTPUT_VARIABLE libgcc OUTPUT_STRIP_TRAILING_WHITESPACE)
  # libgcc is <prefix>/lib/gcc/<triple>/<version>/libgcc.a.
  cmake_path(SET gcc_data NORMALIZE "${libgcc}/../../../../../share")
  string(REGEX MATCH "^[0-9]+" gcc_major_version "${CMAKE_CXX_COMPILER_VERSION}")
  unisono_install_license(gcc-runtime "${gcc_data}/licenses/gcc/RUNTIME*"
                          "${gcc_data}/doc/gcc-${gcc_major_version}-base/copyright"
                          /usr/share/licenses/libgcc/COPYING* /usr/share/common-licenses/GPL-3)
endif()

if(UNISONO_EXTRA_LICENSES)
  install(DIRECTORY "${UNISONO_EXTRA_LICENSES}/" DESTINATION "${license_directory}"
          COMPONENT python)
endif()
