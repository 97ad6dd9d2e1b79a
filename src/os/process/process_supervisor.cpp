#include "os/process/process_supervisor.hpp"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <deque>
#include <ranges>

#include "base/text.hpp"
#include "os/file_calls.hpp"
#include "os/poller.hpp"
#include "os/process/process_tree.hpp"
#include "os/system.hpp"

#ifdef _WIN32
#include <shellapi.h>
#else
#include <sys/resource.h>
#endif

namespace unisono::os {
namespace {

std::vector<char*> make_pointer_array(std::vector<std::string>& strings) {
  auto result = strings | std::views::transform([](std::string& text) { return text.data(); }) |
                std::ranges::to<std::vector>();
  result.push_back(nullptr);
  return result;
}

std::vector<std::string> build_environment(Environment variables) {
  variables.merge(read_environment());
  const auto format_entry = [](const auto& entry) { return entry.first + '=' + entry.second; };
  return variables | std::views::transform(format_entry) | std::ranges::to<std::vector>();
}

}  // namespace

#ifdef _WIN32
std::vector<std::string> get_arguments(int /*count*/, char** /*values*/) {
  int count = 0;
  wchar_t** wide = CommandLineToArgvW(GetCommandLineW(), &count);
  std::vector<std::string> result;
  for (int i = 0; i < count; ++i) result.push_back(to_utf8(wide[i]));
  LocalFree(wide);
  return result;
}

// python.exe is in a virtual environment's Scripts, or one level up in a full installation.
std::vector<std::filesystem::path> list_python_candidates(const std::filesystem::path& directory) {
  return {directory / "python.exe", directory.parent_path() / "python.exe", "python"};
}

void raise_descriptor_limit() {}

std::string Exit::describe() const {
  // Crashes have codes like 0xc0000005.
  return code >= 0x80000000 ? format_text("crashed with code {:#x}", code)
                            : format_text("exited with code {}", code);
}
#else
std::vector<std::string> get_arguments(int count, char** values) {
  return {values, values + count};
}

std::vector<std::filesystem::path> list_python_candidates(const std::filesystem::path& directory) {
  return {directory / "python3", directory / "python", "python3"};
}

// macOS defaults to 256, and rejects more than OPEN_MAX even when the hard limit is infinite.
void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 10240));
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::string Exit::describe() const {
  if (signal == 0) return format_text("exited with code {}", code);
  const std::string_view name = strsignal(signal);  // macOS appends ": " and the number.
  return format_text("was killed by signal {} ({})", signal, name.substr(0, name.find(':')));
}
#endif

std::filesystem::path get_executable_path() {
  return query_path(uv_exepath, "find this program's path");
}

struct ProcessSupervisor::State {
  explicit State(const std::function<void()>& cleanup) : process_tree(cleanup) {}

  struct Child {
    uv_process_t process{};
    std::size_t index = 0;
    std::optional<Exit> exit;
    std::optional<uv_pipe_t> input;
  };

  struct InputWrite {
    uv_write_t request{};
    std::string bytes;
  };

  struct Output {
    uv_pipe_t pipe{};
    Reader reader;
    std::size_t allowed_bytes = 0;

    uv_handle_t* get_handle() { return reinterpret_cast<uv_handle_t*>(&pipe); }
    uv_stream_t* get_stream() { return reinterpret_cast<uv_stream_t*>(&pipe); }
    bool is_open() { return uv_is_closing(get_handle()) == 0; }
    [[nodiscard]] bool must_pause() const { return allowed_bytes == 0 && reader.is_full(); }
  };

  // Returns the write end. libuv's default child pipes are sockets, which a child cannot open as
  // /dev/stdout.
  uv_file open_pipe(const Reader& reader) {
    std::array<uv_file, 2> descriptors{};
    check_status(uv_pipe(descriptors.data(), UV_NONBLOCK_PIPE, 0), "create a pipe");
    Output& output = outputs.emplace_back();
    output.reader = reader;
    uv_pipe_init(poller.get_loop(), &output.pipe, 0);
    output.pipe.data = &output;
    check_status(uv_pipe_open(&output.pipe, descriptors[0]), "open a pipe");
    start_reading(output);
    return descriptors[1];
  }

