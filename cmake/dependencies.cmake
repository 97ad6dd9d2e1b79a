# Uses the installed copy of each library if there is one, and otherwise fetches a pinned release.
# FETCHCONTENT_SOURCE_DIR_<NAME> points at sources that are already on disk.
include(FetchContent)
list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
find_package(Threads REQUIRED)

if(WIN32 AND UNISONO_BUILD_PYTHON)
  # Installed libraries are DLLs, which Windows resolves by name: PyTorch loads its own uv.dll
  # first, and that lacks functions that the module calls. Fetched libraries are static.
  set(UNISONO_FETCH ON)
endif()

set(unisono_libraries "")
set(unisono_fetched_libraries "")

# unisono_add_dependency(<name> <package> <min_version> <repository> <revision> <apt_package>
#                        <brew_formula>)
# <revision> is a commit, or the path of a release archive followed by #SHA256=<hash>.
macro(unisono_add_dependency name package min_version repository revision apt_package brew_formula)
  list(APPEND unisono_libraries ${name})
  set(unisono_${name}_license_globs
      /usr/share/doc/${apt_package}/copyright /usr/share/licenses/${brew_formula}/*
      /opt/homebrew/opt/${brew_formula}/LICENSE* /usr/local/opt/${brew_formula}/LICENSE*)
  string(TOUPPER ${name} upper_name)
  if(NOT FETCHCONTENT_SOURCE_DIR_${upper_name} AND NOT UNISONO_FETCH)
    find_package(${package} ${min_version} QUIET)
  endif()
  if(NOT ${package}_FOUND)
    if("${revision}" MATCHES "(.+)#(.+)")
      set(source URL ${repository}/${CMAKE_MATCH_1} URL_HASH ${CMAKE_MATCH_2})
    else()
      set(source GIT_REPOSITORY ${repository} GIT_TAG ${revision})
    endif()
    FetchContent_Declare(${name} ${source} SYSTEM EXCLUDE_FROM_ALL)
    list(APPEND unisono_fetched_libraries ${name})
    if(NOT FETCHCONTENT_SOURCE_DIR_${upper_name} AND NOT EXISTS "${FETCHCONTENT_BASE_DIR}/${name}-src/README.md")
      set(unisono_probe_url ${repository})
      string(APPEND unisono_apt_packages " ${apt_package}")
      string(APPEND unisono_brew_formulas " ${brew_formula}")
    endif()
  endif()
endmacro()

unisono_add_dependency(libuv LibUV 1.44 https://github.com/libuv/libuv.git
  840404ce8ba7cc0204be52389a6cfff9f2c90fb6 libuv1-dev libuv) # 1.53.0
unisono_add_dependency(highway hwy 1.0.3 https://github.com/google/highway.git
  2607d3b5b0113992fe84d3848859eae13b3b52c1 libhwy-dev highway) # 1.4.0
# A Python process may load another version of a shared OpenSSL, and unloads it at exit while a
# store's thread still runs. So the module takes the installed static libraries if there are any.
if(UNISONO_STATIC_RUNTIME AND NOT DEFINED OPENSSL_USE_STATIC_LIBS AND NOT UNISONO_FETCH)
  find_library(UNISONO_STATIC_LIBSSL libssl.a HINTS ${OPENSSL_ROOT_DIR} PATH_SUFFIXES lib)
  if(UNISONO_STATIC_LIBSSL)
    set(OPENSSL_USE_STATIC_LIBS ON)
  endif()
endif()
unisono_add_dependency(openssl OpenSSL 3.0 https://github.com/openssl/openssl
  "releases/download/openssl-4.0.3/openssl-4.0.3.tar.gz#SHA256=325b5c806167c13b40b1ffeadfe0248197c00eccc4cf123ec1e28d2d2fd216d9"
  libssl-dev openssl@3)
unisono_add_dependency(json nlohmann_json 3.10 https://github.com/nlohmann/json.git
  55f93686c01528224f448c19128836e7df245f72 nlohmann-json3-dev nlohmann-json) # 3.12.0
if(UNISONO_BUILD_TOOL)
  unisono_add_dependency(cli11 CLI11 2.1 https://github.com/CLIUtils/CLI11.git
    cbd58a3696887b34c70949aef21a71735a0c2ad5 libcli11-dev cli11) # 2.7.2
endif()
if(UNISONO_BUILD_TESTS)
  unisono_add_dependency(googletest GTest 1.12 https://github.com/google/googletest.git
    063de7e9578f82b369302001269680b4b1553359 "libgtest-dev libgmock-dev" googletest) # 1.18.0
endif()

if(unisono_probe_url)
  find_package(Git QUIET)
  execute_process(COMMAND "${GIT_EXECUTABLE}" ls-remote ${unisono_probe_url} HEAD
                  RESULT_VARIABLE probe_status TIMEOUT 15 OUTPUT_QUIET ERROR_QUIET)
  if(probe_status AND UNISONO_FETCH)
    list(JOIN unisono_fetched_libraries ", " names)
    message(FATAL_ERROR "This build compiles ${names} from source, and git cannot reach github.com "
                        "to fetch them. Set FETCHCONTENT_SOURCE_DIR_<NAME> to local copies.")
  elseif(probe_status)
    message(FATAL_ERROR "Unisono needs libraries that are not installed, and git cannot reach "
                        "github.com to fetch them. Install them with one of:\n"
                        "  apt-get install${unisono_apt_packages}\n  brew install${unisono_brew_formulas}\n")
  endif()
endif()

# These variables apply to the fetched libraries only.
block()
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(CMAKE_POLICY_DEFAULT_CMP0063 NEW)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  foreach(option BUILD_SHARED_LIBS BUILD_TESTING LIBUV_BUILD_SHARED LIBUV_BUILD_TESTS
              HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS
              INSTALL_GTEST)
    set(${option} OFF)
  endforeach()
  set(HWY_FORCE_STATIC_LIBS ON)
  set(gtest_force_shared_crt ON)
  if(unisono_fetched_libraries)
    FetchContent_MakeAvailable(${unisono_fetched_libraries})
  endif()
endblock()

if(NOT TARGET LibUV::LibUV)
  add_library(LibUV::LibUV ALIAS uv_a)
  if(APPLE AND CMAKE_CROSSCOMPILING)
    # Zig's linker ignores export lists, so remove the attribute that exports libuv's functions.
    target_compile_options(uv_a PRIVATE "-Dvisibility(value)=")
  endif()
endif()
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
if(openssl IN_LIST unisono_fetched_libraries)
  FetchContent_GetProperties(openssl)
  include("${CMAKE_CURRENT_LIST_DIR}/openssl.cmake")
endif()
