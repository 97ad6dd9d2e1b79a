#pragma once

#include <vector>

#include "os/socket.hpp"

namespace unisono::tcp {

/// A copy of what a socket did not accept of the last send. Functions return 0 or a libuv status.
class SendBacklog {
 public:
  /// Requires empty().
  int send(const os::Socket& socket, ConstBytes head, ConstBytes tail = {}) {
    const os::IoResult sent_bytes = socket.send(head, tail);
    if (!sent_bytes) return sent_bytes.error();
    if (*sent_bytes == head.size() + tail.size()) return 0;
    const std::size_t sent_head_bytes = std::min(*sent_bytes, head.size());
    for (const ConstBytes part :
         {head.subspan(sent_head_bytes), tail.subspan(*sent_bytes - sent_head_bytes)})
      data_.insert(data_.end(), part.begin(), part.end());
    return 0;
  }

  int flush(const os::Socket& socket) {
    if (empty()) return 0;
    const os::IoResult sent_bytes = socket.send(std::span(data_).subspan(offset_));
    if (!sent_bytes) return sent_bytes.error();
    offset_ += *sent_bytes;
    if (offset_ == data_.size()) clear();
    return 0;
  }

  [[nodiscard]] bool empty() const { return data_.empty(); }
  void clear() {
    data_.clear();
    offset_ = 0;
  }

 private:
  std::vector<std::byte> data_;
  std::size_t offset_ = 0;
};

}  // namespace unisono::tcp
