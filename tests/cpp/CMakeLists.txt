set(UNISONO_TEST_DIRECTORIES "*" CACHE STRING "The directories of tests/cpp whose tests are built")
list(TRANSFORM UNISONO_TEST_DIRECTORIES APPEND "/*_test.cpp" OUTPUT_VARIABLE test_patterns)
file(GLOB sources CONFIGURE_DEPENDS support/*.cpp scenarios/*.cpp ${test_patterns})
add_executable(unisono_tests ${sources} main.cpp fuzz/targets.cpp)
unisono_configure(unisono_tests ${unisono_standard_headers} <gmock/gmock.h>)
target_include_directories(unisono_tests PRIVATE .)
target_link_libraries(unisono_tests PRIVATE unisono_core unisono_process LibUV::LibUV GTest::gmock GTest::gtest)
set_target_properties(unisono_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/bin>")
# Compiling the tests takes longer than running them.
set_target_properties(unisono_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 9)
if(NOT MSVC AND CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
  target_compile_options(unisono_tests PRIVATE -O1)
endif()
if(UNISONO_SANITIZE)
  # The reference touches only its own data, and would take most of a sanitized run.
  set_source_files_properties(support/reference.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                              COMPILE_OPTIONS "-fno-sanitize=all;-O2")
endif()
add_test(NAME unisono_tests COMMAND unisono_tests)

if(WIN32)
  add_library(socket_module MODULE socket_module.cpp)
  unisono_configure(socket_module)
  target_link_libraries(socket_module PRIVATE unisono_core)
  set_target_properties(socket_module PROPERTIES PREFIX ""
                        LIBRARY_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/bin>")
  add_dependencies(unisono_tests socket_module)
endif()

if(UNISONO_BUILD_PYTHON AND NOT CMAKE_CROSSCOMPILING)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_directory OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  add_library(mock_device MODULE EXCLUDE_FROM_ALL mock_device.cpp)
  unisono_configure(mock_device)
  # PyTorch's own CMake package requires the CUDA toolkit whenever its wheel has CUDA.
  target_include_directories(mock_device SYSTEM PRIVATE "${torch_directory}/include"
                             "${torch_directory}/include/torch/csrc/api/include")
  target_link_directories(mock_device PRIVATE "${torch_directory}/lib")
  target_link_libraries(mock_device PRIVATE c10 torch_cpu)
  set_target_properties(mock_device PROPERTIES PREFIX "" SUFFIX .module
                        LIBRARY_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/bin>")
endif()

if(UNISONO_SANITIZE MATCHES fuzzer-no-link)
  add_executable(unisono_fuzz fuzz/main.cpp fuzz/targets.cpp)
  unisono_configure(unisono_fuzz)
  target_include_directories(unisono_fuzz PRIVATE .)
  target_link_libraries(unisono_fuzz PRIVATE unisono_core -fsanitize=fuzzer)
endif()
