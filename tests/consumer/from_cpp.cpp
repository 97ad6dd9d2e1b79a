// Exceptions and callbacks cross the library's boundary.
#include <future>
#include <iostream>
#include <unisono/unisono.hpp>
#include <vector>

int main() {
  const auto rendezvous = unisono::Rendezvous::join();
  unisono::Group group(*rendezvous.store, rendezvous.rank, rendezvous.size);
  std::vector<int> values{group.rank() + 1, 10};
  std::promise<void> finished;
  group.all_reduce(values, {}, unisono::async).then([&](const auto&) { finished.set_value(); });
  finished.get_future().wait();
  try {
    group.broadcast(values, group.size());
  } catch (const unisono::Error& error) {
    std::cout << values[0] << ' ' << values[1] << ' ' << error.operation() << '\n';
  }
}
