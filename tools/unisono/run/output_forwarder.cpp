#include "run/output_forwarder.hpp"

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"
#include "os/system.hpp"

#include "base/text.hpp"

namespace unisono::cli {
namespace {

// Long enough for the rest of a line to arrive, and too short for a user to notice.
constexpr Millis prompt_delay{100};
// Bounds the memory for output that has no line terminators.
constexpr std::size_t max_line_bytes = 16 * MiB;
constexpr std::size_t max_deferred_bytes = 1 * MiB;

}  // namespace

OutputForwarder::Destination::Destination(int descriptor, const Console& console,
                                          os::ProcessSupervisor& event_loop)
    : write(descriptor == os::standard_output && console.write_output
                ? console.write_output
                : [descriptor](std::string_view bytes) { os::write_all(descriptor, bytes); }),
      is_terminal(console.is_terminal[descriptor]),
      writer(event_loop) {}

// On a terminal, an interrupted line is rewritten from its beginning when it continues.
void OutputForwarder::Destination::break_line() {
  if (std::exchange(is_mid_line, false)) text += '\n';
  text += std::exchange(deferred_lines, {});
  if (Stream* stream = std::exchange(line_owner, nullptr)) {
    if (!is_terminal) stream->line.erase(0, stream->written_bytes);
    stream->written_bytes = 0;
    stream->last_received_at = Instant::max();
  }
}

void OutputForwarder::Destination::submit_text() {
  const std::size_t byte_count = text.size();
  if (byte_count == 0) return;
  writer.post_task([write_bytes = write, bytes = std::exchange(text, {})] { write_bytes(bytes); },
                   byte_count);
}

OutputForwarder::OutputForwarder(const Console& console, os::ProcessSupervisor& event_loop)
    : is_interactive_(console.is_terminal[0]), log_writer_(event_loop) {
  destinations_.emplace_back(os::standard_output, console, event_loop);
  if (console.write_output || !os::is_same_file(os::standard_output, os::standard_error))
    destinations_.emplace_back(os::standard_error, console, event_loop);
}

void OutputForwarder::set_routes(const std::vector<StreamRoute>& routes) {
  std::deque<Stream> streams;
  for (const StreamRoute& route : routes) {
    Destination& destination =
        streams.size() % 2 == 0 ? destinations_.front() : destinations_.back();
    Stream& stream = streams.emplace_back(&destination, route);
    if (!route.log_path.empty()) stream.log = open_log(route.log_path);
    if (!route.filters.empty()) {
      stream.filter = std::make_shared<LineFilter>(open_log(route.filtered_log_path), route.filters,
                                                   route.prefix);
    }
  }
  streams_ = std::move(streams);
}

// A file that an earlier attempt has written is continued.
std::shared_ptr<LogFile> OutputForwarder::open_log(const std::filesystem::path& path) {
  const auto [entry, is_new] = logs_.try_emplace(path);
  auto log = entry->second.lock();
  if (log) return log;
  entry->second = log = std::make_shared<LogFile>(path);
  log_writer_.post_task([log, truncates = is_new] { log->open(truncates); });
  return log;
}

os::Reader OutputForwarder::make_reader(std::size_t process_index, int descriptor) {
  Stream& stream = streams_[(2 * process_index) + (descriptor == os::standard_output ? 0 : 1)];
  if (stream.route.is_inherited) return {};
  return {[this, &stream](std::string_view bytes) { return handle_output(stream, bytes); },
          [this, &stream] {
            return (stream.route.is_displayed && stream.destination->writer.is_full()) ||
                   log_writer_.is_full();
          }};
}

// Python line-buffers a terminal, but would block-buffer any other stream.
os::StandardStreams OutputForwarder::make_streams(int local_rank, os::Environment& variables) {
  const auto index = static_cast<std::size_t>(local_rank);
  const bool is_inherited = streams_[2 * index].route.is_inherited;
  const bool is_terminal = destinations_.front().is_terminal;
  if (!is_inherited || !is_terminal) variables["PYTHONUNBUFFERED"] = "1";
  // On Windows, Python's default code page for a pipe lacks most characters that a console shows.
  if (!is_inherited && is_terminal && !os::get_environment_variable("PYTHONIOENCODING"))
    variables["PYTHONIOENCODING"] = "utf-8";
  return {local_rank == 0 ? os::InputSource::inherited : os::InputSource::null_device,
          {make_reader(index, os::standard_output), make_reader(index, os::standard_error)}};
}

// A line ends at "\n" or, as in a progress bar, at a "\r" that is followed by another character.
bool OutputForwarder::handle_output(Stream& stream, std::string_view bytes) {
  Destination& destination = *stream.destination;
  if (bytes.empty() && destination.line_owner == &stream) flush_stream(stream);
  if (stream.log) {
    log_writer_.post_task(
        [log = stream.log, filter = stream.filter, data = std::string(bytes)] {
          log->write(data);
          if (filter) filter->write(data);
        },
        bytes.size());
  }
  if (!stream.route.is_displayed) return true;
  while (!bytes.empty()) {
    if (stream.line.ends_with('\r') && bytes[0] != '\n') end_line(stream);
    const std::size_t length = std::min(bytes.find_first_of("\r\n"), bytes.size() - 1) + 1;
    stream.line += bytes.substr(0, length);
    bytes.remove_prefix(length);
    if (stream.line.ends_with('\n') || stream.line.size() >= max_line_bytes) end_line(stream);
  }
  stream.last_received_at = Clock::now();
  destination.submit_text();
  return !destination.writer.get_error();
}

// Outside a terminal, a complete line waits for another stream's incomplete one, so that no newline
// has to be inserted.
void OutputForwarder::end_line(Stream& stream) {
  Destination& destination = *stream.destination;
  const bool is_complete =
      stream.line.ends_with('\n') || (!destination.is_terminal && stream.line.ends_with('\r'));
  if (is_complete && !destination.is_terminal && destination.line_owner != nullptr &&
      destination.line_owner != &stream && destination.deferred_lines.size() < max_deferred_bytes) {
    destination.deferred_lines.append(stream.route.prefix).append(stream.line);
  } else {
    write_partial_line(stream);
    if (is_complete) {
      destination.is_mid_line = false;
      destination.line_owner = nullptr;
      destination.break_line();
    }
  }
  stream.line.clear();
  stream.written_bytes = 0;
}

// Appends the unwritten part of the stream's line to the destination's text.
void OutputForwarder::write_partial_line(Stream& stream) {
  Destination& destination = *stream.destination;
  const bool is_continuation = destination.line_owner == &stream;
  if (!is_continuation) destination.break_line();
  // A terminal redraws a progress bar's prefix after each "\r".
  if (!is_continuation || (destination.is_terminal && stream.written_bytes == 0))
    destination.text += stream.route.prefix;
  destination.text.append(stream.line, stream.written_bytes);
  stream.written_bytes = stream.line.size();
  destination.is_mid_line = true;
  destination.line_owner = &stream;
}

// Writes the last line of a stream that has ended.
void OutputForwarder::flush_stream(Stream& stream) {
  Destination& destination = *stream.destination;
  if (!stream.line.empty()) end_line(stream);
  if (destination.line_owner == &stream) {
    destination.line_owner = nullptr;
    if (!destination.deferred_lines.empty()) destination.break_line();
  }
  destination.submit_text();
}

Instant OutputForwarder::flush_prompt() {
  Instant next_deadline = Instant::max();
  if (streams_.empty()) return next_deadline;
  for (Stream* stream : {&streams_[0], &streams_[1]}) {
    Destination& destination = *stream->destination;
    const bool is_available = destination.line_owner == nullptr || destination.line_owner == stream;
    if (!(destination.is_terminal || (is_interactive_ && is_available)) ||
        stream->written_bytes == stream->line.size() || stream->last_received_at == Instant::max())
      continue;
    if (const Instant due_at = stream->last_received_at + prompt_delay; Clock::now() < due_at) {
      next_deadline = std::min(next_deadline, due_at);
    } else {
      write_partial_line(*stream);
      destination.submit_text();
    }
  }
  return next_deadline;
}

void OutputForwarder::flush() {
  for (const Destination& destination : destinations_) {
    if (destination.line_owner != nullptr) flush_stream(*destination.line_owner);
  }
  for (Stream& stream : streams_) flush_stream(stream);
}

void OutputForwarder::print_message(std::string_view text, std::optional<Color> color) {
  Destination& destination = destinations_.back();
  destination.break_line();
  destination.text += format_text(
      "unisono: {}\n", color ? apply_color(text, *color, os::standard_error) : std::string(text));
  destination.submit_text();
}

bool OutputForwarder::is_drained() const {
  return log_writer_.get_task_count() == 0 &&
         std::ranges::all_of(destinations_, [](const Destination& destination) {
           return destination.writer.get_task_count() == 0;
         });
}

std::optional<std::string> OutputForwarder::get_error() const {
  for (const Destination& destination : destinations_) {
    if (auto error = destination.writer.get_error()) return error;
  }
  return log_writer_.get_error();
}

}  // namespace unisono::cli
