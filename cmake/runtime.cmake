# Links the C++ runtime statically into the Python module and the tool of a wheel. A process loads
# one copy of a shared runtime, and another package may have loaded one that is older than the
# compiler's.
include(CheckLinkerFlag)

if(MSVC)
  # A constexpr std::mutex crashes at its first lock with an msvcp140.dll older than 14.40.
  add_compile_definitions(_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  if(UNISONO_STATIC_RUNTIME AND NOT UNISONO_INSTALL)
    # MSVC selects the runtime at compile time, for all objects. The C runtime stays dynamic: it is
    # part of Windows, and has the environment and the file descriptors that Python uses.
    set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
    add_link_options(/NODEFAULTLIB:libucrt.lib /DEFAULTLIB:ucrt.lib)
  endif()
endif()

# Call it after adding the other libraries of <target>.
function(unisono_link_static_runtime target)
  if(NOT UNISONO_STATIC_RUNTIME OR UNISONO_SANITIZE)
    return()
  endif()
  if(MINGW)
    target_link_options(${target} PRIVATE -static)
  elseif(LINUX)
    check_linker_flag(CXX -static-libstdc++ UNISONO_HAS_STATIC_LIBSTDCXX)
    if(UNISONO_HAS_STATIC_LIBSTDCXX)
      target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--gc-sections)
      if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        # libgcc.a has the float16 conversions, which libgcc_s has only from GCC 12. It has no
        # unwinder, which must stay libgcc_s's because pthread_exit uses that one.
        target_link_libraries(${target} PRIVATE -l:libstdc++.a -l:libgcc.a)
      endif()
    else()
      message(WARNING "${CMAKE_CXX_COMPILER} has no libstdc++.a, so ${target} needs its "
                      "libstdc++.so at run time. On Fedora, install libstdc++-static.")
    endif()
  endif()
endfunction()
