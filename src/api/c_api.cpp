// The C API. Validates what C's types cannot express, and converts exceptions to status codes.
#include "unisono/unisono.h"

#include <algorithm>
#include <string>
#include <vector>

#include "unisono/unisono.hpp"

// NOLINTBEGIN(readability-identifier-naming): C's names.
struct unisono_group {
  unisono::Group value;
};
struct unisono_store {
  std::shared_ptr<unisono::Store> value;
};
struct unisono_work {
  unisono::Work value;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using namespace unisono;  // NOLINT(google-build-using-namespace)

static_assert(UNISONO_FLOAT64_INT64 + 1 == data_type_count);
static_assert(UNISONO_BIT_XOR == static_cast<int>(ReduceOp::bit_xor));
static_assert(UNISONO_NOT_A_MEMBER == static_cast<int>(ErrorKind::not_a_member) + 1);
static_assert(UNISONO_ANY_SOURCE == any_source && UNISONO_ANY_TAG == any_tag &&
              UNISONO_NO_RANK == no_rank);

thread_local std::string last_message;
thread_local int last_rank = -1;

template <class Action>
unisono_status catch_errors(Action action) {
  try {
    action();
    return UNISONO_OK;
  } catch (const Error& error) {
    last_message = error.what();
    last_rank = error.rank();
    return static_cast<int>(error.kind()) + 1;
  } catch (const std::exception& error) {
    last_message = error.what();
    last_rank = -1;
    return UNISONO_SYSTEM;
  }
}

template <class T>
T* check_not_null(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(ErrorKind::invalid_argument, std::string(name) + " is null");
  return pointer;
}

auto& to_group(auto* group) { return check_not_null(group, "group")->value; }
Store& to_store(unisono_store* store) { return *check_not_null(store, "store")->value; }

template <class Enum>
Enum to_enum(int value, int max_value, const char* name) {
  if (value < 0 || value > max_value)
    throw Error(ErrorKind::invalid_argument, std::to_string(value) + " is not a valid " + name);
  return static_cast<Enum>(value);
}

ReduceOp to_op(unisono_op op) { return to_enum<ReduceOp>(op, UNISONO_BIT_XOR, "unisono_op"); }

// A count that overflows saturates to SIZE_MAX, which the library rejects.
template <class Void>
BasicBuffer<Void> to_buffer(Void* data, size_t count, unisono_type type, int block_count = 1) {
  const auto multiplier = static_cast<size_t>(block_count);
  return {data, count > SIZE_MAX / multiplier ? SIZE_MAX : count * multiplier,
          to_enum<DataType>(type, UNISONO_FLOAT64_INT64, "unisono_type")};
}

template <class Block>
std::vector<Block> to_buffers(const unisono_piece* blocks, int count, unisono_type type) {
  std::vector<Block> buffers;
  for (const auto& block : std::span(blocks, static_cast<size_t>(count)))
    buffers.emplace_back(to_buffer(block.data, block.count, type));
  return buffers;
}

Options to_options(int64_t timeout_ms) {
  return timeout_ms == 0 ? Options() : Options{.timeout = std::chrono::milliseconds(timeout_ms)};
}

VoteOptions to_vote_options(const unisono_vote* vote) {
  if (vote == nullptr) return {};
  VoteOptions options{.allow_minority = vote->allow_minority != 0};
  if (vote->without_count != 0)
    options.without.assign(check_not_null(vote->without, "without"),
                           vote->without + vote->without_count);
  if (vote->timeout_ms != 0) options.timeout = std::chrono::milliseconds(vote->timeout_ms);
  return options;
}

template <class Handle, class Factory>
unisono_status create_handle(Handle** result, Factory factory) {
  return catch_errors([&] {
    *check_not_null(result, "the result pointer") = nullptr;
    *result = new Handle{factory()};
  });
}

template <class Start>
unisono_status submit(unisono_group* group, unisono_work** work, Start start) {
  if (work == nullptr) return catch_errors([&] { start(to_group(group), CallOptions()); });
  return create_handle(work, [&] { return start(to_group(group), async); });
}

void write_message(const Work& work, unisono_message* message) {
  if (message != nullptr) *message = {work.source(), work.tag(), work.message_bytes()};
}

// Frees `work`, sets it to null, and throws its error.
void finish_work(unisono_work*& work, unisono_message* message) {
  const std::unique_ptr<unisono_work> owned(std::exchange(work, nullptr));
  write_message({}, message);
  if (!owned) return;
  owned->value.wait();
  write_message(owned->value, message);
}

}  // namespace

const char* unisono_version() { return UNISONO_VERSION; }

const char* unisono_error_message() { return last_message.c_str(); }

int unisono_error_rank() { return last_rank; }

unisono_status unisono_store_in_file(const char* path, unisono_store** store) {
  return create_handle(store, [&] {
    const std::string_view utf8 = check_not_null(path, "path");
    return KeyValueStore::in_file(std::u8string(utf8.begin(), utf8.end()));
  });
}

