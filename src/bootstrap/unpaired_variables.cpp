#include "bootstrap/unpaired_variables.hpp"

#include "base/text.hpp"

namespace unisono {
namespace {

constexpr std::string_view global_rank_names =
    "RANK OMPI_COMM_WORLD_RANK MV2_COMM_WORLD_RANK MVP_COMM_WORLD_RANK PMI_RANK PMI_ID "
    "PALS_RANKID PMIX_RANK ALPS_APP_PE FLUX_TASK_RANK JSM_NAMESPACE_RANK HOROVOD_RANK";

// Indices of a process within its node, or of a node.
constexpr std::string_view partial_rank_names =
    "LOCAL_RANK GROUP_RANK NODE_RANK PET_NODE_RANK OMPI_COMM_WORLD_LOCAL_RANK "
    "MV2_COMM_WORLD_LOCAL_RANK MVP_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID PMI_LOCAL_RANK "
    "PALS_LOCAL_RANKID PALS_NODEID FLUX_TASK_LOCAL_ID JSM_NAMESPACE_LOCAL_RANK";

// Values above 1 show other ranks. LSF_PM_TASKID is here because it counts from 1.
constexpr std::string_view size_names =
    "WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE PET_NNODES OMPI_COMM_WORLD_SIZE "
    "OMPI_COMM_WORLD_LOCAL_SIZE MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_SIZE MVP_COMM_WORLD_SIZE "
    "MVP_COMM_WORLD_LOCAL_SIZE PMI_SIZE PMI_LOCAL_SIZE MPI_LOCALNRANKS PALS_LOCAL_SIZE "
    "FLUX_JOB_SIZE JSM_NAMESPACE_SIZE HOROVOD_SIZE LSF_PM_TASKID";

std::string find_variable_at_least(const Variables& variables, std::string_view names,
                                   int min_value) {
  for (const std::string_view name : split(names, " ")) {
    const std::string text = variables.get_string(std::string(name).c_str());
    // A range such as PET_NNODES=1:4 counts as its maximum.
    if (parse_integer(text.substr(text.find(':') + 1)) >= min_value) return std::string(name);
  }
  return {};
}

std::string find_any_rank_at_least(const Variables& variables, int min_value) {
  std::string name = find_variable_at_least(variables, global_rank_names, min_value);
  return !name.empty() ? name : find_variable_at_least(variables, partial_rank_names, min_value);
}

}  // namespace

std::string find_rank_variable(const Variables& variables) {
  return find_variable_at_least(variables, global_rank_names, 0);
}

std::string check_unpaired_variables(const Variables& variables) {
  if (variables.get_string("WORLD_SIZE") == "1") return {};
  std::string name = find_any_rank_at_least(variables, 1);
  if (name.empty()) name = find_variable_at_least(variables, size_names, 2);
  if (!name.empty()) {
    const bool has_rank = !find_rank_variable(variables).empty();
    throw_error(ErrorKind::invalid_argument,
                "{} is {}, so there are other ranks, but no variable gives {}; set {} on every "
                "rank, or WORLD_SIZE=1 to run this process alone",
                name, variables.get_string(name.c_str()),
                has_rank ? "the world size" : "this process's global rank",
                has_rank ? "WORLD_SIZE" : "RANK and WORLD_SIZE");
  }
  name = find_any_rank_at_least(variables, 0);
  if (name.empty()) return {};
  return format_text(
      "{} is 0 but WORLD_SIZE is not set, so this process is a world of one; set RANK and "
      "WORLD_SIZE on every rank, or WORLD_SIZE=1 to run it alone",
      name);
}

}  // namespace unisono
