#include "os/cpu_features.hpp"

#include <array>

#include "os/cpu.hpp"

#if defined(__linux__) && defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace unisono::os {

bool has_aes_instructions() {
#if defined(UNISONO_X86) && defined(_MSC_VER)
  std::array<int, 4> registers{};
  __cpuid(registers.data(), 1);
  return (registers[2] & (1 << 25)) != 0;
#elif defined(UNISONO_X86) && !defined(__APPLE__)
  return __builtin_cpu_supports("aes") != 0;
#elif defined(__linux__) && defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_AES) != 0;
#else
  return true;  // Every processor that runs macOS 14 or Windows on Arm has them.
#endif
}

}  // namespace unisono::os
