#include "run/node_options.hpp"

#include <climits>

#include "base/text.hpp"
#include "config/url.hpp"

namespace unisono::cli {
namespace {

constexpr int max_timeout_seconds = 1'000'000;
// All launchers are known to have started, so a longer wait indicates a network problem.
constexpr int coordinated_join_timeout_seconds = 60;
constexpr std::uint16_t static_port = 29500;
constexpr std::uint16_t c10d_port = 29400;

}  // namespace

NodeOptions::NodeOptions(CLI::App& app, TorchrunSyntax& syntax) : syntax_(syntax) {
  syntax.share_option(app.add_option(
      "--nnodes", node_count_, "Number of hosts that run this command, or its range as MIN:MAX"));
  syntax.share_option(
      app.add_option("--node-rank", node_rank_,
                     "Index of this host. Default: 0 for the master, then in order of arrival"));
  app.add_option("--master", master_, "HOST:PORT on which node 0 listens. Requires --nnodes");
  app.add_option("--join-timeout", join_timeout_seconds_,
                 "Seconds to wait for the other hosts (default 1800, or 60 with --hosts)")
      ->check(CLI::Range(1, max_timeout_seconds));
  syntax.add_option("--master-addr", host_, "HOST of --master");
  syntax.add_option("--master-port", port_, "PORT of --master (default 29500)");
  syntax.add_option("--rdzv-endpoint", endpoint_, "Same as --master");
  syntax.add_option("--rdzv-backend", backend_, "static, or c10d, which ignores --node-rank");
  syntax.add_option("--rdzv-id", run_id_, "Value of TORCHELASTIC_RUN_ID, the same on all hosts");
  syntax.add_option("--rdzv-conf", configuration_, "KEY=VALUE,... such as last_call_timeout=5");
  syntax.add_flag("--standalone", is_standalone_, "Run on this host only; overrides --nnodes");
  syntax.add_option("--role", role_, "Value of ROLE_NAME");
  syntax.add_option("--local-addr", local_address_, "On node 0, the value of MASTER_ADDR");
}

NodeSpec NodeOptions::make_single_node_spec() const {
  if (run_id_.find_first_of("/\\") != std::string::npos)
    syntax_.reject_value("--rdzv-id", run_id_, "but must not contain a slash");
  return {.run_id = std::string(trim(run_id_)), .role = role_};
}

NodeSpec NodeOptions::make_coordinated_spec() const {
  for (const char* name : {"--nnodes", "--node-rank", "--master", "--master-addr",
                           "--rdzv-endpoint", "--rdzv-conf", "--standalone"}) {
    if (!syntax_.is_given(name)) continue;
    throw_error(ErrorKind::invalid_argument,
                "{} cannot be combined with --hosts or --hostfile, which start all nodes", name);
  }
  NodeSpec spec = make_single_node_spec();
  spec.master.port = port_.value_or(0);
  spec.timeout =
      std::chrono::seconds(join_timeout_seconds_.value_or(coordinated_join_timeout_seconds));
  spec.local_address = local_address_;
  return spec;
}

NodeSpec NodeOptions::make_spec(FailurePolicy& policy) const {
  NodeSpec spec = make_single_node_spec();
  if (is_standalone_) return spec;
  if (!backend_.empty() && backend_ != "static" && backend_ != "c10d") {
    syntax_.reject_value("--rdzv-backend", backend_,
                         "but the launchers have their own store; use c10d, with one of the job's "
                         "hosts as --rdzv-endpoint");
  }
  parse_node_count(spec);
  if (backend_ != "c10d" && node_rank_ != -1) {
    if (node_rank_ < 0 || node_rank_ >= spec.count) {
      throw_error(ErrorKind::invalid_argument, "{} is {}, but must be from 0 to {}",
                  syntax_.get_source("--node-rank"), node_rank_, spec.count - 1);
    }
    spec.rank = node_rank_;
  }
  // As in torchrun, a static rendezvous waits for MAX nodes.
  if (backend_ == "static" || spec.rank) spec.min_count.reset();
  if (spec.min_count && policy.min_ranks != 0) {
    throw_error(ErrorKind::invalid_argument,
                "--min-ranks cannot be combined with a range in --nnodes; use --max-restarts to "
                "continue with fewer nodes");
  }
  apply_configuration(spec, policy);
  if (join_timeout_seconds_) spec.timeout = std::chrono::seconds(*join_timeout_seconds_);
  resolve_master(spec);
  return spec;
}

void NodeOptions::parse_node_count(NodeSpec& spec) const {
  const std::string text = node_count_.value_or("1");
  const std::size_t colon = text.find(':');
  const auto min_count = parse_integer(text.substr(0, colon)).value_or(0);
  const auto max_count =
      colon == std::string::npos ? min_count : parse_integer(text.substr(colon + 1)).value_or(0);
  if (min_count < 1 || min_count > max_count || max_count > INT_MAX / max_ranks)
    syntax_.reject_value("--nnodes", text, "but must be a positive number, or a range MIN:MAX");
  spec.count = static_cast<int>(max_count);
  if (min_count < max_count) spec.min_count = static_cast<int>(min_count);
}

// As in torchrun, a key that the backend does not use is ignored.
void NodeOptions::apply_configuration(NodeSpec& spec, FailurePolicy& policy) const {
  const auto reject = [&](std::string_view reason) {
    syntax_.reject_value("--rdzv-conf", configuration_, reason);
  };
  std::map<std::string, std::string> values;
  for (const std::string_view entry : split(configuration_, ",")) {
    const auto parts = split(entry, "=");
    if (parts.size() < 2) reject("but must be KEY=VALUE,KEY=VALUE,...");
    values[std::string(parts[0])] = normalize(parts[1]);
  }
  const auto get_number = [&](const std::string& key) -> std::optional<std::int64_t> {
    if (!values.contains(key)) return std::nullopt;
    const auto number = parse_integer(values[key]).value_or(-1);
    if (number < 0) reject(format_text("but {} must be a whole number", key));
    return std::min<std::int64_t>(number, max_timeout_seconds);
  };
  for (const char* key : {"timeout", "join_timeout"}) {
    if (const auto seconds = get_number(key)) spec.timeout = std::chrono::seconds(*seconds);
  }
  if (const auto seconds = get_number("last_call_timeout"))
    spec.last_call_timeout = std::chrono::seconds(*seconds);
  const auto interval = get_number("keep_alive_interval");
  const auto attempt_count = get_number("keep_alive_max_attempt");
  const std::int64_t node_timeout_seconds =
      std::max(get_number("read_timeout").value_or(0),
               interval || attempt_count ? interval.value_or(5) * attempt_count.value_or(3) : 0);
  if (node_timeout_seconds > 0 && !syntax_.is_given("--node-timeout"))
    policy.node_timeout = std::chrono::seconds(node_timeout_seconds);
  if (values.contains("store_type") && values["store_type"] != "tcp")
    reject("but the launchers have only a TCP store; use a HOST:PORT as --rdzv-endpoint");
  if (values.contains("is_host") && backend_ == "c10d") {
    const auto is_any_of = [&](std::initializer_list<std::string_view> words) {
      return std::ranges::contains(words, values["is_host"]);
    };
    spec.may_host_store = !is_any_of({"0", "false", "f", "no", "n"});
    if (!spec.may_host_store) return;
    if (!is_any_of({"1", "true", "t", "yes", "y"})) reject("but is_host must be true or false");
    spec.rank = 0;
  }
}

void NodeOptions::resolve_master(NodeSpec& spec) const {
  const std::string name = !master_.empty()     ? "--master"
                           : !endpoint_.empty() ? "--rdzv-endpoint"
                                                : "--master-addr";
  std::string address = !master_.empty() ? master_ : !endpoint_.empty() ? endpoint_ : host_;
  if (spec.count == 1 && (node_count_ || address.empty())) return;
  if (address.empty()) {
    if (!spec.rank && !spec.min_count && !port_ && backend_.empty())
      throw_error(ErrorKind::invalid_argument, "--nnodes above 1 requires --master HOST:PORT");
    address = os::loopback;  // torchrun's default.
  }
  try {
    spec.master = parse_endpoint(address);
  } catch (const Error& error) {
    throw_error(ErrorKind::invalid_argument, "{} is '{}': {}", syntax_.get_source(name), address,
                error.what());
  }
  if (spec.count == 1) {
    // torchrun's users often pass the local host's address in a single-node job.
    if (master_.empty() && is_this_host(spec.master.host, Millis(5000))) return;
    syntax_.reject_value(name, address,
                         "but --nnodes is not set; pass the number of hosts, or --nnodes 1 to run "
                         "on this host alone");
  }
  if (spec.master.port == 0)
    spec.master.port = port_.value_or(backend_ == "c10d" ? c10d_port : static_port);
  // At a loopback address, the store listens on no other.
  if (!os::is_loopback(spec.master.host) && normalize(spec.master.host) != "localhost")
    spec.local_address = local_address_;
}

}  // namespace unisono::cli
