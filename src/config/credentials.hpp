#pragma once

#include "base/text.hpp"
#include "config/settings.hpp"
#include "os/private_file.hpp"

namespace unisono {

/// Starts the token that a single-host `unisono run` generates, which no other job can know.
inline constexpr std::string_view job_token_prefix = "unisono-job-";

inline bool has_user_token(const Settings& settings) {
  return !settings.token.empty() && !settings.token.starts_with(job_token_prefix);
}

/// The user's UNISONO_TOKEN, or else the contents of ~/.unisono/secret, which is created on first
/// use. Without a usable home directory, a job's generated token is the last resort.
inline std::string get_user_secret(const Settings& settings) {
  if (has_user_token(settings)) return settings.token;
  try {
    const auto path = os::get_home_directory() / ".unisono" / "secret";
    if (!os::read_private_file(path))
      os::write_private_file(path, os::generate_random_hex(64) + "\n", os::IfExists::keep);
    std::string secret(trim(os::read_private_file(path).value_or("")));
    if (secret.empty())
      throw_error(ErrorKind::system, "{} is empty or unreadable", os::to_utf8(path));
    return secret;
  } catch (const Error& error) {
    if (!settings.token.empty()) return settings.token;
    throw_error(ErrorKind::system,
                "{}. Or set UNISONO_TOKEN to the same long random text on all ranks", error.what());
  }
}

}  // namespace unisono
