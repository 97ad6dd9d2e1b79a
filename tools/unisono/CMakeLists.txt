file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(unisono_tool ${sources})
unisono_configure(unisono_tool)
target_include_directories(unisono_tool PRIVATE .)
target_compile_definitions(unisono_tool PRIVATE UNISONO_VERSION="${PROJECT_VERSION}")
target_link_libraries(unisono_tool PRIVATE unisono_core unisono_process CLI11::CLI11
                                           nlohmann_json::nlohmann_json)
set_target_properties(unisono_tool PROPERTIES OUTPUT_NAME unisono ARCHIVE_OUTPUT_NAME unisono_tool
                      RUNTIME_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/bin>"
                      INSTALL_RPATH_USE_LINK_PATH ON)
