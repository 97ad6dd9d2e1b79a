// Windows cannot open, replace or remove a file while a conflicting handle is open.
#include "os/private_file.hpp"

#include <array>
#include <atomic>

#include "support/ranks.hpp"

namespace unisono::testing {
namespace {

TEST(PrivateFiles, ConcurrentCreatorsReadTheSameContents) {
  const TemporaryDirectory directory;
  constexpr int file_count = 100;
  std::array<std::vector<std::string>, 4> contents;
  run_threads(std::ssize(contents), [&](int thread) {
    for (int i = 0; i < file_count; ++i) {
      const auto path = directory.path / std::to_string(i);
      os::write_private_file(path, std::to_string(thread), os::IfExists::keep);
      contents[thread].push_back(os::read_private_file(path).value_or("unreadable"));
    }
  });
  EXPECT_THAT(contents[0], ::testing::Each(::testing::SizeIs(1)));
  EXPECT_THAT(contents, ::testing::Each(contents[0]));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory.path), {}), file_count);
}

TEST(PrivateFiles, CanBeReplacedDuringConcurrentReads) {
  const TemporaryDirectory directory;
  const auto path = directory.path / "file";
  std::atomic<bool> is_done{false};
  run_threads(3, [&](int thread) {
    while (thread != 0 && !is_done) {
      if (const auto text = os::read_private_file(path)) {
        EXPECT_EQ(text->size(), 3U);
      }
      std::this_thread::sleep_for(1ms);
    }
    for (int i = 100; thread == 0 && i < 400; ++i) {
      EXPECT_NO_THROW(os::write_private_file(path, std::to_string(i), os::IfExists::replace));
    }
    is_done = true;
  });
  EXPECT_EQ(os::read_private_file(path), "399");
}

}  // namespace
}  // namespace unisono::testing
