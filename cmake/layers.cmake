# unisono_add_layer(<directory> [USES <layer>...] [LIBRARIES <library>...] [SUBDIRECTORIES <name>...])
#
# Defines the object library unisono_<last component of directory>, and appends it to
# `unisono_layers`. src/ is on no include path. Each layer exports a generated directory of
# forwarding headers instead, so including a header of a layer outside USES does not compile.
function(unisono_add_layer directory)
  cmake_parse_arguments(PARSE_ARGV 1 argument "" "" "USES;LIBRARIES;SUBDIRECTORIES")
  cmake_path(GET directory FILENAME name)
  set(patterns ${argument_SUBDIRECTORIES})
  list(TRANSFORM patterns REPLACE ".+" "${directory}/\\0/*pp")
  file(GLOB files RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS
       ${directory}/*pp ${patterns})
  if(WIN32)
    list(FILTER files EXCLUDE REGEX "_posix\\.cpp$")
  else()
    list(FILTER files EXCLUDE REGEX "_windows\\.cpp$")
  endif()

  add_library(unisono_${name} OBJECT ${files})
  unisono_configure(unisono_${name})
  list(TRANSFORM argument_USES PREPEND unisono_)
  target_link_libraries(unisono_${name} PUBLIC ${argument_USES} PRIVATE ${argument_LIBRARIES})

  set(include_directory "${CMAKE_CURRENT_BINARY_DIR}/headers/${name}")
  list(FILTER files INCLUDE REGEX "\\.hpp$")
  foreach(header ${files})
    file(CONFIGURE OUTPUT "${include_directory}/${header}" @ONLY
         CONTENT "#include \"@CMAKE_CURRENT_SOURCE_DIR@/@header@\"\n")
  endforeach()
  target_include_directories(unisono_${name} PUBLIC "${include_directory}")
  set(unisono_layers ${unisono_layers} unisono_${name} PARENT_SCOPE)
endfunction()
