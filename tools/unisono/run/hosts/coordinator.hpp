// `unisono run --hosts`: starts an agent on each host, merges their output, and reports one result.
#pragma once

#include "run/run_options.hpp"

namespace unisono::cli {

/// `options` is the result of parsing `arguments`. Returns the exit status.
int run_coordinator(const RunOptions& options, ArgumentList arguments);

}  // namespace unisono::cli
