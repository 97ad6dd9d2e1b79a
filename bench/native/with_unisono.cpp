#include "bench/bench_case.hpp"
#include "timer.hpp"

int main(int /*count*/, char** arguments) {
  unisono::Group group = unisono::Group::from_environment();
  unisono::cli::GroupBackend backend(group);
  return serve_requests(backend, arguments[1]);
}
