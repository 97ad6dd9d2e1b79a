if(LINUX AND NOT CMAKE_CROSSCOMPILING AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
   AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Unisono requires GCC 16 or later, but ${CMAKE_CXX_COMPILER} is GCC "
                      "${CMAKE_CXX_COMPILER_VERSION}. Install GCC 16 (g++-16, gcc-toolset-16, or "
                      "gxx=16 from conda-forge), set CC and CXX to it, and delete the build "
                      "directory ${CMAKE_BINARY_DIR}, which caches the compiler's path.")
endif()

# Parsing these takes about three seconds for each object file.
set(unisono_standard_headers <algorithm> <chrono> <condition_variable> <coroutine> <expected>
    <filesystem> <format> <fstream> <functional> <future> <list> <map> <random> <ranges> <set>
    <thread> <unordered_map>)

# unisono_configure(<target> [<header>...])
#
# Applies the project's compiler settings to <target>. With GCC it shares the precompiled headers of
# the target unisono_precompiled, unless it names headers of its own.
function(unisono_configure target)
  if(MSVC)
    # 4251 and 4275: exported classes have standard-library members, so the library and its
    # consumers must use the same compiler, as with any C++ interface.
    target_compile_options(${target} PRIVATE /W3 /permissive- /utf-8 /bigobj /Zc:__cplusplus
                                             /wd4251 /wd4275)
  else()
    target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow -ffp-contract=off)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # In a unity build GCC treats each source file as a header, and warns about coroutine frames
    # that have a member whose type is in an anonymous namespace.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
    # SLP vectorization copies adjacent fields with one vector load, which fails store-to-load
    # forwarding from the preceding scalar stores.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-tree-slp-vectorize>)
  endif()
  if(MINGW)
    # std::print calls console functions that are not in MinGW's libstdc++.
    target_link_libraries(${target} PRIVATE stdc++exp)
  endif()
  if(WIN32)
    target_compile_definitions(${target} PRIVATE NOMINMAX WIN32_LEAN_AND_MEAN _WIN32_WINNT=0x0A00
                                                 _CRT_SECURE_NO_WARNINGS)
  endif()
  # Headers dominate the compile time of each file, so use unity builds.
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${UNISONO_WERROR}
                        UNITY_BUILD ${UNISONO_UNITY} UNITY_BUILD_BATCH_SIZE 14)
  if(NOT UNISONO_UNITY OR CMAKE_DISABLE_PRECOMPILE_HEADERS
     OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()
  elseif(ARGN)
    target_precompile_headers(${target} PRIVATE ${ARGN})
  else()
    target_precompile_headers(${target} REUSE_FROM unisono_precompiled)
    # -fPIC overrides an executable's -fPIE. If other options differ, GCC parses the headers.
    target_compile_options(${target} PRIVATE -Wno-error=invalid-pch $<$<NOT:$<BOOL:${WIN32}>>:-fPIC>)
  endif()
endfunction()
