// Child processes that never outlive this process, even if it gets SIGKILL.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/time.hpp"
#include "os/process/environment.hpp"

namespace unisono::os {

/// The command line in UTF-8, starting with the program name.
std::vector<std::string> get_arguments(int count, char** values);
std::filesystem::path get_executable_path();
/// Paths of the Python interpreter whose scripts are in `directory`, then a name to find on PATH.
std::vector<std::filesystem::path> list_python_candidates(const std::filesystem::path& directory);
/// Raises the limit on open files for this process and its children.
void raise_descriptor_limit();

struct Exit {
  std::int64_t code = 0;
  int signal = 0;

  [[nodiscard]] bool has_failed() const { return code != 0 || signal != 0; }
  /// The status as a shell reports it.
  [[nodiscard]] int get_status() const {
    return signal != 0 ? 128 + signal : static_cast<int>(code);
  }
  /// "exited with code 3", "was killed by signal 9 (Killed)"
  [[nodiscard]] std::string describe() const;
};

/// The functions are called from wait(), and must not throw.
struct Reader {
  /// Called with an empty view at the end of the stream. Returning false closes the pipe.
  std::function<bool(std::string_view)> receive = nullptr;
  /// While this returns true, the pipe is not read. Call wake() when it becomes false.
  std::function<bool()> is_full = [] { return false; };
};

enum class InputSource : std::uint8_t { null_device, inherited, pipe };

struct StandardStreams {
  InputSource input = InputSource::null_device;
  /// For stdout and stderr. If `receive` is null, the child inherits that stream.
  std::array<Reader, 2> readers = {};
};

/// Construct it before starting any thread. Terminating a child also terminates its descendants.
class ProcessSupervisor {
 public:
  /// Except on Windows, a reaper process calls `cleanup` once this object is destroyed or this
  /// process has exited, and all descendants have exited.
  explicit ProcessSupervisor(const std::function<void()>& cleanup = nullptr);
  ~ProcessSupervisor();

  /// Children are indexed in spawn order. Each inherits this environment, with `overrides` applied.
  void spawn(const std::vector<std::string>& command, const Environment& overrides,
             const StandardStreams& streams = {});

  /// Queues `bytes` for a child whose input is a pipe. They are discarded if it has exited.
  void write_input(std::size_t index, std::string bytes);
  /// Also treats `signal` as a stop signal.
  void add_stop_signal(int signal);

  /// Blocks until a child exits or writes to a pipe, a stop signal arrives, or `timeout` elapses.
  void wait(Millis timeout);
  /// Interrupts the current or next wait(). Thread-safe.
  void wake();
  /// The indices of the children that have exited, in order of exit.
  [[nodiscard]] const std::vector<std::size_t>& get_exited_indices() const;
  [[nodiscard]] std::optional<Exit> get_exit(std::size_t index) const;
  [[nodiscard]] int get_process_id(std::size_t index) const;
  /// Whether any output pipe is open.
  [[nodiscard]] bool has_open_output() const;
  /// Reads up to `byte_count` more bytes from each pipe, even if its reader is full.
  void allow_output(std::size_t byte_count);
  void close_output();
  /// Whether any child or other descendant is running.
  [[nodiscard]] bool has_descendants() const;
  /// The stop signals received so far, such as SIGINT and SIGTERM.
  [[nodiscard]] const std::vector<int>& get_stop_signals() const;
  /// The exit status that a shell would report for the first stop signal, if one has arrived.
  [[nodiscard]] std::optional<int> get_stop_status() const;

  /// Sends `signal`, by default SIGTERM, to the children or, if all have exited, to their
  /// descendants. Does nothing on Windows.
  void request_stop(std::optional<int> signal);
  void kill();
  /// Kills one child, unless it has exited.
  void kill_child(std::size_t index);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace unisono::os
