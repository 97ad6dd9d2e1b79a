// Forwards the ranks' output line by line. Background threads do the writing, and a rank's pipe is
// not read while the queue of its destination is full.
#pragma once

#include <deque>

#include "color.hpp"
#include "os/process/process_supervisor.hpp"
#include "run/log_file.hpp"
#include "run/task_queue.hpp"

namespace unisono::cli {

/// What happens to the stdout or stderr of one process.
struct StreamRoute {
  bool is_inherited = false;  // If true, the other fields are ignored.
  bool is_displayed = true;
  std::string prefix = {};
  std::filesystem::path log_path = {};
  /// Receives the lines that contain one of `filters`, with `prefix`.
  std::filesystem::path filtered_log_path = {};
  std::vector<std::string> filters = {};
};

/// The launcher's own standard streams or, for an agent, those of its coordinator.
struct Console {
  /// By descriptor.
  std::array<bool, 3> is_terminal{os::is_terminal(0), os::is_terminal(1), os::is_terminal(2)};
  /// If set, replaces the writes to stdout. It runs on a background thread.
  std::function<void(std::string_view)> write_output = nullptr;
};

class OutputForwarder {
 public:
  OutputForwarder(const Console& console, os::ProcessSupervisor& event_loop);

  /// Takes two routes for each process, and must follow flush() if there were earlier processes.
  /// Once is_drained() returns true, the log files are open or get_error() gives the reason.
  void set_routes(const std::vector<StreamRoute>& routes);
  /// Has no `receive` if the stream is inherited.
  os::Reader make_reader(std::size_t process_index, int descriptor);
  /// Returns the streams for a rank that is about to start, and adds Python's I/O `variables`.
  os::StandardStreams make_streams(int local_rank, os::Environment& variables);
  /// Writes an incomplete line that may be a prompt. Returns when to call it again.
  Instant flush_prompt();
  /// Writes the rest of every incomplete line.
  void flush();
  /// Writes a launcher message to stderr, on a separate line.
  void print_message(std::string_view text, std::optional<Color> color);
  /// Whether all queued output has been written, or discarded after an error.
  [[nodiscard]] bool is_drained() const;
  /// The write error that caused output to be lost, if any.
  [[nodiscard]] std::optional<std::string> get_error() const;

 private:
  struct Stream;

  /// The file behind stdout or stderr, or behind both.
  struct Destination {
    Destination(int descriptor, const Console& console, os::ProcessSupervisor& event_loop);

    /// Adds a newline if the last line is incomplete, then the deferred lines.
    void break_line();
    void submit_text();

    std::function<void(std::string_view)> write;
    bool is_terminal;
    TaskQueue writer;
    std::string text;  // Not yet submitted to `writer`.
    bool is_mid_line = false;
    Stream* line_owner = nullptr;  // The stream that may continue the incomplete line.
    std::string deferred_lines;    // Of other streams, until `line_owner` completes its line.
  };

  struct Stream {
    Destination* destination;
    StreamRoute route;
    std::shared_ptr<LogFile> log = nullptr;
    std::shared_ptr<LineFilter> filter = nullptr;
    std::string line = {};
    std::size_t written_bytes = 0;  // The prefix of `line` that has been written.
    Instant last_received_at = {};
  };

  std::shared_ptr<LogFile> open_log(const std::filesystem::path& path);
  bool handle_output(Stream& stream, std::string_view bytes);
  static void end_line(Stream& stream);
  static void write_partial_line(Stream& stream);
  static void flush_stream(Stream& stream);

  const bool is_interactive_;
  std::map<std::filesystem::path, std::weak_ptr<LogFile>> logs_;  // All that were ever opened.
  TaskQueue log_writer_;
  std::deque<Destination> destinations_;  // The first is stdout's, and the last stderr's.
  std::deque<Stream> streams_;            // Two per process.
};

}  // namespace unisono::cli
