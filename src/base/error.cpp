#include "unisono/error.hpp"

namespace unisono {

Error::Error(ErrorKind kind, const std::string& message, int rank, std::string_view operation,
             std::uint64_t sequence)
    : std::runtime_error(message),
      kind_(kind),
      rank_(rank),
      operation_(operation),
      sequence_(sequence) {}

Error::~Error() = default;

}  // namespace unisono
