#pragma once

#include <uv.h>

#include <optional>

namespace unisono::os {

/// Without a loop and a callback, libuv's file functions are synchronous.
template <class Call, class... Args>
int call_blocking(Call call, Args... args) {
  uv_fs_t request;
  const int result = call(nullptr, &request, args..., nullptr);
  uv_fs_req_cleanup(&request);
  return result;
}

inline std::optional<uv_stat_t> get_file_status(int file) {
  uv_fs_t request;
  std::optional<uv_stat_t> status;
  if (uv_fs_fstat(nullptr, &request, file, nullptr) == 0) status = request.statbuf;
  uv_fs_req_cleanup(&request);
  return status;
}

}  // namespace unisono::os
