# A downstream project that uses Unisono. tests/python/test_consumers.py builds it.
cmake_minimum_required(VERSION 4.4)
project(consumer C CXX)

# The public headers must compile as C++20, although the library itself is C++23.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(UNISONO_SOURCE)
  add_subdirectory("${UNISONO_SOURCE}" unisono)
else()
  find_package(unisono ${UNISONO_VERSION} REQUIRED)
endif()

get_target_property(features unisono::unisono INTERFACE_COMPILE_FEATURES)
if(NOT features STREQUAL "cxx_std_20")
  message(FATAL_ERROR "unisono::unisono requires ${features} of its consumers; expected cxx_std_20")
endif()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}>")
foreach(source ${SOURCES})
  cmake_path(GET source STEM name)
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE unisono::unisono)
endforeach()
