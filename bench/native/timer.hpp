// The timing program, to which each library's main() passes its backend.
#pragma once

#include "bench/bench_cell.hpp"

namespace unisono::cli {

/// Serves requests until "end" or EOF, and returns the exit status.
///
/// Each rank reads the pipe `pipe_directory`/RANK, so that an idle job blocks while another is
/// timed. A request is a line such as "all_reduce:float16:cold 4096 0.02": the operation with any
/// of a type, `average`, `shared` and `cold`; the bytes; and the seconds to spend. Rank 0 prints
/// "time MICROSECONDS", or "skip REASON" for an unsupported request.
int serve_requests(BenchBackend& backend, const char* pipe_directory);

}  // namespace unisono::cli
