# The benchmarks' programs. bench/programs.py adds this file to the main build, as
# CMAKE_PROJECT_unisono_INCLUDE, so that they link the same object files as the package.
function(unisono_add_benchmarks)
  set(source_dir "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  set(src "${PROJECT_SOURCE_DIR}/src")
  set(tool "${PROJECT_SOURCE_DIR}/tools/unisono")
  set(output_dir "$<1:${PROJECT_BINARY_DIR}/bench>")

  add_library(timer OBJECT EXCLUDE_FROM_ALL "${source_dir}/timer.cpp"
                                            "${tool}/bench/bench_cell.cpp")
  unisono_configure(timer)
  target_include_directories(timer PUBLIC "${src}" "${tool}" "${PROJECT_SOURCE_DIR}/include"
                                          "${PROJECT_BINARY_DIR}/include")

  macro(add_timer name)
    add_executable(time_${name} EXCLUDE_FROM_ALL ${ARGN})
    unisono_configure(time_${name})
    target_link_libraries(time_${name} PRIVATE timer)
    set_target_properties(time_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${output_dir}")
  endmacro()

  foreach(name unisono sockets)
    add_timer(${name} "${source_dir}/with_${name}.cpp")
    target_link_libraries(time_${name} PRIVATE unisono::unisono)
  endforeach()

  # Intel's package has no headers, and shares MPICH's binary interface.
  set(peers "${PROJECT_SOURCE_DIR}/build/peers")
  set(packages openmpi mpich impi_rt)
  set(headers openmpi mpich mpich)
  foreach(package header IN ZIP_LISTS packages headers)
    add_timer(${package} "${source_dir}/with_mpi.cpp" "${src}/base/error.cpp"
              "${src}/base/text.cpp" "${src}/base/types.cpp")
    target_include_directories(time_${package} SYSTEM PRIVATE "${peers}/${header}/include")
    target_compile_definitions(time_${package} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
    target_link_directories(time_${package} PRIVATE "${peers}/${package}/lib")
    target_link_libraries(time_${package} PRIVATE -lmpi)
    target_link_options(time_${package} PRIVATE LINKER:--allow-shlib-undefined)
  endforeach()
endfunction()

cmake_language(DEFER CALL unisono_add_benchmarks)