void unisono_store_destroy(unisono_store* store) { delete store; }

unisono_status unisono_group_from_environment(int64_t timeout_ms, unisono_group** group) {
  return create_handle(group, [&] { return Group::from_environment(to_options(timeout_ms)); });
}

unisono_status unisono_group_from_url(const char* url, int rank, int size, int64_t timeout_ms,
                                      unisono_group** group) {
  return create_handle(group, [&] {
    const Options options = to_options(timeout_ms);
    Group world(*Rendezvous::join({check_not_null(url, "url"), rank, size}, options).store, rank,
                size, options);
    Rendezvous::linger(std::chrono::seconds(5));  // Other ranks may still read the store.
    return world;
  });
}

unisono_status unisono_group_from_store(unisono_store* store, int rank, int size,
                                        int64_t timeout_ms, unisono_group** group) {
  return create_handle(group,
                       [&] { return Group(to_store(store), rank, size, to_options(timeout_ms)); });
}

unisono_status unisono_subgroup(unisono_group* group, const int* ranks, size_t count,
                                unisono_group** subgroup) {
  return create_handle(
      subgroup, [&] { return to_group(group).subgroup({check_not_null(ranks, "ranks"), count}); });
}

unisono_status unisono_split(unisono_group* group, int color, int key, unisono_group** subgroup) {
  return catch_errors([&] {
    *check_not_null(subgroup, "subgroup") = nullptr;
    if (auto result = to_group(group).split(color < 0 ? std::nullopt : std::optional(color), key))
      *subgroup = new unisono_group{std::move(*result)};
  });
}

unisono_status unisono_abort(unisono_group* group) {
  return catch_errors([&] { to_group(group).abort(); });
}

void unisono_group_destroy(unisono_group* group) { delete group; }

int unisono_rank(const unisono_group* group) { return group == nullptr ? -1 : group->value.rank(); }

int unisono_size(const unisono_group* group) { return group == nullptr ? -1 : group->value.size(); }

unisono_status unisono_agree(unisono_group* group, int ok, const unisono_vote* vote, int* all_ok) {
  return catch_errors([&] {
    int& result = *check_not_null(all_ok, "all_ok");
    result = to_group(group).agree(ok != 0, to_vote_options(vote)) ? 1 : 0;
  });
}

unisono_status unisono_shrink(unisono_group* group, const unisono_vote* vote,
                              unisono_group** new_group) {
  return create_handle(new_group, [&] { return to_group(group).shrink(to_vote_options(vote)); });
}

unisono_status unisono_grow(unisono_group* group, unisono_store* store, int join_count,
                            unisono_group** new_group) {
  return create_handle(new_group, [&] {
    const auto count = join_count == -1 ? std::nullopt : std::optional(join_count);
    return to_group(group).grow(to_store(store), count);
  });
}

unisono_status unisono_join(unisono_store* store, int64_t timeout_ms, unisono_group** group) {
  return create_handle(group, [&] { return Group::join(to_store(store), to_options(timeout_ms)); });
}

unisono_status unisono_parent_ranks(const unisono_group* group, int* ranks) {
  return catch_errors([&] {
    auto parents = to_group(group).parent_ranks();
    parents.resize(static_cast<size_t>(group->value.size()), -1);
    std::ranges::copy(parents, check_not_null(ranks, "ranks"));
  });
}

unisono_status unisono_all_reduce(unisono_group* group, const void* input, void* output,
                                  size_t count, unisono_type type, unisono_op op,
                                  unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.all_reduce(to_buffer(input, count, type), to_buffer(output, count, type), to_op(op),
                           call);
  });
}

unisono_status unisono_reduce(unisono_group* group, const void* input, void* output, size_t count,
                              unisono_type type, unisono_op op, int root, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.reduce(to_buffer(input, count, type), to_buffer(output, count, type), root,
                       to_op(op), call);
  });
}

unisono_status unisono_broadcast(unisono_group* group, void* data, size_t count, unisono_type type,
                                 int root, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.broadcast(to_buffer(data, count, type), root, call);
  });
}

unisono_status unisono_all_gather(unisono_group* group, const void* input, void* output,
                                  size_t count, unisono_type type, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.all_gather(to_buffer(input, count, type),
                           to_buffer(output, count, type, self.size()), call);
  });
}

unisono_status unisono_gather(unisono_group* group, const void* input, void* output, size_t count,
                              unisono_type type, int root, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.gather(to_buffer(input, count, type), to_buffer(output, count, type, self.size()),
                       root, call);
  });
}

unisono_status unisono_scatter(unisono_group* group, const void* input, void* output, size_t count,
                               unisono_type type, int root, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.scatter(to_buffer(input, count, type, self.size()), to_buffer(output, count, type),
                        root, call);
  });
}

