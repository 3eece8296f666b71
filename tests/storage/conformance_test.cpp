// What every store must do. It runs on a folder, and on S3 when STILLFRAME_TEST_S3 holds a URL.

#include <cstdlib>

#include "core/parallel.hpp"
#include "storage/lease.hpp"
#include "storage/location.hpp"
#include "storage/publisher.hpp"
#include "tests/storage/snapshots.hpp"

namespace stillframe {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

struct Conformance : testing::TestWithParam<std::string> {
  TemporaryFolder folder;
  std::string location = GetParam().empty() ? folder.path.string() : GetParam() + "/" + random_id();
  std::shared_ptr<Store> store = open_store(location);
  Publisher publisher{*store, [] {}};

  SaveInfo write(int64_t number, int64_t step, std::initializer_list<int> ranks = {0, 1}) const {
    SaveInfo save{.launch = "a", .number = number, .step = step, .world_size = 2, .keep = {2, 0}};
    for (const int rank : ranks) HalfSnapshot(save, rank).write_to(*store);
    return save;
  }

  void commit(const SaveInfo& save) {
    publisher.commit(save.id());
    publisher.retire(save);
    publisher.empty_trash();
  }

  std::vector<int64_t> steps() const {
    const Survey survey = Surveyor(*store).survey();
    EXPECT_THAT(survey.unreadable, IsEmpty());
    return survey.steps();
  }
};

TEST_P(Conformance, AnyNameHoldsItsOwnContent) {
  const std::vector<std::string> names{"a b", "a+b", "a%20b", "a&b=c?d#e", "<x>'\"", "caf\xc3\xa9", "a:b;c,d", "~*$"};
  store->make_folder("f g");
  for (const std::string& name : names) store->write("f g/" + name, name);
  EXPECT_THAT(store->list("f g"), testing::UnorderedElementsAreArray(names));
  for (const std::string& name : names) {
    EXPECT_TRUE(store->share("f g/" + name, "copy " + name));
    EXPECT_EQ(store->read_all("copy " + name, 100), name);
  }
}

TEST_P(Conformance, WhatIsAbsentOrTooLargeIsSaidToBe) {
  store->write("empty", ""s);
  store->write("five", "12345"s);
  EXPECT_EQ(store->read_all("empty", 0), "");
  EXPECT_THAT([&] { store->read_all("five", 4); }, fails_with("over the limit"));
  EXPECT_THROW(store->read_all("absent", 1), Damage);
  EXPECT_THROW(store->open("absent", FileKind::checkpoint), Damage);
  EXPECT_THAT(store->list("absent"), IsEmpty());
  EXPECT_FALSE(store->status("absent"));
  EXPECT_FALSE(store->share("absent", "copy"));
  EXPECT_NO_THROW(store->remove("absent"));
}

TEST_P(Conformance, ALargeFileComesBackFromAnyOffset) {
  Scratch source;
  const std::span content(source.reserve(21 * kMiB), (20 * kMiB) + 5);
  for (size_t i = 0; i < content.size(); ++i) content[i] = static_cast<char>(i % 251);
  std::atomic<uint64_t> shown = 0;
  const auto writer = store->create("f", content.size());
  for (const Bytes part : {content.first(writer->unit()), content.subspan(writer->unit())})
    writer->append(part, [&](uint64_t offset, Bytes seen) { shown += seen.data() == &part[offset] ? seen.size() : 0; });
  writer->finish();
  EXPECT_EQ(shown, content.size());
  relay(*store, "f", "copy");
  const auto reader = store->open("copy", FileKind::checkpoint);
  EXPECT_EQ(reader->size(), content.size());
  Scratch scratch;
  for (const uint64_t offset : {uint64_t{0}, uint64_t{4095}, (7 * kMiB) + 3, 20 * kMiB, content.size()}) {
    EXPECT_EQ(hash_of(reader->read(offset, 3 * kMiB, scratch)),
              hash_of(content.subspan(offset, std::min(3 * kMiB, content.size() - offset))));
  }
}

TEST_P(Conformance, OverAThousandFilesAreListedAndRemovedAndNoOthers) {
  for (const char* name : {"step-1", "step-10"}) store->make_folder(name);
  store->write("step-10/0", "x"s);
  run_in_parallel(1100, 8, [&](size_t i, size_t) { store->create_marker(concat("step-1/", i)); });
  EXPECT_EQ(store->list("step-1").size(), 1100);
  EXPECT_THAT(store->list(""), UnorderedElementsAre("step-1", "step-10"));
  store->remove("step-1");
  EXPECT_THAT(store->list("step-1"), IsEmpty());
  EXPECT_THAT(store->list("step-10"), ElementsAre("0"));
}

TEST_P(Conformance, ALargeRosterIsReadRecordByRecord) {
  std::vector<RankRecord> ranks(16'384, {"a-1"});
  for (size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].index.tensor_files = ranks[rank].rank = rank;
  store->write(roster_name("a-1"), render_roster({"a-1", "t", "v"}, ranks));
  const Roster roster(*store, "", "a-1");
  EXPECT_EQ(roster.names().values, "v");
  for (const size_t rank : {0, 9000, 16'383}) EXPECT_EQ(roster.record(rank).index.tensor_files, rank);
}

TEST_P(Conformance, OneOfManyCreatesAMarker) {
  std::atomic<int> winners = 0;
  run_in_parallel(8, 8, [&](size_t, size_t) { winners += static_cast<int>(store->create_marker("m")); });
  EXPECT_EQ(winners, 1);
}

TEST_P(Conformance, ASharedFileOutlivesItsSourceAndIgnoresItsRewriting) {
  store->write("a", "old"s);
  ASSERT_TRUE(store->share("a", "b"));
  store->write("a", "new"s);
  store->remove("a");
  EXPECT_EQ(store->read_all("b", 3), "old");
}

TEST_P(Conformance, ALiveHolderKeepsTheLeaseAndASilentOneLosesIt) {
  const auto keep_trying = [](Lease& lease) {
    Lease::Attempt attempt = Lease::Attempt::wait;
    while ((attempt = lease.try_acquire()) == Lease::Attempt::wait) std::this_thread::sleep_for(5ms);
    return attempt;
  };
  Lease beating(*store, "a", 200ms);
  Lease patient(*store, "b", 1h);
  ASSERT_EQ(beating.try_acquire(), Lease::Attempt::acquired);
  EXPECT_EQ(keep_trying(patient), Lease::Attempt::in_use);
  EXPECT_EQ(patient.rival(), "a");
  beating.release();
  ASSERT_EQ(patient.try_acquire(), Lease::Attempt::acquired);
  EXPECT_EQ(keep_trying(beating), Lease::Attempt::acquired);  // The other beats only every six minutes.
  EXPECT_THAT([&] { patient.check(); }, fails_with("another job took it"));
  EXPECT_EQ(Lease(*store, "a").try_acquire(), Lease::Attempt::acquired);
}

TEST_P(Conformance, StepsAreCommittedReplacedAndRetired) {
  for (int64_t number = 0; const int64_t step : {10, 20, 20, 30}) commit(write(++number, step));
  EXPECT_THAT(steps(), ElementsAre(20, 30));
  EXPECT_EQ(number_in(store, "step-20"), 3);
  EXPECT_THAT(store->list("step-20"), testing::SizeIs(store->list("step-30").size()));
  EXPECT_THAT(store->list("step-10"), IsEmpty());
}

TEST_P(Conformance, AnUnfinishedSaveIsUnseenAndLeavesNothing) {
  commit(write(1, 10));
  const std::vector<std::string> files = store->list("step-10");
  const std::array unfinished{write(2, 10, {0}), write(3, 20, {1})};
  EXPECT_THAT(steps(), ElementsAre(10));
  for (const SaveInfo& save : unfinished) {
    EXPECT_FALSE(publisher.is_complete(save.id()));
    publisher.discard(save.id());
  }
  EXPECT_THAT(store->list("step-10"), testing::UnorderedElementsAreArray(files));
  EXPECT_THAT(store->list("step-20"), IsEmpty());
  EXPECT_EQ(number_in(store, "step-10"), 1);
}

TEST_P(Conformance, AnotherToolsStepIsNeitherReplacedNorCleared) {
  store->make_folder("step-10");
  store->write("step-10/.metadata", "theirs"s);
  const SaveInfo save{.launch = "a", .number = 1, .step = 10, .world_size = 2, .restored_sequence = 1};
  for (const int rank : {0, 1}) HalfSnapshot(save, rank).write_to(*store);
  EXPECT_THAT([&] { publisher.commit(save.id()); }, fails_with("not this run's to replace"));
  publisher.discard(save.id());
  EXPECT_THAT(store->list("step-10"), ElementsAre(".metadata"));
}

TEST_P(Conformance, ALostManifestIsDamageAndCanBeSetAside) {
  commit(write(1, 10));
  store->remove("step-10/manifest.json");
  ASSERT_EQ(Surveyor(*store).survey().unreadable.size(), 1);
  const size_t files = store->list("step-10").size();
  EXPECT_EQ(store->list(publisher.set_aside(10)).size(), files);
  EXPECT_THAT(steps(), IsEmpty());
}

std::vector<std::string> stores() {
  const char* url = std::getenv("STILLFRAME_TEST_S3");  // NOLINT(concurrency-mt-unsafe)
  return url == nullptr ? std::vector{""s} : std::vector{std::string(url)};
}

INSTANTIATE_TEST_SUITE_P(Stores, Conformance, testing::ValuesIn(stores()),
                         [](const auto& test) { return test.param.empty() ? "Folder" : "S3"; });

}  // namespace
}  // namespace stillframe
