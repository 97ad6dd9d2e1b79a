// The exception type of all errors.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "unisono/export.hpp"

namespace unisono {

// The values are part of the wire protocol: append, never reorder.
enum class ErrorKind : std::uint8_t {
  invalid_argument,  ///< The call was rejected without side effects. The group stays usable.
  timeout,           ///< A timeout expired.
  peer_lost,         ///< A rank exited, left the group or cannot be reached.
  mismatch,          ///< Ranks made different calls, or passed incompatible arguments.
  aborted,           ///< The group was aborted, interrupted or closed.
  system,            ///< A system call or a store request failed.
  not_a_member,      ///< The launcher started this process, but not as a rank.
};

class UNISONO_EXPORT Error : public std::runtime_error {
 public:
  /// `operation` must be a string literal.
  Error(ErrorKind kind, const std::string& message, int rank = -1, std::string_view operation = {},
        std::uint64_t sequence = 0);
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;
  ~Error() override;

  [[nodiscard]] ErrorKind kind() const { return kind_; }
  /// The rank that caused the error, or -1.
  [[nodiscard]] int rank() const { return rank_; }
  /// The name of the operation that failed, or an empty string.
  [[nodiscard]] std::string_view operation() const { return operation_; }
  /// The operation's sequence number among the group's collectives, from 1. Otherwise 0.
  [[nodiscard]] std::uint64_t sequence() const { return sequence_; }

 private:
  ErrorKind kind_;
  int rank_;
  std::string_view operation_;
  std::uint64_t sequence_;
};

/// Reports an error that cannot be thrown, as in a destructor. Prints it to stderr, and sets the
/// exit status of the process to 1.
UNISONO_EXPORT void fail_at_exit(const Error& error);
/// Whether fail_at_exit() has been called. A caller of _exit() must then set the status itself.
UNISONO_EXPORT bool will_fail_at_exit();

}  // namespace unisono
