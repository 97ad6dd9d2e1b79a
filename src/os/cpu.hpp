// Wrappers for architecture-specific instructions.
#pragma once

#include <cstdint>

#if defined(__x86_64__) || defined(_M_X64)
#define UNISONO_X86 1
#include <emmintrin.h>
#endif
#ifdef _MSC_VER
#include <intrin.h>
#endif

// Inlining control for the small-call path, whose latency is mostly calls between layers.
#ifdef _MSC_VER
#define UNISONO_INLINE __forceinline
#define UNISONO_COLD __declspec(noinline)
#else
#define UNISONO_INLINE inline __attribute__((always_inline))
#define UNISONO_COLD __attribute__((cold, noinline))
#endif

namespace unisono::os {

/// Lets another runnable thread use this core, without lowering this thread's priority.
void yield_thread();

/// The spin-wait hint, which pauses for a few nanoseconds.
inline void pause_cpu() {
#ifdef UNISONO_X86
  _mm_pause();
#elif defined(_M_ARM64)
  __isb(_ARM64_BARRIER_SY);
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on most Arm cores.
#endif
}

/// Prefetches a cache line for reading.
inline void prefetch(const void* address) {
#ifdef UNISONO_X86
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
#elif defined(_M_ARM64)
  __prefetch(address);
#else
  __builtin_prefetch(address);
#endif
}

/// Prefetches a cache line in the exclusive state, for writing.
inline void prefetch_to_write(void* address) {
#if defined(_MSC_VER) && defined(UNISONO_X86)
  _m_prefetchw(address);
#elif defined(UNISONO_X86)
  asm volatile("prefetchw (%0)" : : "r"(address));
#elif defined(_M_ARM64)
  __prefetch(address);
#else
  __builtin_prefetch(address, 1);
#endif
}

/// Selects round-to-nearest and preserves subnormals within a scope. Ranks that each compute a
/// result must get identical bits, and some programs enable flush-to-zero.
class DefaultFloatModeGuard {
 public:
  DefaultFloatModeGuard() {
    if ((saved_mode_ & nondefault_bits) != 0) write_mode(saved_mode_ & ~nondefault_bits);
  }
  DefaultFloatModeGuard(const DefaultFloatModeGuard&) = delete;
  DefaultFloatModeGuard& operator=(const DefaultFloatModeGuard&) = delete;
  ~DefaultFloatModeGuard() {
    if ((saved_mode_ & nondefault_bits) != 0) write_mode(saved_mode_);
  }

 private:
#ifdef UNISONO_X86
  static constexpr std::uint64_t nondefault_bits = 0xe040;  // MXCSR: FZ, RC and DAZ.
  static std::uint64_t read_mode() { return _mm_getcsr(); }
  static void write_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(_M_ARM64)
  static constexpr std::uint64_t nondefault_bits = 0x1c80000;  // FPCR: FZ, RMode and FZ16.
  static std::uint64_t read_mode() { return _ReadStatusReg(ARM64_FPCR); }
  static void write_mode(std::uint64_t mode) { _WriteStatusReg(ARM64_FPCR, mode); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t nondefault_bits = 0x1c80000;
  static std::uint64_t read_mode() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t nondefault_bits = 0;
  static std::uint64_t read_mode() { return 0; }
  static void write_mode(std::uint64_t /*mode*/) {}
#endif

  std::uint64_t saved_mode_ = read_mode();
};

}  // namespace unisono::os
