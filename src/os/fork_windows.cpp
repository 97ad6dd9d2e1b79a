// Windows has no fork, and the library's handles are not inheritable.
#include "os/fork.hpp"

namespace unisono::os {

ForkGuard::ForkGuard() : generation_(0) {}

bool ForkGuard::is_forked() const { return generation_ != 0; }

std::intptr_t open_unforked(const std::function<std::intptr_t()>& open) { return open(); }

void close_unforked(std::intptr_t /*descriptor*/, const std::function<void()>& close) { close(); }

}  // namespace unisono::os
