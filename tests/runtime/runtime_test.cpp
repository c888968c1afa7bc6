#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "ir/text.h"
#include "refusal.h"
#include "runtime/binary_cache.h"
#include "test_arrays.h"
#include "zellige/zellige.h"

namespace zellige::test::runtime_test {
namespace {

namespace fs = std::filesystem;
using enum DType;

class Cache : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "zellige-XXXXXX";
    root_ = mkdtemp(pattern.data());
    folder_ = root_ / "nested" / "cache";
    setenv("ZELLIGE_CACHE_DIR", folder_.c_str(), 1);
  }
  void TearDown() override {
    fs::remove_all(root_);
    unsetenv("ZELLIGE_CACHE_MB");
    unsetenv("ZELLIGE_DUMP");
  }

  // Whether the right binary came without compiling.
  static bool hits(const std::string& key) {
    const std::string binary = key + std::string(10'000, '\0') + key;
    bool compiled = false;
    EXPECT_EQ(runtime::cached_binary(key, [&] { return compiled = true, binary; }), binary);
    return !compiled;
  }

  std::vector<fs::path> files() const { return {fs::directory_iterator(folder_), fs::directory_iterator()}; }

  fs::path root_, folder_;
};

TEST_F(Cache, KeepsEntriesPrivately) {
  EXPECT_FALSE(hits("a"));
  EXPECT_TRUE(hits("a"));
  EXPECT_FALSE(hits("../b"));
  ASSERT_EQ(files().size(), 2);
  for (const fs::path& path : {folder_, files()[0]})
    EXPECT_EQ(fs::status(path).permissions() & (fs::perms::group_all | fs::perms::others_all), fs::perms::none);
}

TEST_F(Cache, RecompilesAndMendsAnEntryThatItCannotTrust) {
  hits("other");
  const fs::path other = root_ / "other";
  fs::rename(files()[0], other);
  hits("a");
  const fs::path entry = files()[0];
  const std::function<void()> damages[] = {
      [&] { fs::resize_file(entry, 0); },
      [&] { fs::resize_file(entry, fs::file_size(entry) - 1); },
      [&] { std::fstream(entry).seekp(5000).put('x'); },
      [&] { fs::copy_file(other, entry, fs::copy_options::overwrite_existing); },
      [&] { fs::permissions(entry, fs::perms::others_write, fs::perm_options::add); },
      [&] { fs::remove(entry), mkfifo(entry.c_str(), 0600); }};
  for (const auto& damage : damages) {
    damage();
    EXPECT_FALSE(hits("a"));
    EXPECT_TRUE(hits("a"));
  }
}

TEST_F(Cache, DropsTheLeastRecentlyUsedAndNothingElse) {
  setenv("ZELLIGE_CACHE_MB", "0.025", 1);  // two entries
  hits("a");
  hits("b");
  std::ofstream(folder_ / "notes.zellige") << std::string(50'000, 'x');
  for (const fs::path& path : files()) fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(9));
  EXPECT_TRUE(hits("a"));
  EXPECT_FALSE(hits("c"));
  EXPECT_EQ(files().size(), 3);
  EXPECT_TRUE(fs::exists(folder_ / "notes.zellige"));
  EXPECT_TRUE(hits("a"));
  EXPECT_FALSE(hits("b"));
}

TEST_F(Cache, SurvivesAFullDiskAndAnUnusableFolder) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{100, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const bool hit = hits("a") || hits("a");
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_FALSE(hit);
  EXPECT_TRUE(files().empty());

  fs::remove(folder_);
  std::ofstream(folder_) << "a file";
  EXPECT_FALSE(hits("a") || hits("a"));
}

TEST_F(Cache, GivesWholeEntriesToRacingWriters) {
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([] {
      for (int key = 0; key < 30; ++key) hits(std::to_string(key));
    });
  }
  threads.clear();
  EXPECT_EQ(files().size(), 30);
}

Kernel copy_kernel() {
  return Kernel(ir::parse(R"(program copy(%from: array<float32, ?x4>, %to: array<float32, ?x4, writable>, %n: int32) {
    grid %n (%row: int32) {
      %0: int32 = constant {value=0}
      %4: int32 = constant {value=4}
      %line: float32[1x4] = load %from, %row, %0, %4, %4 {row_axis=0, col_axis=1}
      store %to, %row, %0, %4, %4, %line {row_axis=0, col_axis=1}
    }
  })"));
}

