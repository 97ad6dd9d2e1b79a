// Launcher detection, and the parsers for settings, node lists, URLs and interface lists.
#include "bootstrap/launcher_info.hpp"

#include <format>
#include <fstream>
#include <map>

#include "base/text.hpp"
#include "bootstrap/node_list.hpp"
#include "config/interface_filter.hpp"
#include "config/url.hpp"
#include "net/routes.hpp"
#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

using ::testing::StartsWith;

// Parses "A=1;B=2".
Variables parse_variables(const std::string& assignments) {
  std::map<std::string, std::string> values;
  for (const std::string_view entry : split(assignments, ";")) {
    values[std::string(entry.substr(0, entry.find('=')))] = entry.substr(entry.find('=') + 1);
  }
  return {[values](const char* name) {
    return values.contains(name) ? std::optional(values.at(name)) : std::nullopt;
  }};
}

std::string detect_launcher(const std::string& assignments) {
  const LauncherInfo info = LauncherInfo::detect(parse_variables(assignments));
  return format_text("{} {}/{} local={} {} job={} master={}", info.launcher, info.rank, info.size,
                     info.local_rank.value_or(-1), info.is_single_host ? "one-host" : "many",
                     info.job_id, info.master.to_string());
}

std::string get_detection_error(const std::string& assignments,
                                ErrorKind kind = ErrorKind::invalid_argument) {
  return expect_error_message(kind, [&] { detect_launcher(assignments); });
}

const std::string srun =
    "SLURM_JOB_ID=77;SLURM_STEP_ID=2;SLURM_PROCID=5;SLURM_STEP_NUM_TASKS=8;SLURM_NTASKS=64;SLURM_"
    "LOCALID=1;SLURM_STEP_NODELIST=gpu-a[008-010],b;";
const std::string torchrun =
    "TORCHELASTIC_RUN_ID=r;TORCHELASTIC_USE_AGENT_STORE=True;RANK=1;WORLD_SIZE=2;LOCAL_RANK=1;"
    "LOCAL_WORLD_SIZE=2;MASTER_ADDR=h;MASTER_PORT=29500;";

TEST(Launchers, AreRecognisedByTheirVariables) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "none 0/1 local=-1 many job= master=:0"},
      {"RANK= 3\r;WORLD_SIZE=4;MASTER_ADDR=[::1];MASTER_PORT=5",
       "environment 3/4 local=-1 many job= master=[::1]:5"},
      {torchrun, "torchrun 1/2 local=1 one-host job=r:29500 master=h:0"},
      {srun, "Slurm 5/8 local=1 many job=77.2 master=gpu-a008:0"},
      {srun + "MASTER_ADDR=10.0.0.1;MASTER_PORT=9",
       "Slurm 5/8 local=1 many job=77.2 master=10.0.0.1:9"},
      {"OMPI_COMM_WORLD_RANK=2;OMPI_COMM_WORLD_SIZE=4;OMPI_COMM_WORLD_LOCAL_RANK=0;OMPI_COMM_WORLD_"
       "LOCAL_SIZE=2;PMIX_NAMESPACE=n@1",
       "Open MPI 2/4 local=0 many job=n@1 master=:0"},
      {"MV2_COMM_WORLD_RANK=1;MV2_COMM_WORLD_SIZE=2;MV2_COMM_WORLD_LOCAL_RANK=1;MV2_COMM_WORLD_"
       "LOCAL_SIZE=2;MPIRUN_ID=9;PMI_ID=1",
       "MVAPICH 1/2 local=1 one-host job=9 master=:0"},
      {"PMI_RANK=1;PMI_SIZE=3;MPI_LOCALRANKID=1;MPI_LOCALNRANKS=3",
       "MPICH or Intel MPI 1/3 local=1 one-host job= master=:0"},
      {"PMI_RANK=0;PMI_SIZE=2;MPI_LOCALRANKID=0;MPI_LOCALNRANKS=1;I_MPI_HYDRA_UUID=u;PMI_FD=9",
       "MPICH or Intel MPI 0/2 local=0 many job=u master=:0"},
      {"PMI_RANK=1;PMI_SIZE=2;PMI_KVS=guid;PMI_HOST=localhost;MSMPI_LOCAL_ONLY=1",
       "MS-MPI 1/2 local=-1 one-host job=guid master=:0"},
      {"LSF_PM_TASKID=4;LSB_DJOB_NUMPROC=4;LSB_HOSTS=a a b b;LSB_JOBID=5",
       "LSF blaunch 3/4 local=-1 many job=5 master=a:0"},
      {"RANK=1;WORLD=2;INIT_METHOD=tcp://w0:4100;JOB_NAME=worker",
       "TonY 1/2 local=-1 many job= master=w0:4100"},
      {"PET_NODE_RANK=1;PET_NNODES=3;PET_MASTER_ADDR=t-0.t;PET_MASTER_PORT=29500;PET_NPROC_PER_"
       "NODE=auto",
       "Kubeflow 1/3 local=-1 many job= master=t-0.t:29500"},
      {"RANK=1;WORLD_SIZE=8;PET_NODE_RANK=1;PET_NNODES=2;PET_NPROC_PER_NODE=4;MASTER_ADDR=m;MASTER_"
       "PORT=23456",
       "Kubeflow 1/2 local=-1 many job= master=m:23456"},
      {"JOB_COMPLETION_INDEX=2;WORLD_SIZE=3;MASTER_ADDR=j-0.svc",
       "Kubernetes indexed Job 2/3 local=-1 many job= master=j-0.svc:0"},
      {R"(SM_HOSTS=["algo-1", "algo-2"];SM_CURRENT_HOST=algo-2;TRAINING_JOB_NAME=t)",
       "SageMaker 1/2 local=-1 many job=t master=algo-1:0"},
  };
  for (const auto& [assignments, expected] : cases)
    EXPECT_EQ(detect_launcher(assignments), expected);
}

