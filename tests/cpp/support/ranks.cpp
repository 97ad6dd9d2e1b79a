#include "support/ranks.hpp"

#include <array>
#include <iostream>
#include <map>

#include "os/system.hpp"
#include "os/thread.hpp"

namespace unisono::testing {
namespace {

bool is_tcp_only(TransportMode mode, int rank) {
  return mode == TransportMode::tcp || (mode == TransportMode::mixed && rank % 3 == 1);
}

std::map<std::string, std::function<void(Group&)>>& get_scenarios() {
  static std::map<std::string, std::function<void(Group&)>> scenarios;
  return scenarios;
}

}  // namespace

std::string get_mode_name(TransportMode mode) {
  return std::array{"shm", "tcp", "mixed"}[static_cast<int>(mode)];
}

std::jthread start_test_thread(std::string name, std::function<void()> body) {
  return os::start_thread<std::jthread>([thread_name = std::move(name), run = std::move(body)] {
    try {
      run();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "thread " << thread_name << ": " << error.what();
    } catch (...) {
      ADD_FAILURE() << "thread " << thread_name << ": an exception of unknown type";
    }
  });
}

void run_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(count));
  for (int index = 0; index < count; ++index)
    threads.push_back(start_test_thread(std::to_string(index), [&, index] { body(index); }));
}

void run_ranks(int size, TransportMode mode, const std::function<void(Group&)>& body) {
  const auto store = KeyValueStore::in_memory();
  run_threads(size, [&](int rank) {
    const auto transport =
        is_tcp_only(mode, rank) ? TransportChoice::tcp : TransportChoice::automatic;
    Group group(*store, rank, size, {.timeout = test_timeout, .transport = transport});
    body(group);
  });
}

Error expect_error(ErrorKind kind, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(static_cast<int>(error.kind()), static_cast<int>(kind)) << error.what();
    return error;
  }
  ADD_FAILURE() << "nothing was thrown";
  return {kind, ""};
}

TemporaryDirectory::TemporaryDirectory()
    : path(std::filesystem::temp_directory_path() /
           ("unisono test " + os::generate_random_hex(12))) {
  std::filesystem::create_directory(path);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

Scenario::Scenario(const std::string& name, std::function<void(Group&)> body) {
  get_scenarios()[name] = std::move(body);
}

int Scenario::main(const std::vector<std::string>& arguments) {
  try {
    const Options options{.timeout = test_timeout};
    Group group = arguments.size() == 3
                      ? Group::from_environment(options)
                      : Group(*KeyValueStore::in_file(os::to_path(arguments.at(3))),
                              std::stoi(arguments.at(4)), std::stoi(arguments.at(5)), options);
    get_scenarios().at(arguments.at(2))(group);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return ::testing::Test::HasFailure() ? 1 : 0;
}

std::vector<os::Exit> run_processes(const std::string& scenario, int size, TransportMode mode) {
  const TemporaryDirectory directory;
  os::ProcessSupervisor supervisor;
  // An emulator that the system does not start automatically.
  const auto runner = os::get_environment_variable("UNISONO_TESTS_RUNNER");
  for (int rank = 0; rank < size; ++rank) {
    std::vector<std::string> command{
        os::to_utf8(os::get_executable_path()), "--scenario",         scenario,
        os::to_utf8(directory.path / "store"),  std::to_string(rank), std::to_string(size)};
    if (runner) command.insert(command.begin(), *runner);
    supervisor.spawn(command, {{"UNISONO_TRANSPORT", is_tcp_only(mode, rank) ? "tcp" : "auto"}});
  }
  const Instant deadline = deadline_after(2 * test_timeout);
  while (std::ssize(supervisor.get_exited_indices()) < size && Clock::now() < deadline)
    supervisor.wait(1s);
  std::vector<os::Exit> exits(static_cast<std::size_t>(size));
  for (std::size_t rank = 0; rank < exits.size(); ++rank)
    exits[rank] = supervisor.get_exit(rank).value_or(os::Exit{-1});
  return exits;
}

}  // namespace unisono::testing
