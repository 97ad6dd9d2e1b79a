// The public methods of Group.
#include "unisono/group.hpp"

#include "api/group_state.hpp"
#include "unisono/rendezvous.hpp"

namespace unisono {

Group::Group(std::unique_ptr<GroupState> state) : state_(std::move(state)) {}

Group::Group(Store& store, int rank, int size, const Options& options) {
  check_rank_in_world(rank, size);
  check_timeout(options.timeout);
  const auto endpoint = Endpoint::create(store, rank, size, options, Settings::from_environment());
  auto peers = std::ranges::to<std::vector>(std::views::iota(0, size));
  state_ =
      std::make_unique<GroupState>(endpoint, endpoint->id, rank, std::move(peers), options.timeout);
}

Group Group::from_environment(const Options& options) {
  auto rendezvous = Rendezvous::join({}, options);
  Group group(*rendezvous.store, rendezvous.rank, rendezvous.size, options);
  rendezvous.store.reset();
  // This process may host the store and exit before a remote rank has read the last value.
  Rendezvous::linger(std::chrono::seconds(5), options.check_interrupt);
  return group;
}

Group::Group(Group&& other) noexcept = default;

Group& Group::operator=(Group&& other) noexcept {
  const Group previous(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Group::~Group() {
  if (!state_) return;
  if (state_->is_forked()) {
    // NOLINTNEXTLINE(bugprone-unused-return-value): another thread was using it at the fork.
    (void)state_.release();
    return;
  }
  try {
    // The buffers of pending operations may already be freed.
    if (state_->is_unwinding()) state_->abort("left the group because of an exception");
    state_->close();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::mismatch) fail_at_exit(error);
  } catch (...) {
    // An interrupt only ended the wait early; the group is closed.
  }
}

Group Group::subgroup(std::span<const int> ranks, std::string_view name) const {
  return Group(state_->create_subgroup(ranks, name));
}

std::optional<Group> Group::split(std::optional<int> color, int key) {
  constexpr std::int64_t no_color = INT64_MIN;
  const std::array<std::int64_t, 2> local{color ? *color : no_color, key};
  std::vector<std::int64_t> entries(2 * static_cast<std::size_t>(size()));
  all_gather(local, entries, {.format = split_format});
  if (!color) return std::nullopt;
  std::vector<int> ranks;
  for (std::size_t index = 0; index < entries.size(); index += 2) {
    if (entries[index] == *color) ranks.push_back(static_cast<int>(index / 2));
  }
  std::ranges::stable_sort(ranks, {}, [&](std::size_t member) { return entries[2 * member + 1]; });
  return subgroup(ranks, "unisono/split");
}

int Group::rank() const { return state_->get_topology().rank; }

int Group::size() const { return state_->get_topology().size(); }

std::string_view Group::transport() const {
  const auto hosts = std::ssize(state_->get_topology().hosts);
  if (hosts == 1) return size() == 1 ? "none" : "shm";
  return hosts == size() ? "tcp" : "shm+tcp";
}

std::string Group::route(int rank) const { return state_->describe_route(rank); }

std::optional<Error> Group::error() const {
  const Failure* failure = state_->get_failure();
  if (failure == nullptr) return std::nullopt;
  return Error(failure->kind, failure->reason, failure->rank);
}

void Group::set_timeout(Millis timeout) {
  check_timeout(timeout);
  state_->set_timeout(timeout);
}

std::shared_ptr<std::byte> Group::allocate(std::size_t size) const {
  return state_->allocate(size);
}

std::optional<std::uint64_t> Group::export_memory(std::span<const std::byte> memory) const {
  return state_->export_memory(memory);
}

std::shared_ptr<std::byte> Group::import_memory(int rank, std::uint64_t offset,
                                                std::size_t size) const {
  return state_->import_memory(rank, offset, size);
}

bool Group::is_behind() const { return state_->is_behind(); }

void Group::abort() { state_->abort("aborted the group"); }

void Group::abort(const Error& cause) {
  if (cause.rank() != -1) check_rank_in_world(cause.rank(), size());
  state_->abort(Failure{cause.kind(), cause.rank(), cause.what()});
}

void Group::close() { state_->close(); }

Work Group::all_reduce(const Buffer& data, const Reduction& reduction, const CallOptions& call) {
  return all_reduce(data, data, reduction, call);
}

Work Group::all_reduce(const ConstBuffer& input, const Buffer& output, const Reduction& reduction,
                       const CallOptions& call) {
  return state_->submit_collective<CallKind::all_reduce>(call, input, output, no_root, reduction);
}

Work Group::reduce(const ConstBuffer& input, const Buffer& output, int root,
                   const Reduction& reduction, const CallOptions& call) {
  return state_->submit_collective<CallKind::reduce>(call, input, output, root, reduction);
}

Work Group::broadcast(const Buffer& data, int root, const CallOptions& call) {
  return broadcast(data, data, root, call);
}

Work Group::broadcast(const ConstBuffer& input, const Buffer& output, int root,
                      const CallOptions& call) {
  return state_->submit_collective<CallKind::broadcast>(call, input, output, root);
}

Work Group::all_gather(const ConstBuffer& input, const Buffer& output, const CallOptions& call) {
  return state_->submit_collective<CallKind::all_gather>(call, input, output);
}

Work Group::all_gather_v(const ConstBuffer& input, std::span<const Buffer> outputs,
                         const CallOptions& call) {
  return state_->submit_collective<CallKind::all_gather>(call, input, outputs);
}

Work Group::gather(const ConstBuffer& input, const Buffer& output, int root,
                   const CallOptions& call) {
  return state_->submit_collective<CallKind::gather>(call, input, output, root);
}

Work Group::gather_v(const ConstBuffer& input, std::span<const Buffer> outputs, int root,
                     const CallOptions& call) {
  return state_->submit_collective<CallKind::gather>(call, input, outputs, root);
}

Work Group::scatter(const ConstBuffer& input, const Buffer& output, int root,
                    const CallOptions& call) {
  return state_->submit_collective<CallKind::scatter>(call, input, output, root);
}

Work Group::scatter_v(std::span<const ConstBuffer> inputs, const Buffer& output, int root,
                      const CallOptions& call) {
  return state_->submit_collective<CallKind::scatter>(call, inputs, output, root);
}

Work Group::reduce_scatter(const ConstBuffer& input, const Buffer& output,
                           const Reduction& reduction, const CallOptions& call) {
  return state_->submit_collective<CallKind::reduce_scatter>(call, input, output, no_root,
                                                             reduction);
}

Work Group::reduce_scatter_v(std::span<const ConstBuffer> inputs, const Buffer& output,
                             const Reduction& reduction, const CallOptions& call) {
  return state_->submit_collective<CallKind::reduce_scatter>(call, inputs, output, no_root,
                                                             reduction);
}

Work Group::all_to_all(const ConstBuffer& input, const Buffer& output, const CallOptions& call) {
  return state_->submit_collective<CallKind::all_to_all>(call, input, output);
}

Work Group::all_to_all_v(std::span<const ConstBuffer> inputs, std::span<const Buffer> outputs,
                         const CallOptions& call) {
  return state_->submit_collective<CallKind::all_to_all>(call, inputs, outputs);
}

Work Group::scan(const ConstBuffer& input, const Buffer& output, ReduceOp op,
                 const CallOptions& call) {
  return state_->submit_collective<CallKind::scan>(call, input, output, no_root, op);
}

Work Group::exclusive_scan(const ConstBuffer& input, const Buffer& output, ReduceOp op,
                           const CallOptions& call) {
  return state_->submit_collective<CallKind::exclusive_scan>(call, input, output, no_root, op);
}

Work Group::barrier(const CallOptions& call) {
  return state_->submit_collective<CallKind::barrier>(call);
}

Work Group::fence(const Work* ahead_of, std::optional<Millis> timeout) {
  return state_->submit_fence(ahead_of, timeout);
}

Work Group::send(const ConstBuffer& data, int destination, int tag, const CallOptions& call) {
  return state_->submit_message(CallKind::send, data, {destination, tag}, call);
}

Work Group::receive(const Buffer& data, int source, int tag, const CallOptions& call) {
  return state_->submit_message(CallKind::receive, ConstBuffer(data), {source, tag}, call);
}

Work Group::send_receive(const ConstBuffer& input, int destination, const Buffer& output,
                         int source, int send_tag, int receive_tag, const CallOptions& call) {
  return state_->send_and_receive(input, {destination, send_tag}, ConstBuffer(output),
                                  {source, receive_tag}, call);
}

Work Group::probe(int source, int tag, const CallOptions& call) {
  return state_->submit_message(CallKind::probe, ProbeMode::blocking, {source, tag}, call);
}

std::optional<Work> Group::try_probe(int source, int tag) {
  Work work = state_->submit_message(CallKind::probe, ProbeMode::immediate, {source, tag}, {});
  if (work.source() < 0) return std::nullopt;
  return work;
}

Work Group::send_serialized(std::span<const ConstBuffer> parts, int destination, int tag,
                            const CallOptions& call) {
  return state_->submit_message(CallKind::send, parts, {destination, tag}, call);
}

Work Group::receive_serialized(const Allocator& allocate, int source, int tag,
                               const CallOptions& call) {
  return state_->submit_message(CallKind::receive, allocate, {source, tag}, call);
}

Work Group::send_receive_serialized(std::span<const ConstBuffer> parts, int destination,
                                    const Allocator& allocate, int source, int send_tag,
                                    int receive_tag, const CallOptions& call) {
  return state_->send_and_receive(parts, {destination, send_tag}, allocate, {source, receive_tag},
                                  call);
}

}  // namespace unisono