TEST(Launchers, SkipTheLaunchNodeInTheJsrunRankFile) {
  const TemporaryDirectory directory;
  std::ofstream(directory.path / "ranks") << "batch1\r\nc1\r\nc2\r\n";
  EXPECT_EQ(detect_launcher("JSM_NAMESPACE_RANK=1;JSM_NAMESPACE_SIZE=2;JSM_NAMESPACE_LOCAL_RANK=0;"
                            "LSB_JOBID=4;LSB_DJOB_RANKFILE=" +
                            os::to_utf8(directory.path / "ranks")),
            "LSF jsrun 1/2 local=0 many job=4 master=c1:0");
}

TEST(Launchers, InnermostTakesPrecedence) {
  const std::string hydra = "PMI_RANK=0;PMI_SIZE=2;MPI_LOCALRANKID=0;";
  const std::string unisono_run = "UNISONO_LAUNCHER=127.0.0.1:9;UNISONO_RUN_ID=unisono-1;";
  for (const auto& [assignments, launcher] : std::vector<std::pair<std::string, std::string>>{
           {srun + torchrun, "torchrun 1/2"},
           {srun + hydra, "MPICH or Intel MPI 0/2"},
           {srun + "PMI_RANK=5;PMI_SIZE=8", "Slurm 5/8"},
           {hydra + torchrun + "PET_NODE_RANK=0;PET_NNODES=1", "torchrun 1/2"},
           {format_text("{}{}{}TORCHELASTIC_RUN_ID=unisono-1", srun, torchrun, unisono_run),
            "unisono run 1/2"},
           {unisono_run + torchrun, "torchrun 1/2"}}) {
    EXPECT_THAT(detect_launcher(assignments), StartsWith(launcher));
  }
}

TEST(Launchers, BatchScriptHasWorldSizeOne) {
  for (const char* step : {"", "-5", "4294967290"}) {
    EXPECT_THAT(detect_launcher(format_text("{}SLURM_STEP_ID={}", srun, step)),
                StartsWith("none 0/1"));
  }
  EXPECT_THAT(detect_launcher("LSB_JOBID=1;LSB_DJOB_NUMPROC=8;LSB_HOSTS=a b"),
              StartsWith("none 0/1"));
}

TEST(Launchers, ErrorNamesTheMissingOrInvalidVariable) {
  EXPECT_THAT(get_detection_error("RANK=0;WORLD=2;INIT_METHOD=tcp://a:1;JOB_NAME=ps",
                                  ErrorKind::not_a_member),
              HasSubstr("no member"));
  for (const auto& entry : std::vector<std::pair<std::string, std::string>>{
           {"RANK=2;WORLD_SIZE=2", "RANK is '2', but must be an integer from 0 to 1"},
           {"RANK=0;WORLD_SIZE=two", "WORLD_SIZE is 'two'"},
           {"JOB_COMPLETION_INDEX=1", "must set WORLD_SIZE"},
           {"PMI_ID=1;PMI_PORT=a:1;MPI_LOCALRANKID=1", "-pmi-port"},
           {"SM_HOSTS=algo-1;SM_CURRENT_HOST=algo-1", "SM_HOSTS is not a JSON list"}}) {
    EXPECT_THAT(get_detection_error(entry.first), HasSubstr(entry.second));
  }
}

