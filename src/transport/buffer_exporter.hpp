// Zero-copy access to the buffers of the other ranks of a host. No rank writes to a buffer after
// its owner's call has failed.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "base/bytes.hpp"

namespace unisono {

/// The memory behind Group::allocate(). Thread-safe, and kept alive by its blocks.
class ExportableHeap {
 public:
  virtual ~ExportableHeap() = default;
  /// Null if the heap is exhausted.
  virtual std::shared_ptr<std::byte> allocate(std::size_t size) = 0;
  /// The offset of `bytes` in the heap, if other processes can access them.
  virtual std::optional<std::uint64_t> find_offset(ConstBytes bytes) = 0;
};

/// Sent as raw bytes, since it never leaves the host.
struct ExportHandle {
  std::uint64_t input_offset = 0;
  std::uint64_t output_offset = 0;
  std::uint64_t revocation_count = 0;
};

class BufferExporter {
 public:
  /// The limit on the bytes written between begin_writing() and end_writing().
  static constexpr std::size_t max_write_bytes = 256 * KiB;

  virtual ~BufferExporter() = default;

  /// A fast check. export_buffers() may still fail.
  [[nodiscard]] virtual bool can_export(ConstBytes input) const = 0;
  /// Whether get_peer_buffer() can be called. A successful export implies it.
  virtual bool can_import() = 0;
  /// Whether an exported output can be written as well as read. The same on all ranks of a host.
  [[nodiscard]] virtual bool allows_writes() const = 0;
  /// Lets peers read `input` and access `output`, which may be empty. One export exists at a time.
  virtual std::optional<ExportHandle> export_buffers(ConstBytes input, Bytes output) = 0;
  /// Ends an export that no peer will use again.
  virtual void release_export() = 0;
  /// Ends an export that peers may still be using.
  virtual void revoke_export() = 0;

  /// `size` bytes at `offset` in the heap of `peer`.
  virtual std::byte* get_peer_buffer(int peer, std::uint64_t offset, std::size_t size) = 0;
  /// The same without an export. Null if the range cannot be mapped.
  virtual std::byte* map_peer_buffer(int /*peer*/, std::uint64_t /*offset*/, std::size_t /*size*/) {
    return nullptr;
  }
  /// Pairs with revoke_export(): either the owner sees this, or is_export_valid() is then false.
  virtual void begin_writing(std::size_t offset) = 0;
  virtual void end_writing() = 0;
  [[nodiscard]] virtual bool is_export_valid(int peer, const ExportHandle& handle) const = 0;
};

}  // namespace unisono