  // A pipe pauses only after a read, so that one busy child cannot starve the others.
  static void start_reading(Output& output) {
    uv_read_start(
        output.get_stream(),
        [](uv_handle_t* handle, std::size_t /*suggested*/, uv_buf_t* buffer) {
          auto& read_buffer = from_loop(handle->loop).read_buffer;
          *buffer = uv_buf_init(read_buffer.data(), static_cast<unsigned>(read_buffer.size()));
        },
        [](uv_stream_t* stream, ssize_t count, const uv_buf_t* buffer) {
          auto& self = *static_cast<Output*>(stream->data);
          if (count == 0) return;
          const auto size = static_cast<std::size_t>(std::max<ssize_t>(count, 0));
          self.allowed_bytes -= std::min(self.allowed_bytes, size);
          if (!self.reader.receive({buffer->base, size}) || count < 0) {
            uv_close(self.get_handle(), nullptr);
          } else if (self.must_pause()) {
            uv_read_stop(stream);
            from_loop(stream->loop).paused_outputs.push_back(&self);
          }
        });
  }

  static State& from_loop(uv_loop_t* loop) { return *static_cast<State*>(loop->data); }

  static void handle_signal(uv_signal_t* handle, int signal_number) {
    State& state = from_loop(handle->loop);
    if (signal_number == ProcessTree::suspend_signal) return state.process_tree.suspend();
    state.stop_signals.push_back(signal_number);
  }

  void watch_signal(int signal_number) {
    if (std::ranges::contains(signal_handles, signal_number, &uv_signal_t::signum)) return;
    uv_signal_init(poller.get_loop(), &signal_handles.emplace_back());
    uv_signal_start(&signal_handles.back(), handle_signal, signal_number);
  }

  ProcessTree process_tree;
  // The loop's destructor finishes closing these handles, so they must outlive `poller`.
  std::deque<Child> children;
  std::deque<uv_signal_t> signal_handles;
  std::deque<Output> outputs;
  std::array<char, 65536> read_buffer{};
  Poller poller;
  std::vector<Output*> paused_outputs;
  std::vector<std::size_t> exited_indices;
  std::vector<int> stop_signals;
};

ProcessSupervisor::ProcessSupervisor(const std::function<void()>& cleanup)
    : state_(std::make_unique<State>(cleanup)) {
  state_->poller.get_loop()->data = state_.get();
  for (const int signal : ProcessTree::get_stop_signals()) state_->watch_signal(signal);
  if (ProcessTree::suspend_signal) state_->watch_signal(*ProcessTree::suspend_signal);
}

ProcessSupervisor::~ProcessSupervisor() {
  close_output();
  for (auto& child : state_->children) {
    uv_close(reinterpret_cast<uv_handle_t*>(&child.process), nullptr);
    if (child.input) uv_close(reinterpret_cast<uv_handle_t*>(&*child.input), nullptr);
  }
  for (auto& handle : state_->signal_handles)
    uv_close(reinterpret_cast<uv_handle_t*>(&handle), nullptr);
}