TEST(Launchers, UnpairedRankOrSizeVariableIsRejected) {
  for (const std::string name :
       {"RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_RANK", "MVP_COMM_WORLD_LOCAL_RANK", "PET_NODE_RANK", "FLUX_TASK_RANK",
        "JSM_NAMESPACE_RANK", "LSF_PM_TASKID", "LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "PET_NNODES",
        "OMPI_COMM_WORLD_SIZE", "PALS_LOCAL_SIZE", "FLUX_JOB_SIZE"}) {
    EXPECT_THAT(get_detection_error(name + "=2"), HasSubstr(name + " is 2"));
  }
  EXPECT_THAT(
      get_detection_error("SLURM_STEP_ID=0;SLURM_PROCID=0;SLURM_STEP_NUM_TASKS=1;PMIX_RANK=1"),
      HasSubstr("PMIX_RANK is 1"));
  for (const char* assignments :
       {"PALS_RANKID=2;WORLD_SIZE=1", "LOCAL_RANK=-1", "PET_NNODES=1:1"}) {
    EXPECT_THAT(detect_launcher(assignments), StartsWith("none 0/1"));
  }
}

TEST(Launchers, WorldSizeCompletesALauncherThatGivesOnlyTheRank) {
  EXPECT_EQ(detect_launcher(
                "PALS_RANKID=1;PALS_LOCAL_RANKID=1;PALS_LOCAL_SIZE=2;PALS_APID=a;WORLD_SIZE=2"),
            "environment 1/2 local=1 one-host job=a master=:0");
  EXPECT_EQ(detect_launcher("PMIX_RANK=2;PMIX_NAMESPACE=n;WORLD_SIZE=3"),
            "environment 2/3 local=-1 many job=n master=:0");
  EXPECT_EQ(detect_launcher(
                "LSF_PM_TASKID=2;LSB_DJOB_NUMPROC=4;LSB_HOSTS=a a b b;LSB_JOBID=5;WORLD_SIZE=2"),
            "LSF blaunch 1/2 local=-1 many job=5 master=a:0");
}

TEST(Launchers, FluxTakesPrecedenceOverTheSlurmStepThatStartedIt) {
  const std::string flux =
      "FLUX_TASK_RANK=1;FLUX_JOB_SIZE=2;FLUX_TASK_LOCAL_ID=1;FLUX_JOB_NNODES=1;FLUX_JOB_ID=f";
  EXPECT_EQ(detect_launcher(srun + flux), "Flux 1/2 local=1 one-host job=f master=:0");
}

TEST(Settings, ErrorNamesTheInvalidVariable) {
  for (const std::string invalid :
       {"UNISONO_PORTS=9-3", "UNISONO_PORTS=70000", "UNISONO_ENCRYPT=maybe", "UNISONO_STREAMS=9",
        "UNISONO_ADDRESS=node-a", "UNISONO_STORE=/tmp/f"}) {
    EXPECT_THAT(expect_error_message(ErrorKind::invalid_argument,
                                     [&] { Settings::from_environment(parse_variables(invalid)); }),
                HasSubstr(invalid.substr(0, invalid.find('='))));
  }
  const auto settings =
      Settings::from_environment(parse_variables("UNISONO_PORTS=7 - 9;UNISONO_ENCRYPT=True"));
  EXPECT_EQ(settings.ports, (std::vector<std::uint16_t>{7, 8, 9}));
  EXPECT_EQ(settings.encryption, Encryption::all);
  EXPECT_EQ(Settings::from_environment(parse_variables("UNISONO_ENCRYPT=0")).encryption,
            Encryption::none);
  EXPECT_EQ(Settings::from_environment(parse_variables("UNISONO_ENCRYPT= ")).encryption,
            Encryption::remote);
}

TEST(NodeLists, ExpandRangesAndRejectMalformedInput) {
  using Names = std::vector<std::string>;
  EXPECT_EQ(expand_node_list("n[008-010,15],gpu3"), (Names{"n008", "n009", "n010", "n15", "gpu3"}));
  EXPECT_EQ(expand_node_list("r[1-2]-n[9-10].ib a-b\n"),
            (Names{"r1-n9.ib", "r1-n10.ib", "r2-n9.ib", "r2-n10.ib", "a-b"}));
  for (const char* invalid :
       {"", "n[1", "n1]", "n[]", "n[3-1]", "n[a]", "n[0-99999999999]", "a[1-999]b[1-999]"}) {
    EXPECT_THAT(
        expect_error_message(ErrorKind::invalid_argument, [&] { expand_node_list(invalid); }),
        HasSubstr("node list"));
  }
}

