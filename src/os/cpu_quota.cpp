#include "os/cpu_quota.hpp"

#include <uv.h>

#include <algorithm>

#include "base/text.hpp"
#include "os/system.hpp"
#include "unisono/cpu.hpp"

namespace unisono::os {
namespace {

bool has_cpu_controller(std::string_view controllers) {
  return std::ranges::contains(split(controllers, ","), std::string_view("cpu"));
}

// `cgroups` has lines of "id:controllers:path". Returns nullopt if the hierarchy is missing.
std::optional<std::string_view> find_cgroup_path(std::string_view cgroups, bool is_v2) {
  for (std::string_view line : split(cgroups, "\n")) {
    line.remove_prefix(line.find(':') + 1);
    const std::string_view controllers = line.substr(0, line.find(':'));
    if (is_v2 ? controllers.empty() : has_cpu_controller(controllers))
      return line.substr(line.find(':') + 1);
  }
  return std::nullopt;
}

// mountinfo writes a space or a backslash as a backslash and three octal digits.
std::filesystem::path decode_mount_path(std::string_view field) {
  std::string path;
  for (std::size_t index = 0; index < field.size(); ++index) {
    int code = static_cast<unsigned char>(field[index]);
    if (code == '\\' && index + 3 < field.size()) {
      code = 0;
      for (int digit = 0; digit < 3; ++digit) code = 8 * code + (field[++index] - '0');
    }
    path += static_cast<char>(code);
  }
  return to_path(path);
}

void append_quota(const std::filesystem::path& directory, bool is_v2,
                  std::vector<CpuQuota>& quotas) {
  const std::string text = is_v2 ? read_system_file(directory / "cpu.max")
                                 : read_system_file(directory / "cpu.cfs_quota_us") + " " +
                                       read_system_file(directory / "cpu.cfs_period_us");
  const auto fields = split(text, " \n");
  if (fields.size() != 2) return;
  const auto quota_us = parse_integer(fields[0]).value_or(-1);  // Unlimited is "max" or -1.
  const auto period_us = parse_integer(fields[1]).value_or(-1);
  if (quota_us <= 0 || period_us <= 0) return;
  uv_fs_t request{};
  uv_fs_stat(nullptr, &request, to_utf8(directory).c_str(), nullptr);
  quotas.push_back({request.statbuf.st_ino, quota_us * 1000 / period_us});
  uv_fs_req_cleanup(&request);
}

}  // namespace

std::vector<CpuQuota> read_cpu_quotas(const std::filesystem::path& root) {
  const std::string cgroups = read_system_file(root / "proc/self/cgroup");
  const std::string mounts = read_system_file(root / "proc/self/mountinfo");
  std::vector<CpuQuota> quotas;
  for (const std::string_view line : split(mounts, "\n")) {
    // "id parent device mount_root mount_point options [tags] - type source super_options"
    const auto fields = split(line, " ");
    if (fields.size() < 10) continue;
    const std::string_view type = fields[fields.size() - 3];
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && (type != "cgroup" || !has_cpu_controller(fields.back()))) continue;
    const auto cgroup = find_cgroup_path(cgroups, is_v2);
    if (!cgroup) continue;
    const auto relative = to_path(*cgroup).lexically_relative(decode_mount_path(fields[3]));
    if (relative.empty() || *relative.begin() == "..") continue;  // Outside this mount.
    auto directory = root / decode_mount_path(fields[4]).relative_path();
    append_quota(directory, is_v2, quotas);
    for (const auto& component : relative) {
      if (component != ".") append_quota(directory /= component, is_v2, quotas);
    }
  }
  return quotas;
}

int get_usable_core_count() {
  std::int64_t core_count = std::ssize(list_usable_cores());
  for (const CpuQuota& quota : read_cpu_quotas())
    core_count = std::min(core_count, quota.millicores / 1000);
  return static_cast<int>(std::max<std::int64_t>(core_count, 1));
}

}  // namespace unisono::os

int unisono::get_usable_core_count() { return os::get_usable_core_count(); }
