#include "os/process/signals.hpp"

#include <uv.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <ranges>

namespace unisono::os {
namespace {

struct NamedSignal {
  std::string_view name;
  int number = 0;  // 0 if this system lacks the signal.
};

#ifdef _WIN32
#define UNISONO_POSIX_SIGNAL(name) \
  NamedSignal { #name }
#else
#define UNISONO_POSIX_SIGNAL(name) \
  NamedSignal { #name, name }
#endif

constexpr std::array named_signals{NamedSignal{"SIGTERM", SIGTERM}, NamedSignal{"SIGINT", SIGINT},
                                   UNISONO_POSIX_SIGNAL(SIGHUP),    UNISONO_POSIX_SIGNAL(SIGQUIT),
                                   UNISONO_POSIX_SIGNAL(SIGUSR1),   UNISONO_POSIX_SIGNAL(SIGUSR2),
                                   UNISONO_POSIX_SIGNAL(SIGALRM),   UNISONO_POSIX_SIGNAL(SIGXCPU)};

#undef UNISONO_POSIX_SIGNAL

}  // namespace

std::vector<std::string_view> list_signal_names() {
  return std::ranges::to<std::vector>(std::views::transform(named_signals, &NamedSignal::name));
}

std::optional<int> find_signal(std::string_view name) {
  const auto entry = std::ranges::find(named_signals, name, &NamedSignal::name);
  if (entry == named_signals.end() || entry->number == 0) return std::nullopt;
  return entry->number;
}

std::string_view get_signal_name(int signal) {
  const auto entry = std::ranges::find(named_signals, signal, &NamedSignal::number);
  return entry == named_signals.end() ? "SIGTERM" : entry->name;
}

void signal_this_process(std::string_view name) {
  uv_kill(uv_os_getpid(), find_signal(name).value_or(SIGTERM));
}

}  // namespace unisono::os