TEST_F(Cache, LetsAKernelCompileOnceForEachClassOfArguments) {
  setenv("ZELLIGE_DUMP", (root_ / "dump").c_str(), 1);
  const Array from = normal_array(F32, {4, 4}, 1), to = Array::empty(F32, {4, 4});
  const auto copy = [&](const Kernel& kernel, const ArrayView& source) {
    const Stats before = stats();
    kernel(std::vector<Argument>{source, to, 4});
    EXPECT_EQ(get(to, {1, 2}), get(source, {1, 2}));
    return std::pair(stats().compiles - before.compiles, stats().disk_hits - before.disk_hits);
  };
  const Kernel kernel = copy_kernel();
  EXPECT_THAT(copy(kernel, from), testing::Pair(1, 0));
  EXPECT_THAT(copy(kernel, ArrayView(address_of(from, {0, 1}), F32, {2, 4}, {5, 1})), testing::Pair(0, 0));
  EXPECT_THAT(copy(kernel, from.swap_axes(0, 1)), testing::Pair(1, 0));
  EXPECT_THAT(copy(copy_kernel(), from), testing::Pair(0, 1));

  int parsed = 0;
  for (const fs::path& path : fs::directory_iterator(root_ / "dump")) {
    std::string text;
    std::getline(std::ifstream(path), text, '\0');
    if (path.extension() == ".ir") parsed += ir::parse(text).name == "copy";
  }
  EXPECT_EQ(parsed, 3 * 8);  // as traced, as specialised, and after six passes
}

TEST(Arguments, MayTakeTurnsInOneBuffer) {
  const Array both = array_of(F32, {4, 8}, [](const auto& at) { return at[0] * 8 + at[1]; });
  const auto columns_from = [&](int first) { return ArrayView(address_of(both, {0, first}), F32, {3, 4}, {8, 1}); };
  copy_kernel()(std::vector<Argument>{columns_from(0), columns_from(4), 3});
  EXPECT_EQ(get(both, {2, 7}), 19);
  for (const int first : {3, 5})
    EXPECT_REFUSED(std::invalid_argument, "overlaps",
                   copy_kernel()(std::vector<Argument>{columns_from(0), columns_from(first), 3}));
}

TEST(Arguments, AreCheckedBeforeAnythingRuns) {
  const Array from = filled_array(F32, {4, 4}, 1), to = filled_array(F32, {4, 4}, 2);
  const auto call = [](const std::vector<Argument>& arguments) { copy_kernel()(arguments); };
  using Invalid = std::invalid_argument;
  EXPECT_REFUSED(Invalid, "[copy] takes 3 arguments, not 2", call({from, to}));
  EXPECT_REFUSED(TypeError, "not int32[4, 4] on cpu", call({ArrayView(from.data, I32, {4, 4}), to, 4}));
  EXPECT_REFUSED(Invalid, "not float32[2, 8]", call({ArrayView(from.data, F32, {2, 8}), to, 4}));
  EXPECT_REFUSED(Invalid, "not of rank 1", call({ArrayView(from.data, F32, {4}), to, 4}));
  EXPECT_REFUSED(Invalid, "null pointer", call({ArrayView(nullptr, F32, {1, 4}), to, 4}));
  EXPECT_REFUSED(Invalid, "earlier ones are on cuda:0",
                 call({ArrayView(from.data, F32, {4, 4}, Device::cuda()), to, 4}));
  EXPECT_REFUSED(Invalid, "overlaps argument 0", call({to, to, 4}));
  EXPECT_REFUSED(Invalid, "make elements overlap", call({from, ArrayView(to.data, F32, {4, 4}, {3, 1}), 4}));
  EXPECT_REFUSED(TypeError, "a number for int32", call({from, to, 4.0}));
  EXPECT_REFUSED(Invalid, "does not fit int32", call({from, to, int64_t{1} << 31}));
  EXPECT_REFUSED(Invalid, "product at most 2^56", Array::empty(F32, {1 << 30, 1 << 30, 1 << 30}));
  EXPECT_THAT(values_of(to), testing::Each(2));
}

}  // namespace
}  // namespace zellige::test::runtime_test
