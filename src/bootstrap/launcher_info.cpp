#include "bootstrap/launcher_info.hpp"

#include <array>
#include <climits>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "bootstrap/node_list.hpp"
#include "bootstrap/unpaired_variables.hpp"
#include "config/url.hpp"
#include "os/system.hpp"

namespace unisono {
namespace {

using Kind = LauncherInfo::Kind;
using Detection = std::optional<LauncherInfo>;

/// A launcher's environment variables. Only `rank` and `size` are required.
struct VariableNames {
  const char* rank;
  const char* size;
  const char* local_rank = nullptr;
  const char* local_size = nullptr;
  const char* job_id = nullptr;
};

Detection read_ranks(const Variables& variables, const char* launcher, VariableNames names,
                     Kind kind = Kind::other, int first_rank = 0) {
  if (!variables.has(names.rank) || !variables.has(names.size)) return std::nullopt;
  LauncherInfo info{kind, launcher, format_text("{} and {} are set", names.rank, names.size)};
  info.size = *variables.get_integer(names.size, 1, INT_MAX - 1);
  info.rank =
      *variables.get_integer(names.rank, first_rank, info.size - 1 + first_rank) - first_rank;
  if (names.local_rank != nullptr)
    info.local_rank = variables.get_integer(names.local_rank, 0, INT_MAX);
  info.is_single_host = names.local_size != nullptr &&
                        variables.get_integer(names.local_size, 1, INT_MAX) == info.size;
  if (names.job_id != nullptr) info.job_id = variables.get_string(names.job_id);
  return info;
}

os::Address read_master(const Variables& variables, const char* host, const char* port) {
  auto master = variables.has(host) ? parse_endpoint(variables.get_string(host)) : os::Address();
  const int port_number = variables.get_integer(port, 0, 65535).value_or(master.port);
  master.port = static_cast<std::uint16_t>(port_number);
  return master;
}

constexpr VariableNames torch_names{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};

Detection detect_unisono_run(const Variables& variables) {
  if (!variables.has("UNISONO_LAUNCHER") || !variables.has("UNISONO_RUN_ID")) return std::nullopt;
  // A nested torchrun overwrites only its own variable.
  if (variables.get_string("TORCHELASTIC_RUN_ID") != variables.get_string("UNISONO_RUN_ID"))
    return std::nullopt;
  return read_ranks(variables, "unisono run", torch_names, Kind::unisono_run);
}

// Without a nested torchrun, a pod is one process, although WORLD_SIZE counts several per pod.
Detection detect_kubeflow(const Variables& variables) {
  if (variables.has("LOCAL_RANK")) return std::nullopt;
  auto info = read_ranks(variables, "Kubeflow", {"PET_NODE_RANK", "PET_NNODES"});
  if (info) info->master = read_master(variables, "PET_MASTER_ADDR", "PET_MASTER_PORT");
  return info;
}

Detection detect_torch_variables(const Variables& variables) {
  if (!variables.has("TORCHELASTIC_RUN_ID"))
    return read_ranks(variables, "environment", torch_names, Kind::environment);
  auto info = read_ranks(variables, "torchrun", torch_names, Kind::torchrun);
  if (!info) return info;
  // The restart count is omitted, since it can differ between nodes.
  info->job_id =
      variables.get_string("TORCHELASTIC_RUN_ID") + ":" + variables.get_string("MASTER_PORT");
  info->master = read_master(variables, "MASTER_ADDR", "MASTER_PORT");
  if (variables.is_true("TORCHELASTIC_USE_AGENT_STORE"))
    info->master.port = 0;  // torchrun's own store uses the port.
  return info;
}

Detection detect_tony(const Variables& variables) {
  if (!variables.has("INIT_METHOD") || !variables.has("WORLD")) return std::nullopt;
  if (normalize(variables.get_string("JOB_NAME")) == "ps") {
    throw_error(ErrorKind::not_a_member,
                "this is TonY's 'ps' task, which WORLD does not count, so it is no member of the "
                "group; PyTorch needs none, so set tony.ps.instances to 0");
  }
  auto info = read_ranks(variables, "TonY", {"RANK", "WORLD"});
  if (info) info->master = Url::parse(variables.get_string("INIT_METHOD")).address;
  return info;
}

Detection detect_open_mpi(const Variables& variables) {
  auto info = read_ranks(variables, "Open MPI",
                         {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                          "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"});
  // Version 4's job number has only 16 bits that vary. Its transport key is random.
  for (const char* name :
       {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"}) {
    if (info) info->job_id += variables.get_string(name);
  }
  return info;
}

Detection detect_mvapich(const Variables& variables) {
  return read_ranks(variables, "MVAPICH",
                    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
                     "MV2_COMM_WORLD_LOCAL_SIZE", "MPIRUN_ID"});
}

// MPICH's Hydra sets no variable with a job ID, but answers this query on its PMI socket without
// then requiring the process to call MPI_Finalize.
std::string query_hydra_job_id(const Variables& variables) {
  // Intel's Hydra would require it, and kill the job when the process exits.
  if (variables.has("I_MPI_HYDRA_UUID")) return variables.get_string("I_MPI_HYDRA_UUID");
  const auto socket = variables.get_integer("PMI_FD", 0, INT_MAX);
  const auto reply = socket ? os::query_inherited_socket(*socket, "cmd=get_my_kvsname\n") : "";
  for (const std::string_view field : split(reply, " \n")) {
    if (field.starts_with("kvsname=")) return std::string(field);
  }
  return {};
}

Detection detect_hydra(const Variables& variables) {
  if (!variables.has("MPI_LOCALRANKID")) return std::nullopt;
  auto info = read_ranks(variables, "MPICH or Intel MPI",
                         {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"});
  if (!info && variables.has("PMI_ID"))
    throw_error(ErrorKind::invalid_argument, "PMI_SIZE is not set; run mpiexec without -pmi-port");
  if (info) info->job_id = query_hydra_job_id(variables);
  return info;
}

Detection detect_ms_mpi(const Variables& variables) {
  if (!variables.has("PMI_KVS")) return std::nullopt;
  auto info = read_ranks(variables, "MS-MPI",
                         {.rank = "PMI_RANK", .size = "PMI_SIZE", .job_id = "PMI_KVS"});
  if (info) info->is_single_host = variables.is_true("MSMPI_LOCAL_ONLY");
  return info;
}

// Flux also sets PMI_RANK and PMI_SIZE, and inherits Slurm's variables if srun started it.
Detection detect_flux(const Variables& variables) {
  auto info =
      read_ranks(variables, "Flux",
                 {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", nullptr, "FLUX_JOB_ID"});
  if (info) info->is_single_host = variables.get_string("FLUX_JOB_NNODES") == "1";
  return info;
}

// Under `srun --pty bash`, the shells of all tasks but the first read /dev/null and exit. The
// variables are those of `srun --pty python train.py`, so only the task's command line differs.
bool is_interactive_slurm_shell(const Variables& variables) {
  const auto task_pid = parse_integer(variables.get_string("SLURM_TASK_PID"));
  if (!variables.has("SLURM_PTY_PORT") || !task_pid) return false;
  std::ifstream command_line(format_text("/proc/{}/cmdline", *task_pid));
  std::string program;
  std::getline(command_line, program, '\0');
  for (std::string argument; std::getline(command_line, argument, '\0');) {
    if (!argument.starts_with('-')) return false;  // A script, or the operand of -c.
  }
  constexpr std::array shells{"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"};
  return std::ranges::count(shells, program.substr(program.find_last_of("/-") + 1)) != 0;
}

// A batch script or salloc's shell also has a rank, but its step ID is missing or reserved.
Detection detect_slurm(const Variables& variables) {
  const auto step = parse_integer(variables.get_string("SLURM_STEP_ID"));
  if (!step || *step < 0 || *step >= 0xfffffff0) return std::nullopt;
  auto info = read_ranks(variables, "Slurm",
                         {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}, Kind::slurm);
  if (!info || (info->size > 1 && is_interactive_slurm_shell(variables))) return std::nullopt;
  if (variables.has("SLURM_PTY_PORT")) {
    info->timeout_hint =
        "In a shell from `srun --pty`, the step's other tasks do not run this program; start it "
        "with `srun --overlap`, or set RANK=0 and WORLD_SIZE=1";
  }
  info->job_id = format_text("{}.{}", variables.get_string("SLURM_JOB_ID"), *step);
  if (variables.has("SLURM_STEP_NODELIST")) {
    const auto nodes = expand_node_list(variables.get_string("SLURM_STEP_NODELIST"));
    info->is_single_host = nodes.size() == 1;
    info->master.host = nodes[0];
  }
  return info;
}

Detection detect_other_pmi(const Variables& variables) {
  return read_ranks(variables, "PMI",
                    {.rank = "PMI_RANK", .size = "PMI_SIZE", .job_id = "PMI_JOBID"});
}

Detection detect_lsf(const Variables& variables) {
  std::vector<std::string> hosts;
  auto info = read_ranks(variables, "LSF jsrun",
                         {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"});
  if (info) {
    std::ifstream file(os::to_path(variables.get_string("LSB_DJOB_RANKFILE")));
    for (std::string host; file >> host;) hosts.push_back(host);
    if (!hosts.empty()) hosts.erase(hosts.begin());  // The launch node.
  } else {
    // LSB_DJOB_NUMPROC counts slots. No variable counts the tasks of `blaunch -z` or `-u`.
    const bool has_size = variables.has("WORLD_SIZE");
    if (variables.get_string("WORLD_SIZE") == "1") return std::nullopt;
    info = read_ranks(variables, "LSF blaunch",
                      {"LSF_PM_TASKID", has_size ? "WORLD_SIZE" : "LSB_DJOB_NUMPROC"}, Kind::other,
                      /*first_rank=*/1);
    if (info && !has_size) {
      info->timeout_hint =
          "The world size is LSB_DJOB_NUMPROC, the number of slots; with `blaunch -z` or `-u`, set "
          "WORLD_SIZE to the number of tasks";
    }
    const std::string list = variables.get_string("LSB_HOSTS");
    for (const std::string_view host : split(list, " ")) hosts.emplace_back(host);
  }
  if (!info) return info;
  info->job_id = variables.get_string("LSB_JOBID") + variables.get_string("LSB_JOBINDEX");
  if (hosts.empty()) return info;
  info->master.host = hosts[0];
  info->is_single_host = std::ranges::count(hosts, hosts[0]) == std::ssize(hosts);
  return info;
}

Detection detect_sagemaker(const Variables& variables) {
  if (!variables.has("SM_HOSTS") || !variables.has("SM_CURRENT_HOST")) return std::nullopt;
  const auto hosts = nlohmann::json::parse(variables.get_string("SM_HOSTS"), nullptr, false);
  const auto entry = std::find(hosts.begin(), hosts.end(), variables.get_string("SM_CURRENT_HOST"));
  if (!hosts.is_array() || entry == hosts.end() || !hosts[0].is_string()) {
    throw_error(ErrorKind::invalid_argument,
                "SM_HOSTS is not a JSON list that contains SM_CURRENT_HOST");
  }
  return LauncherInfo{.kind = Kind::other,
                      .launcher = "SageMaker",
                      .reason = "SM_HOSTS and SM_CURRENT_HOST are set",
                      .rank = static_cast<int>(entry - hosts.begin()),
                      .size = static_cast<int>(hosts.size()),
                      .job_id = variables.get_string("TRAINING_JOB_NAME"),
                      .master = {hosts[0].get<std::string>()}};
}

Detection detect_indexed_job(const Variables& variables) {
  if (!variables.has("JOB_COMPLETION_INDEX") || variables.get_string("WORLD_SIZE") == "1")
    return std::nullopt;
  auto info =
      read_ranks(variables, "Kubernetes indexed Job", {"JOB_COMPLETION_INDEX", "WORLD_SIZE"});
  if (!info) {
    throw_error(
        ErrorKind::invalid_argument,
        "this is a pod of an indexed Job, whose manifest must set WORLD_SIZE to the number of pods "
        "and MASTER_ADDR to the name of pod 0, or WORLD_SIZE to 1 if the pods are independent");
  }
  return info;
}

// PALS and PMIx put no world size in the environment, so the user must set WORLD_SIZE.
Detection detect_rank_with_world_size(const Variables& variables) {
  const std::string rank_name = find_rank_variable(variables);
  if (rank_name.empty() || variables.get_string("WORLD_SIZE") == "1") return std::nullopt;
  auto info = read_ranks(variables, "environment",
                         {rank_name.c_str(), "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"},
                         Kind::environment);
  if (info)
    info->job_id = variables.get_string("PALS_APID") + variables.get_string("PMIX_NAMESPACE");
  return info;
}

constexpr std::array detectors{detect_unisono_run, detect_kubeflow,    detect_torch_variables,
                               detect_tony,        detect_open_mpi,    detect_mvapich,
                               detect_hydra,       detect_ms_mpi,      detect_flux,
                               detect_slurm,       detect_other_pmi,   detect_lsf,
                               detect_sagemaker,   detect_indexed_job, detect_rank_with_world_size};

// A script that copies SLURM_PROCID into RANK still belongs to that Slurm step.
std::string get_world_id(const LauncherInfo& info, const Variables& variables) {
  if (!info.job_id.empty() || info.kind != Kind::environment) return info.job_id;
  const bool matches_step =
      parse_integer(variables.get_string("SLURM_PROCID")) == info.rank &&
      parse_integer(variables.get_string("SLURM_STEP_NUM_TASKS")) == info.size;
  const Detection step = matches_step ? detect_slurm(variables) : std::nullopt;
  return step ? step->job_id : "";
}

}  // namespace

LauncherInfo LauncherInfo::detect(const Variables& variables, bool is_size_known) {
  LauncherInfo info;
  for (const auto detector : detectors) {
    if (info.kind == Kind::none) info = detector(variables).value_or(info);
  }
  if (info.kind == Kind::none && variables.has("SLURM_JOB_ID"))
    info.reason = "Slurm has started one process; srun would start several";
  // A Slurm step of one task may contain an unknown launcher.
  if (!is_size_known && info.size == 1 && (info.kind == Kind::none || info.kind == Kind::slurm)) {
    std::string warning = check_unpaired_variables(variables);
    if (info.kind == Kind::none && is_interactive_slurm_shell(variables)) {
      warning =
          "this process is a world of one, since only the first task of `srun --pty` runs the "
          "shell's commands; use `srun --overlap` or `unisono run` to start several ranks";
    }
    if (info.kind == Kind::none) info.warning = std::move(warning);
  }
  info.world_id = get_world_id(info, variables);
  // Launchers with their own port variable have already set `master`.
  if (info.kind != Kind::torchrun && info.master.port == 0) {
    const os::Address master = read_master(variables, "MASTER_ADDR", "MASTER_PORT");
    if (!master.host.empty()) info.master.host = master.host;
    info.master.port = master.port;
  }
  return info;
}

}  // namespace unisono
