#include "runtime/disk/page_files.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "base/error.h"
#include "runtime/disk/disk_tier.h"

namespace shoal::disk {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPageBytes = 952;
constexpr int64_t kFileBytes = 1000;

class PageFilesTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "pages-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    parent_ = name;
  }
  void TearDown() override { fs::remove_all(parent_); }

  const fs::path& parent() const { return parent_; }
  static Digest key(int number) { return digest_of({bytes_of(std::to_string(number))}); }
  static std::vector<std::byte> page(int number) {
    std::vector<std::byte> bytes(kPageBytes, static_cast<std::byte>(number));
    return bytes;
  }
  static bool holds(const PageFiles& files, int number) {
    std::vector<std::byte> read(kPageBytes);
    const bool found = files.read(key(number), read);
    EXPECT_TRUE(!found || read == page(number));
    return found;
  }

  std::vector<fs::path> stored() const {
    std::vector<fs::path> paths;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(parent_)) {
      if (entry.is_regular_file() && entry.path().filename() != "usage") paths.push_back(entry);
    }
    return paths;
  }

 private:
  fs::path parent_;
};

TEST_F(PageFilesTest, APageOutlivesItsWriterAndIsPrivate) {
  ASSERT_TRUE(PageFiles(parent(), kFileBytes).write(key(1), page(1)));
  const PageFiles files(parent(), kFileBytes);
  EXPECT_TRUE(holds(files, 1));
  EXPECT_FALSE(holds(files, 2));
  EXPECT_EQ(fs::file_size(stored().at(0)), kFileBytes);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(parent()))
    EXPECT_EQ(entry.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << entry;
}

TEST_F(PageFilesTest, AFileThatIsChangedOrCutAnywhereIsRemoved) {
  const PageFiles files(parent(), 1000 * kFileBytes);
  for (int64_t at = 0; at < kFileBytes; at += at < 50 ? 1 : 73) {
    for (const bool cuts : {false, true}) {
      ASSERT_TRUE(files.write(key(1), page(1)));
      const fs::path path = stored().at(0);
      if (cuts) {
        fs::resize_file(path, at);
      } else {
        std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
        const int byte = file.seekg(at).get();
        file.seekp(at).put(static_cast<char>(byte ^ 1));
      }
      EXPECT_FALSE(holds(files, 1)) << at;
      EXPECT_FALSE(files.has(key(1)));
    }
  }
}

TEST_F(PageFilesTest, AFileUnderAnotherKeysNameIsNotRead) {
  const PageFiles files(parent(), 10 * kFileBytes);
  ASSERT_TRUE(files.write(key(1), page(1)) && files.write(key(2), page(2)));
  const std::vector<fs::path> paths = stored();
  fs::rename(paths.at(0), paths.at(1));
  EXPECT_FALSE(holds(files, 1) || holds(files, 2));
}

TEST_F(PageFilesTest, TheFilesThatWereTouchedLongestAgoMakeRoom) {
  const PageFiles files(parent(), 8 * kFileBytes);
  const auto now = fs::file_time_type::clock::now();
  for (int number = 0; number < 8; ++number) {
    ASSERT_TRUE(files.write(key(number), page(number)));
    ASSERT_TRUE(files.touch(key(number), now - std::chrono::minutes(number == 3 ? 9 : 1)));
  }
  ASSERT_TRUE(files.write(key(8), page(8)));
  for (int number = 0; number <= 8; ++number) EXPECT_EQ(holds(files, number), number != 3);
}

TEST_F(PageFilesTest, WritersThatShareAFolderShareItsLimit) {
  constexpr int kWriters = 4;
  {
    std::vector<std::jthread> writers;
    writers.reserve(kWriters);
    for (int writer = 0; writer < kWriters; ++writer) {
      writers.emplace_back([&, writer] {
        const PageFiles files(parent(), 40 * kFileBytes);
        for (int number = 25 * writer; number < 25 * writer + 50; ++number) {
          files.write(key(number), page(number));
          holds(files, number - 1);
        }
      });
    }
  }
  // A trim does not see a page that another is about to write.
  EXPECT_LE(stored().size(), 40 + kWriters - 1);
  EXPECT_GE(stored().size(), 20);
}

