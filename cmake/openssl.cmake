# Builds OpenSSL::SSL and OpenSSL::Crypto as static libraries from `openssl_SOURCE_DIR`, with only
# what TLS 1.3 needs. OpenSSL has its own build system, which needs Perl and make (with MSVC: Perl,
# nmake and NASM).
include(ExternalProject)

block()
  find_program(UNISONO_PERL perl REQUIRED)
  set(features
      apps argon2 aria async atexit autoload-config bf blake2 camellia cast cmac cmp cms comp ct
      deprecated des dgram dh docs dsa dso ec2m ech filenames gost hmac-drbg-kdf http idea kbkdf
      krb5kdf legacy lms makedepend md4 ml-dsa ml-kem multiblock nextprotoneg ocb ocsp pvkkdf quic
      rc2 rc4 rfc3779 rmd160 scrypt seed shared siphash siv slh-dsa sm2 sm3 sm4 snmpkdf sock srp srtp
      srtpkdf sshkdf sskdf ssl-trace tests thread-pool tls1 tls1_1 tls1_2 ts ui-console whirlpool
      winstore x942kdf x963kdf)
  # Configure rejects a name that its version does not have.
  file(READ "${openssl_SOURCE_DIR}/Configure" script)
  string(REGEX MATCH "my @disablables = [^)]*" known_features "${script}")
  set(options "")
  foreach(feature ${features})
    if(known_features MATCHES "\"${feature}\"" OR feature MATCHES "^tls1")
      list(APPEND options no-${feature})
    endif()
  endforeach()

  string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)
  if(APPLE AND CMAKE_OSX_ARCHITECTURES)
    set(processor ${CMAKE_OSX_ARCHITECTURES})
  endif()
  string(REGEX MATCH "arm64|aarch64" is_arm "${processor}")
  if(MSVC AND is_arm)
    list(APPEND options VC-WIN64-ARM)
  elseif(MSVC)
    list(APPEND options VC-WIN64A)
  elseif(WIN32)
    list(APPEND options mingw64)
  elseif(APPLE AND is_arm)
    list(APPEND options darwin64-arm64)
  elseif(APPLE)
    list(APPEND options darwin64-x86_64)
  elseif(CMAKE_CROSSCOMPILING)
    list(APPEND options linux-${processor})
  endif()

  set(directory "${CMAKE_CURRENT_BINARY_DIR}/openssl")
  if(MSVC)
    set(extension lib)
    set(build_command nmake /nologo build_libs)
  else()
    set(extension a)
    find_program(UNISONO_MAKE NAMES gmake make REQUIRED)
    cmake_host_system_information(RESULT core_count QUERY NUMBER_OF_LOGICAL_CORES)
    set(build_command "${UNISONO_MAKE}" -s -j${core_count} build_libs)
    # The ciphers are in assembly, so more optimization would only lengthen the build.
    set(flags "-O1")
    if(CMAKE_C_FLAGS_RELEASE MATCHES "-O[01]")
      set(flags "-O0")
    endif()
    if(MINGW)
      # <windows.h> includes the x86 intrinsics, which would take two thirds of the compile time.
      string(APPEND flags " -D_X86INTRIN_H_INCLUDED")
    endif()
    string(APPEND flags " -w -fvisibility=hidden -ffunction-sections -fdata-sections")
    if(APPLE AND is_arm)
      # Hides the functions in assembly, since Zig's linker ignores export lists.
      string(APPEND flags " -Dglobl=private_extern")
    endif()
    if(APPLE AND CMAKE_OSX_SYSROOT)
      string(APPEND flags " -isysroot ${CMAKE_OSX_SYSROOT}")
    endif()
    if(APPLE AND CMAKE_OSX_DEPLOYMENT_TARGET)
      string(APPEND flags " -mmacosx-version-min=${CMAKE_OSX_DEPLOYMENT_TARGET}")
    endif()
    list(JOIN CMAKE_C_COMPILER_LAUNCHER " " launcher)
    string(STRIP "${launcher} ${CMAKE_C_COMPILER}" compiler)
    list(APPEND options "CC=${compiler}" "AR=${CMAKE_AR}" "RANLIB=${CMAKE_RANLIB}" "CFLAGS=${flags}")
  endif()

  ExternalProject_Add(unisono_openssl
    SOURCE_DIR "${openssl_SOURCE_DIR}" BINARY_DIR "${directory}" EXCLUDE_FROM_ALL ON
    CONFIGURE_COMMAND "${UNISONO_PERL}" "${openssl_SOURCE_DIR}/Configure" ${options}
    BUILD_COMMAND ${build_command} INSTALL_COMMAND ""
    BUILD_BYPRODUCTS "${directory}/libssl.${extension}" "${directory}/libcrypto.${extension}"
    LOG_CONFIGURE ON LOG_BUILD ON LOG_OUTPUT_ON_FAILURE ON)

  file(MAKE_DIRECTORY "${directory}/include")
  foreach(name SSL Crypto)
    string(TOLOWER ${name} file_name)
    add_library(OpenSSL::${name} STATIC IMPORTED GLOBAL)
    add_dependencies(OpenSSL::${name} unisono_openssl)
    set_target_properties(OpenSSL::${name} PROPERTIES
      IMPORTED_LOCATION "${directory}/lib${file_name}.${extension}"
      INTERFACE_INCLUDE_DIRECTORIES "${directory}/include;${openssl_SOURCE_DIR}/include")
  endforeach()
  target_link_libraries(OpenSSL::SSL INTERFACE OpenSSL::Crypto)
  target_link_libraries(OpenSSL::Crypto INTERFACE Threads::Threads
                        "$<$<PLATFORM_ID:Windows>:advapi32;bcrypt;user32;ws2_32>")
endblock()
