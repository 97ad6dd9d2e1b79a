include("${PROJECT_SOURCE_DIR}/cmake/layers.cmake")

file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(unisono_precompiled OBJECT "${CMAKE_CURRENT_BINARY_DIR}/precompiled.cpp")
unisono_configure(unisono_precompiled ${unisono_standard_headers})

# Each layer may use the layers that it names, and those that they name.
unisono_add_layer(base)
unisono_add_layer(os USES base LIBRARIES LibUV::LibUV Threads::Threads $<$<PLATFORM_ID:Linux>:rt>)
unisono_add_layer(config USES os)
unisono_add_layer(kernels USES os LIBRARIES hwy::hwy)
unisono_add_layer(net USES config LIBRARIES OpenSSL::SSL)
unisono_add_layer(store USES net)
unisono_add_layer(bootstrap USES store LIBRARIES nlohmann_json::nlohmann_json)
unisono_add_layer(transport USES kernels net SUBDIRECTORIES *)
unisono_add_layer(protocol USES transport)
unisono_add_layer(p2p USES protocol)
unisono_add_layer(collectives USES protocol SUBDIRECTORIES algorithms)
unisono_add_layer(fault USES collectives)
unisono_add_layer(diagnostics USES protocol LIBRARIES nlohmann_json::nlohmann_json)
unisono_add_layer(runtime USES p2p fault diagnostics)
unisono_add_layer(api USES bootstrap runtime LIBRARIES nlohmann_json::nlohmann_json)

set(public_headers "${PROJECT_SOURCE_DIR}/include" "${PROJECT_BINARY_DIR}/include")
target_include_directories(unisono_base PUBLIC ${public_headers})
target_compile_definitions(unisono_base PUBLIC UNISONO_EXPORTS)
target_compile_definitions(unisono_api PRIVATE UNISONO_VERSION="${PROJECT_VERSION}")
# Highway includes each of these once for each instruction set, and finds them through this
# directory. The kernels need lane counts that are compile-time constants, and gain nothing from
# SSSE3 or from the extensions of AVX-512, which are Highway's targets below HWY_AVX3.
set(disabled_targets "HWY_SSSE3|(HWY_AVX3-1)|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128")
set(kernel_sources kernels/copy.cpp kernels/quantize.cpp kernels/reduce.cpp)
if(UNISONO_SANITIZE)
  # All targets have the same source, and instrumenting each takes minutes.
  string(APPEND disabled_targets "|HWY_SSE4|HWY_AVX3")
  # So does tracking the scope of every inlined vector operation's temporaries.
  set_source_files_properties(${kernel_sources} PROPERTIES
                              COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
endif()
set_source_files_properties(${kernel_sources} PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/kernels"
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${disabled_targets})")

# The objects of all layers. The tool and the tests link it for the symbols that are not exported.
add_library(unisono_core INTERFACE)
list(TRANSFORM unisono_layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE layer_objects)
target_sources(unisono_core INTERFACE ${layer_objects})
target_link_libraries(unisono_core INTERFACE unisono_api)

add_library(unisono_static STATIC EXCLUDE_FROM_ALL)
add_library(unisono_shared SHARED)
foreach(library unisono_static unisono_shared)
  target_link_libraries(${library} PRIVATE unisono_core)
  target_include_directories(${library} PUBLIC "$<BUILD_INTERFACE:${public_headers}>")
  target_compile_features(${library} PUBLIC cxx_std_20)
endforeach()
target_compile_definitions(unisono_static INTERFACE UNISONO_STATIC_DEFINE)
set_target_properties(unisono_shared PROPERTIES OUTPUT_NAME unisono EXPORT_NAME unisono
                      VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      DEFINE_SYMBOL UNISONO_EXPORTS INSTALL_RPATH_USE_LINK_PATH ON)
if(LINUX)
  # OpenSSL's assembly functions and its installed static libraries have default visibility.
  target_link_options(unisono_shared PRIVATE "LINKER:--exclude-libs=libssl.a:libcrypto.a")
endif()
if(BUILD_SHARED_LIBS)
  add_library(unisono::unisono ALIAS unisono_shared)
else()
  add_library(unisono::unisono ALIAS unisono_static)
  if(NOT UNISONO_INSTALL)
    set_target_properties(unisono_shared PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endif()

include(GenerateExportHeader)
generate_export_header(unisono_shared BASE_NAME unisono
                       EXPORT_FILE_NAME "${PROJECT_BINARY_DIR}/include/unisono/export.hpp")

# Child processes and terminals, which the library itself does not need.
if(UNISONO_BUILD_TOOL OR UNISONO_BUILD_TESTS)
  unisono_add_layer(os/process USES os LIBRARIES LibUV::LibUV)
endif()