TEST_F(PageFilesTest, ALostCountIsMadeAgainAndTakesInWhatAKilledWriterLeft) {
  const PageFiles files(parent(), 2 * kFileBytes);
  ASSERT_TRUE(files.write(key(1), page(1)));
  const fs::path left = stored().at(0).string() + ".abcdef";
  fs::copy_file(stored().at(0), left);
  fs::last_write_time(left, fs::file_time_type::clock::now() - std::chrono::hours(1));
  fs::resize_file(files.folder() / "usage", 3);
  ASSERT_TRUE(files.write(key(2), page(2)));
  EXPECT_FALSE(fs::exists(left));
  EXPECT_TRUE(holds(files, 1) && holds(files, 2));
}

TEST_F(PageFilesTest, AWriteThatRunsOutOfRoomLeavesNoFile) {
  const PageFiles files(parent(), 10 * kFileBytes);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{kFileBytes / 2, before.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const bool written = files.write(key(1), page(1));
  setrlimit(RLIMIT_FSIZE, &before);
  (void)signal(SIGXFSZ, handler);
  EXPECT_FALSE(written);
  EXPECT_TRUE(stored().empty());
}

TEST_F(PageFilesTest, WritingGoesOnOnceTheFolderHasBeenRemoved) {
  const PageFiles files(parent(), 10 * kFileBytes);
  fs::remove_all(files.folder());
  EXPECT_TRUE(files.write(key(1), page(1)) && holds(files, 1));
}

TEST_F(PageFilesTest, NothingIsDoneInAFolderThatTakesThePlaceOfItsOwn) {
  const PageFiles files(parent(), 10 * kFileBytes);
  ASSERT_TRUE(files.write(key(1), page(1)));
  fs::rename(files.folder(), parent() / "moved");
  fs::create_directory_symlink(parent() / "moved", files.folder());
  EXPECT_FALSE(files.has(key(1)) || holds(files, 1) || files.touch(key(1), {}));
  EXPECT_FALSE(files.write(key(2), page(2)));
  files.remove(key(1));
  EXPECT_EQ(stored().size(), 1);
}

TEST_F(PageFilesTest, AFolderThatOthersCanOpenOrALinkIsRefused) {
  const fs::path folder = PageFiles(parent(), kFileBytes).folder();
  fs::permissions(folder, fs::perms::others_read, fs::perm_options::add);
  EXPECT_THROW(PageFiles(parent(), kFileBytes), Error);
  fs::remove(folder);
  fs::create_directory_symlink(parent(), folder);
  EXPECT_THROW(PageFiles(parent(), kFileBytes), Error);
}

TEST_F(PageFilesTest, ALookUpDoesNotWaitForAStuckRead) {
  using enum DiskOrder::Kind;
  std::vector<std::byte> memory = page(1);
  DiskTier tier(PageFiles(parent(), kFileBytes), {.page_size = 1, .full = {memory, kPageBytes}});
  const auto start = [&](int64_t number, DiskOrder::Kind kind) {
    tier.start({.number = number, .kind = kind, .tokens = {7}, .pages = {PageId{1}}});
  };
  const auto next_report = [&] { return tier.take_reports(std::chrono::seconds(20)).at(0); };
  start(1, kWrite);
  ASSERT_EQ(next_report().pages, 1);
  const fs::path pipe = stored().at(0);
  fs::remove(pipe);
  ASSERT_EQ(mkfifo(pipe.c_str(), S_IRWXU), 0);  // Opening it waits for a writer.

  start(2, kRead);
  start(3, kLookUp);
  EXPECT_NO_THROW(EXPECT_EQ(next_report().number, 3));
  const std::ofstream writer(pipe);
  EXPECT_FALSE(next_report().is_whole);
}

}  // namespace
}  // namespace shoal::disk
