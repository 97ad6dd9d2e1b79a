// Closes the parent's sockets in a forked child. A child that kept them open would hide the
// parent's exit from its peers, and one that used them would corrupt the parent's streams.
#pragma once

#include <cstdint>
#include <functional>

namespace unisono::os {

/// Records which process created an object.
class ForkGuard {
 public:
  ForkGuard();
  /// True in a forked child, where the object's threads and sockets no longer exist.
  [[nodiscard]] bool is_forked() const;

 private:
  unsigned generation_;
};

/// Calls `open`, which returns a descriptor or -1, and closes the result in children forked later.
std::intptr_t open_unforked(const std::function<std::intptr_t()>& open);
/// Calls `close` on a descriptor from open_unforked.
void close_unforked(std::intptr_t descriptor, const std::function<void()>& close);

}  // namespace unisono::os
