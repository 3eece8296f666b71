#include <fstream>

#include "actors/committer.hpp"
#include "actors/host_memory.hpp"
#include "actors/persister.hpp"
#include "actors/resolver.hpp"
#include "storage/file_store.hpp"
#include "storage/run_folder.hpp"
#include "tests/storage/snapshots.hpp"

namespace stillframe {
namespace {

struct Actors : testing::Test {
  TemporaryFolder folder;
  std::shared_ptr<Store> store = std::make_shared<FileStore>(folder.path);
  Log log{folder.path / "log.jsonl", "info"};
  std::shared_ptr<caf::actor_system> system = make_actor_system();
  Persister persister = spawn_persister(*system, store, folder_id(*store), log.as("persister", 0));
  Committer committer = spawn_committer(*system, store, "here", log.as("committer", std::nullopt));

  void write(const SaveInfo& save, int rank) const {
    const HalfSnapshot half(save, rank);
    persister.ask(Persist{std::make_shared<Snapshot>(half.snapshot), nullptr}).get();
  }
};

TEST_F(Actors, ASaveIsCommittedOnlyWithEveryReceiptOfItsOwnLaunch) {
  const SaveInfo dead{.launch = "a", .number = 1, .step = 5, .world_size = 2};
  const SaveInfo live{.launch = "b", .number = 2, .step = 5, .world_size = 2};
  ASSERT_TRUE(committer.ask(Lead{"b"}).get());
  write(dead, 1);
  write(live, 0);
  EXPECT_FALSE(committer.ask(TryCommit{live.id()}).get());
  write(live, 1);
  EXPECT_EQ(committer.ask(TryCommit{live.id()}).get().value_or(SaveFigures()).bytes, 2 * kPageBytes);
  EXPECT_EQ(number_in(store, "step-5"), 2);
}

TEST_F(Actors, TheNextLeaseHolderFinishesCompleteSavesAndClearsTheRest) {
  for (const int rank : {0, 1}) write({.launch = "a", .number = 1, .step = 5, .world_size = 2}, rank);
  write({.launch = "a", .number = 2, .step = 6, .world_size = 2}, 0);
  ASSERT_TRUE(committer.ask(Lead{"b"}).get());
  EXPECT_THAT(Surveyor(*store).survey().steps(), testing::ElementsAre(5));
  EXPECT_THAT(store->list(kPendingFolder), testing::IsEmpty());
}

TEST_F(Actors, NothingIsCommittedWithoutTheLeaseAndTheActorLivesOn) {
  const SaveInfo save{.launch = "a", .number = 1, .step = 5, .world_size = 2};
  for (const int rank : {0, 1}) write(save, rank);
  EXPECT_THAT([&] { committer.ask(TryCommit{save.id()}).get(); }, fails_with("no longer holds the lease"));
  EXPECT_THAT(store->list("step-5"), testing::IsEmpty());
  EXPECT_TRUE(committer.ask(Lead{"a"}).get());
}

TEST_F(Actors, APlanIsKeptUntilItsDescriptionChanges) {
  const Resolver resolver = spawn_resolver(*system, log);
  const Description description{tensor_named("x", {2}, whole({2}))};
  Resolve request{{std::make_shared<Description>(description), nullptr, std::make_shared<Values>()},
                  std::make_shared<Ownership>()};
  const auto first = resolver.ask(request).get().tensors;
  EXPECT_EQ(resolver.ask(request).get().tensors, first);
  request.state.description = std::make_shared<Description>(description);
  EXPECT_NE(resolver.ask(request).get().tensors, first);
}

TEST_F(Actors, NamesStayTextInTheLogAndOnTheTerminal) {
  testing::internal::CaptureStderr();
  log.announce({Level::error, "failed", "a\"\n\x1b[2J{}\xff"});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::EndsWith("error: a\"\\x0a\\x1b[2J{}\\xff\n"));
  EXPECT_THAT(store->read_all("log.jsonl", kMiB), testing::EndsWith("\"a\\\"\\n\\u001b[2J{}\xef\xbf\xbd\"}\n"));
}

TEST_F(Actors, TheLogRotatesAndKeepsTwoOlderFiles) {
  for (int i = 0; i < 8; ++i) log.write({Level::info, "noise", std::string(9 * kMiB, 'x')});
  std::vector<std::string> names = store->list("");
  std::erase(names, kControlFolder);
  EXPECT_THAT(names, testing::UnorderedElementsAre("log.jsonl", "log.1.jsonl", "log.2.jsonl"));
}

TEST(HostMemory, IsTheLeastOfTheMachineAndItsControlGroups) {
  const TemporaryFolder root;
  const auto write = [&](const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root.path / path).parent_path());
    std::ofstream(root.path / path) << text;
  };
  write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 50 kB\n");
  write("proc/self/cgroup", "0::/job/task\n");
  write("sys/fs/cgroup/job/task/memory.max", "max\n");
  EXPECT_EQ(available_memory(root.path), 50 * 1024);
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  write("sys/fs/cgroup/job/memory.current", "8000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 7500\ninactive_file 500\n");
  EXPECT_EQ(available_memory(root.path), 1500);
}

}  // namespace
}  // namespace stillframe
