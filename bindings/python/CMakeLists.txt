file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# STABLE_ABI takes effect from Python 3.12.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN unisono ${sources})
unisono_configure(_core)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(_core PRIVATE -ftree-slp-vectorize) # For staging/strided_copy.cpp.
endif()
target_include_directories(_core PRIVATE .)
target_link_libraries(_core PRIVATE unisono::unisono)
unisono_link_static_runtime(_core)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(UNISONO_MODULE_SUFFIX)
  set_target_properties(_core PROPERTIES SUFFIX "${UNISONO_MODULE_SUFFIX}")
endif()

# PyTorch has its own libuv and C++ runtime, so no other symbol may be visible to it, or be
# resolved to its copy. On Windows each import names its DLL, so that cannot happen.
set(export_list "${CMAKE_CURRENT_BINARY_DIR}/exports.txt")
if(APPLE)
  file(CONFIGURE OUTPUT "${export_list}" CONTENT "_PyInit__core\n")
  target_link_options(_core PRIVATE "LINKER:-exported_symbols_list,${export_list}")
elseif(NOT WIN32)
  file(CONFIGURE OUTPUT "${export_list}" CONTENT "{ global: PyInit__core; local: *; };\n")
  target_link_options(_core PRIVATE "LINKER:--version-script=${export_list}")
endif()

install(TARGETS _core LIBRARY DESTINATION unisono COMPONENT python)
