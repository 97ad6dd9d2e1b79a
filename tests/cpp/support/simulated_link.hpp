// One end of a Simulation's link. It models shared memory within a host, and TCP between hosts.
#pragma once

#include <algorithm>
#include <list>

#include "support/simulation.hpp"
#include "transport/shm/shm_link.hpp"

namespace unisono::testing {

enum class ExitCause : std::uint8_t { normal, killed };

struct Simulation::FrameQueue {
  struct Frame : OwnedFrame {
    std::size_t round;
    std::size_t tick;
  };
  std::list<Frame> frames;
};

class Simulation::SimulatedLink final : public Link {
 public:
  SimulatedLink(Simulation& simulation, int rank, int peer, std::size_t& round,
                std::size_t& network_bytes)
      : Link(simulation.hosts_[rank] == simulation.hosts_[peer] ? shm::ShmLink::capabilities
                                                                : LinkCapabilities{}),
        simulation_(simulation),
        rank_(rank),
        peer_(peer),
        round_(round),
        network_bytes_(network_bytes),
        capacity_(1 + simulation.random_() % 6),
        control_(simulation.get_system(rank)),
        detector_(simulation.get_system(rank) == System::windows) {
    was_connected_ = true;
  }

  bool is_writable(std::size_t /*size*/) override {
    return !is_disconnected() &&
           (simulation_.tick_ != 0 ||
            unsent_.frames.size() + other->received_.frames.size() < capacity_);
  }
  void send(const FrameHeader& header, const std::byte* payload) override {
    const bool is_chunk = get_frame_kind(header) == FrameKind::chunk;
    unsent_.frames.push_back({{header, payload}, is_chunk ? round_ + 1 : 0, simulation_.tick_});
    if (!get_capabilities().requires_slots) network_bytes_ += header.size;
    transmit();
  }
  bool flush() override { return true; }
  const FrameHeader* peek() override {
    if (simulation_.tick_ != 0 && !received_.frames.empty() &&
        received_.frames.front().tick == simulation_.tick_) {
      return nullptr;
    }
    has_arrived_ = !received_.frames.empty() && (has_arrived_ || !is_delayed());
    return has_arrived_ ? &received_.frames.front().header : nullptr;
  }
  const std::byte* peek_payload() override {
    static const std::byte empty_payload{};
    if (!get_capabilities().requires_slots && is_delayed()) return nullptr;
    // A relayed chunk is sent before it is released.
    if (simulation_.tick_ != 0) round_ = std::max(round_, received_.frames.front().round);
    return received_.frames.front().payload.empty() ? &empty_payload
                                                    : received_.frames.front().payload.data();
  }
  bool receive_into(std::byte* payload) override {
    const std::byte* source = peek_payload();
    if (source != nullptr && payload != nullptr)
      copy_bytes(payload, source, received_.frames.front().header.size);
    return source != nullptr;
  }
  std::byte* get_reusable_payload() override {
    auto& payload = received_.frames.front().payload;
    return get_capabilities().requires_slots && payload.size() > max_inline_bytes ? payload.data()
                                                                                  : nullptr;
  }
  std::byte* get_pair_slot(std::size_t size) override {
    return size <= pair_slot_.size() ? pair_slot_.data() : nullptr;
  }
  void release() override {
    if (get_reusable_payload() != nullptr) pair_slot_ = std::move(received_.frames.front().payload);
    round_ = std::max(round_, received_.frames.front().round);
    received_.frames.pop_front();
    has_arrived_ = false;
  }
  bool may_have_frames() override { return true; }
  void announce_notice() override {
    ++notice_count_;
    detector_.queue_notice();
    poll_control();
  }
  bool are_notices_durable() override {
    return get_capabilities().requires_slots || detector_.are_notices_durable(simulation_.now_);
  }
  std::uint32_t get_announced_notice_count() override {
    return get_capabilities().requires_slots ? other->notice_count_ : detector_.get_notice_count();
  }

  /// Completes the handshake of a new pair, as if that had happened before any fault.
  void connect(SimulatedLink& peer) {
    other = &peer;
    peer.other = this;
    // No lease can be granted across a cut link.
    const Instant time = is_cut() ? simulation_.cut_time_ : simulation_.now_;
    for (int round = 0; round < 8 && !get_capabilities().requires_slots; ++round) {
      SimulatedLink& link = round % 2 == 0 ? *this : peer;
      link.detector_.poll(link.control_, time);
      link.control_.transmit(link.other->control_);
    }
  }

  /// What a running rank's event loop does for the link.
  void poll_control() {
    other->transmit();
    // Each end times out independently.
    if (is_cut() && !is_disconnected() && is_timeout_due()) {
      control_.time_out();
      unsent_.frames.clear();
      disconnect_reason_ = "is cut off";
    }
    if (get_capabilities().requires_slots) return;
    detector_.poll(control_, simulation_.now_);
    has_exited_ = detector_.get_state() == tcp::ExitDetector::State::exited;
    if (detector_.has_ended()) control_.reset();
    if (detector_.has_ended() && !is_disconnected())
      disconnect_reason_ = has_exited_ ? "exited" : "is cut off";
    transmit();
  }

  /// This end's process exits. The system may or may not retransmit unsent data.
  void close(ExitCause cause) {
    control_.close(cause == ExitCause::killed);
    if (is_cut() && simulation_.random_() % 2 == 0) control_.reset();
    unsent_.frames.clear();
    if (!get_capabilities().requires_slots || is_cut()) return;
    other->disconnect_reason_ = "exited";
    other->has_exited_ = true;
  }

  SimulatedLink* other = nullptr;

 private:
  [[nodiscard]] bool is_cut() const { return simulation_.is_cut(rank_, peer_); }
  // A connection that may heal times out after 15 s, as a real one does.
  bool is_timeout_due() {
    if (simulation_.faults_.heal_round != INT_MAX &&
        simulation_.now_ - simulation_.cut_time_ < std::chrono::seconds(15))
      return false;
    return !simulation_.injects_delays_ || simulation_.random_() % 16 == 0;
  }
  void transmit() {
    if (is_cut()) return;
    control_.transmit(other->control_);
    if (!other->is_disconnected())
      other->received_.frames.splice(other->received_.frames.end(), unsent_.frames);
  }
  bool is_delayed() {
    return simulation_.injects_delays_ && !is_disconnected() && simulation_.random_() % 4 == 0;
  }

  Simulation& simulation_;
  int rank_;
  int peer_;
  std::size_t& round_;
  std::size_t& network_bytes_;
  std::size_t capacity_;
  FrameQueue received_;
  FrameQueue unsent_;        // While the link is cut.
  SimulatedSocket control_;  // Between hosts.
  tcp::ExitDetector detector_;
  std::uint32_t notice_count_ = 0;  // Within a host.
  std::vector<std::byte> pair_slot_;
  bool has_arrived_ = false;
};

}  // namespace unisono::testing
