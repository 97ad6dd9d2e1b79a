# Finds Python and nanobind.
if(CMAKE_CROSSCOMPILING)
  # The target's interpreter cannot run here. Python_INCLUDE_DIR selects its headers, and
  # Python_EXECUTABLE is any interpreter of the host that has nanobind.
  find_package(Python 3.10 REQUIRED COMPONENTS Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
  add_executable(Python::Interpreter IMPORTED)
  set(Python_INTERPRETER_ID Python)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
