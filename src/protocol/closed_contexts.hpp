// The contexts that this rank has closed, for as long as frames may still arrive for them. Without
// this record, such frames would be buffered for a group that is not open yet.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "protocol/frame.hpp"

namespace unisono {

class ClosedContexts {
 public:
  struct Entry {
    /// The linked members whose leave, which is their last frame, has yet to arrive.
    std::vector<int> open_peers = {};
    /// The last decision, for members that were not sent it.
    std::optional<OwnedFrame> decision_frame = std::nullopt;
    /// A member with no link to this rank has not been sent a leave, and may never send one.
    bool has_unlinked_members = false;

    [[nodiscard]] bool is_needed() const {
      return !open_peers.empty() || (has_unlinked_members && decision_frame);
    }
  };

  void add(std::uint64_t context_id, Entry entry);
  void handle_leave(std::uint64_t context_id, int peer);

  [[nodiscard]] bool contains(std::uint64_t context_id) const;
  [[nodiscard]] const Entry* find_entry(std::uint64_t context_id) const;
  [[nodiscard]] std::size_t get_record_count() const { return entries_.size() + ranges_.size(); }

 private:
  void add_to_ranges(std::uint64_t context_id);

  std::unordered_map<std::uint64_t, Entry> entries_;
  /// The first and last id of each range of contexts that had unlinked members.
  std::map<std::uint64_t, std::uint64_t> ranges_;
};

}  // namespace unisono