void ProcessSupervisor::spawn(const std::vector<std::string>& command, const Environment& overrides,
                              const StandardStreams& streams) {
  const auto& [input, readers] = streams;
  auto arguments = command;
  auto variables = build_environment(overrides);
  variables.push_back(state_->process_tree.get_marker());
  auto argument_pointers = make_pointer_array(arguments);
  auto variable_pointers = make_pointer_array(variables);
  std::array<uv_stdio_container_t, 3> stdio{};
  for (int fd = 0; fd < 3; ++fd) {
    stdio[fd].flags = fd == 0 && input == InputSource::null_device ? UV_IGNORE : UV_INHERIT_FD;
    stdio[fd].data.fd =
        fd != 0 && readers[fd - 1].receive ? state_->open_pipe(readers[fd - 1]) : fd;
  }

  uv_process_options_t options{};
  options.file = argument_pointers[0];
  options.args = argument_pointers.data();
  options.env = variable_pointers.data();
  options.flags = ProcessTree::spawn_flags;
  options.stdio_count = 3;
  options.stdio = stdio.data();
  options.exit_cb = [](uv_process_t* process, std::int64_t code, int signal) {
    auto& child = *static_cast<State::Child*>(process->data);
    State& state = State::from_loop(process->loop);
    child.exit = {code, signal};
    state.exited_indices.push_back(child.index);
    state.process_tree.handle_exit(*process, child.exit->has_failed());
  };

  State::Child& child = state_->children.emplace_back();
  child.index = state_->children.size() - 1;
  child.process.data = &child;
  if (input == InputSource::pipe) {
    uv_pipe_init(state_->poller.get_loop(), &child.input.emplace(), 0);
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the values are bit flags.
    stdio[0].flags = static_cast<uv_stdio_flags>(UV_CREATE_PIPE | UV_READABLE_PIPE);
    stdio[0].data.stream = reinterpret_cast<uv_stream_t*>(&*child.input);
  }
  const int status = uv_spawn(state_->poller.get_loop(), &child.process, &options);
  for (int fd = 1; fd < 3; ++fd) {
    if (readers[fd - 1].receive) call_blocking(uv_fs_close, stdio[fd].data.fd);
  }
  check_status(status, "run " + command[0]);
  state_->process_tree.adopt(child.process);
}

void ProcessSupervisor::write_input(std::size_t index, std::string bytes) {
  auto& input = state_->children[index].input;
  if (!input) return;
  auto* write = new State::InputWrite{.bytes = std::move(bytes)};
  write->request.data = write;
  const uv_write_cb free_write = [](uv_write_t* request, int /*status*/) {
    delete static_cast<State::InputWrite*>(request->data);
  };
  const uv_buf_t buffer =
      uv_buf_init(write->bytes.data(), static_cast<unsigned>(write->bytes.size()));
  const int status =
      uv_write(&write->request, reinterpret_cast<uv_stream_t*>(&*input), &buffer, 1, free_write);
  if (status < 0) free_write(&write->request, status);
}

void ProcessSupervisor::add_stop_signal(int signal) { state_->watch_signal(signal); }

void ProcessSupervisor::wait(Millis timeout) {
  std::erase_if(state_->paused_outputs, [](State::Output* output) {
    if (output->must_pause()) return false;
    State::start_reading(*output);
    return true;
  });
  state_->poller.wait(timeout);
  state_->process_tree.reap_orphans();
}

void ProcessSupervisor::wake() { state_->poller.wake(); }

const std::vector<std::size_t>& ProcessSupervisor::get_exited_indices() const {
  return state_->exited_indices;
}

std::optional<Exit> ProcessSupervisor::get_exit(std::size_t index) const {
  return state_->children[index].exit;
}

int ProcessSupervisor::get_process_id(std::size_t index) const {
  return state_->children[index].process.pid;
}

bool ProcessSupervisor::has_open_output() const {
  return std::ranges::any_of(state_->outputs, &State::Output::is_open);
}

void ProcessSupervisor::allow_output(std::size_t byte_count) {
  for (auto& output : state_->outputs) output.allowed_bytes = byte_count;
}

void ProcessSupervisor::close_output() {
  state_->paused_outputs.clear();
  for (auto& output : state_->outputs) {
    if (output.is_open()) uv_close(output.get_handle(), nullptr);
  }
}

bool ProcessSupervisor::has_descendants() const { return state_->process_tree.has_descendants(); }

const std::vector<int>& ProcessSupervisor::get_stop_signals() const { return state_->stop_signals; }

std::optional<int> ProcessSupervisor::get_stop_status() const {
  if (state_->stop_signals.empty()) return std::nullopt;
  return Exit{.signal = state_->stop_signals[0]}.get_status();
}

void ProcessSupervisor::request_stop(std::optional<int> signal) {
  state_->process_tree.request_stop(signal);
}

void ProcessSupervisor::kill() { state_->process_tree.kill(); }

void ProcessSupervisor::kill_child(std::size_t index) {
  if (State::Child& child = state_->children[index]; !child.exit)
    uv_process_kill(&child.process, SIGKILL);
}

}  // namespace unisono::os