TEST(Urls, AcceptAllCommonFilePathForms) {
  for (const auto& [text, path] : std::vector<std::pair<std::string, std::string>>{
           {"file:///tmp/f", "/tmp/f"},
           {"FILE:/tmp/f?rank=0&world_size=2", "/tmp/f"},
           {"file://localhost/tmp/f", "/tmp/f"},
           {"file://./f", "./f"},
           {"file:///d:/tmp/f", "d:/tmp/f"},
           {"file://d:/tmp/f", "d:/tmp/f"},
           {R"(file://d:\tmp\f)", "d:/tmp/f"},
           {"file://////machine/share/f", "//machine/share/f"},
           {"file://///machine/share/f", "//machine/share/f"},
           {"file://machine/share/f", "//machine/share/f"},
           {R"(file://\\machine\share\f)", "//machine/share/f"},
           {" file:///my files/a%20b 100%\r\n", "/my files/a b 100%"},
           {"file:///a?rank=1#c", "/a#c"}}) {
    EXPECT_EQ(Url::parse(text).path, path) << text;
  }
}

TEST(Urls, ContainAddressRankAndSize) {
  EXPECT_EQ(Url::parse("tcp://[fd00::1]:29500").address, (os::Address{"fd00::1", 29500}));
  EXPECT_EQ(Url::parse("TCP://Node-A:1/?use_libuv=0").address, (os::Address{"Node-A", 1}));
  for (const char* text : {"env://?world_size=4&rank=3", "env:?rank=3&world_size=4&flag"}) {
    EXPECT_EQ(Url::parse(text).rank, 3);
    EXPECT_EQ(Url::parse(text).size, 4);
  }
  for (const char* invalid : {"node-a:1", "tcp://a", "tcp://a:99999", "tcp://::1:80", "tcp://:1",
                              "file://", "env://?rank=x"}) {
    expect_error(ErrorKind::invalid_argument, [&] { Url::parse(invalid); });
  }
}

TEST(Interfaces, AreSelectedByNamePrefixAddressSubnetOrExclusion) {
  const std::vector<os::Interface> interfaces{{"eth1", "10.0.0.5", 24},
                                              {"eth10", "10.0.1.5", 24},
                                              {"docker0", "172.17.0.1", 16},
                                              {"Wi-Fi", "fd00::5", 64}};
  for (const auto& [list, expected] : std::vector<std::pair<std::string, std::string>>{
           {"", "eth1 eth10 docker0 Wi-Fi "},
           {"eth", "eth1 eth10 "},
           {"eth1", "eth1 "},
           {"=eth", ""},
           {"absent, wi-fi", "Wi-Fi "},
           {"^docker,wi", "eth1 eth10 "},
           {"eth,^eth10", "eth1 "},
           {"10.0.1.5", "eth10 "},
           {"10.0.0.0/23,fd00::/8", "eth1 eth10 Wi-Fi "},
           {"^10.0.0.0/8", "docker0 Wi-Fi "}}) {
    std::string names;
    for (const auto& entry : select_interfaces(interfaces, list)) names += entry.name + " ";
    EXPECT_EQ(names, expected) << list;
  }
}

TEST(Routes, SkipLocalAddressesAndPreferTheSameSubnet) {
  const tcp::HostAddresses local{{"10.1.0.1", "172.17.0.1"},
                                 {{"ib0", "10.1.0.1", 24}, {"docker0", "172.17.0.1", 16}}};
  const tcp::HostAddresses remote{{"10.0.0.2", "10.1.0.2", "172.17.0.1"},
                                  {{"eth0", "10.0.0.2", 24},
                                   {"ib0", "10.1.0.2", 24},
                                   {"lo", "127.0.0.1", 8},
                                   {"docker0", "172.17.0.1", 16}}};
  const auto routes = tcp::find_routes(local, remote, 7);
  EXPECT_EQ(routes.addresses, (std::vector<os::Address>{{"10.1.0.2", 7}, {"10.0.0.2", 7}}));
  EXPECT_EQ(routes.race_count, 1U);
  EXPECT_EQ(tcp::find_routes(local, local, 7).addresses,
            (std::vector<os::Address>{{os::loopback, 7}}));
}

}  // namespace
}  // namespace unisono::testing