unisono_status unisono_reduce_scatter(unisono_group* group, const void* input, void* output,
                                      size_t count, unisono_type type, unisono_op op,
                                      unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.reduce_scatter(to_buffer(input, count, type, self.size()),
                               to_buffer(output, count, type), to_op(op), call);
  });
}

unisono_status unisono_all_to_all(unisono_group* group, const void* input, void* output,
                                  size_t count, unisono_type type, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.all_to_all(to_buffer(input, count, type, self.size()),
                           to_buffer(output, count, type, self.size()), call);
  });
}

unisono_status unisono_all_to_all_v(unisono_group* group, const unisono_piece* inputs,
                                    const unisono_piece* outputs, unisono_type type,
                                    unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.all_to_all_v(
        to_buffers<ConstBuffer>(check_not_null(inputs, "inputs"), self.size(), type),
        to_buffers<Buffer>(check_not_null(outputs, "outputs"), self.size(), type), call);
  });
}

unisono_status unisono_scan(unisono_group* group, const void* input, void* output, size_t count,
                            unisono_type type, unisono_op op, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.scan(to_buffer(input, count, type), to_buffer(output, count, type), to_op(op),
                     call);
  });
}

unisono_status unisono_exclusive_scan(unisono_group* group, const void* input, void* output,
                                      size_t count, unisono_type type, unisono_op op,
                                      unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.exclusive_scan(to_buffer(input, count, type), to_buffer(output, count, type),
                               to_op(op), call);
  });
}

unisono_status unisono_barrier(unisono_group* group, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) { return self.barrier(call); });
}

unisono_status unisono_send(unisono_group* group, const void* data, size_t count, unisono_type type,
                            int destination, int tag, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.send(to_buffer(data, count, type), destination, tag, call);
  });
}

unisono_status unisono_receive(unisono_group* group, void* data, size_t count, unisono_type type,
                               int source, int tag, unisono_work** work) {
  return submit(group, work, [&](Group& self, const auto& call) {
    return self.receive(to_buffer(data, count, type), source, tag, call);
  });
}

unisono_status unisono_receive_at_most(unisono_group* group, void* data, size_t count,
                                       unisono_type type, int source, int tag,
                                       unisono_work** work) {
  return submit(group, work, [&](Group& self, CallOptions call) {
    call.allows_shorter_message = true;
    return self.receive(to_buffer(data, count, type), source, tag, call);
  });
}

unisono_status unisono_send_receive(unisono_group* group, const void* input, size_t input_count,
                                    int destination, int send_tag, void* output,
                                    size_t output_count, int source, int receive_tag,
                                    unisono_type type, unisono_message* message) {
  return catch_errors([&] {
    write_message(to_group(group).send_receive(to_buffer(input, input_count, type), destination,
                                               to_buffer(output, output_count, type), source,
                                               send_tag, receive_tag),
                  message);
  });
}

unisono_status unisono_probe(unisono_group* group, int source, int tag, unisono_message* message) {
  return catch_errors([&] { write_message(to_group(group).probe(source, tag), message); });
}

unisono_status unisono_try_probe(unisono_group* group, int source, int tag,
                                 unisono_message* message) {
  return catch_errors(
      [&] { write_message(to_group(group).try_probe(source, tag).value_or(Work()), message); });
}

int unisono_done(const unisono_work* work) { return work == nullptr || work->value.done() ? 1 : 0; }

unisono_status unisono_wait(unisono_work* work, int* source) {
  const std::unique_ptr<unisono_work> owned(work);
  return catch_errors([&] {
    check_not_null(work, "work")->value.wait();
    if (source != nullptr) *source = work->value.source();
  });
}

unisono_status unisono_wait_all(unisono_work** works, size_t count, unisono_message* messages) {
  return catch_errors([&] {
    std::exception_ptr first_error;
    for (size_t i = 0; i < count; ++i) {
      try {
        finish_work(check_not_null(works, "works")[i],
                    messages != nullptr ? &messages[i] : nullptr);
      } catch (const Error&) {
        if (works == nullptr) throw;
        if (!first_error) first_error = std::current_exception();
      }
    }
    if (first_error) std::rethrow_exception(first_error);
  });
}

unisono_status unisono_wait_any(unisono_work** works, size_t count, size_t* index,
                                unisono_message* message) {
  return catch_errors([&] {
    check_not_null(index, "index");
    std::vector<Work> pending;
    std::vector<size_t> indices;
    for (size_t i = 0; i < count; ++i) {
      if (check_not_null(works, "works")[i] == nullptr) continue;
      pending.push_back(works[i]->value);
      indices.push_back(i);
    }
    try {
      *index = indices[wait_any(pending)];
    } catch (const Error&) {
      const auto has_failed = [](const Work& work) { return work.error() != nullptr; };
      const auto failed = std::ranges::find_if(pending, has_failed);
      if (failed == pending.end()) throw;
      *index = indices[failed - pending.begin()];
    }
    finish_work(works[*index], message);
  });
}
