#include "storage/dcp_metadata.hpp"
#include "storage/publisher.hpp"
#include "tests/storage/object_store.hpp"
#include "tests/storage/snapshots.hpp"

namespace stillframe {
namespace {

// Step 20 is replaced, and retention deletes steps 10 and 20.
constexpr std::array<int64_t, 5> kSteps{10, 20, 20, 30, 40};

/// Returns the number of the last save that was reported committed.
int64_t save_until_the_power_is_cut(Store& store) {
  int64_t reported = 0;
  try {
    Publisher publisher(store, [] {});
    for (const int64_t step : kSteps) {
      const SaveInfo save{.launch = "a", .number = reported + 1, .step = step, .world_size = 2, .keep = {2, 0}};
      for (const int rank : {1, 0}) HalfSnapshot(save, rank).write_to(store);
      publisher.commit(save.id());
      ++reported;
      publisher.retire(save);
      publisher.empty_trash();
    }
  } catch (const PowerCut&) {
    return reported;
  }
  return -1;
}

void recover(Store& store) {
  Publisher publisher(store, [] {});
  for (const std::string& id : publisher.pending()) {
    // A later save's commit refuses an earlier one's leftovers.
    const History history = Surveyor(store).survey().history;
    const bool superseded = !history.empty() && is_earlier(id, concat("a-", history.back().number));
    if (publisher.is_complete(id) && !superseded) publisher.commit(id);
    publisher.discard(id);
  }
  publisher.empty_trash();
}

void expect_whole(const std::shared_ptr<Store>& store, int64_t reported, bool recovered) {
  const Survey survey = Surveyor(*store).survey();
  ASSERT_THAT(survey.unreadable, testing::IsEmpty());
  ASSERT_GE(survey.history.empty() ? 0 : survey.history.back().number, reported);
  for (const int64_t step : survey.steps()) {
    const int64_t number = number_in(store, step_folder(step));
    ASSERT_EQ(kSteps.at(number - 1), step);
    // Until recovery, stock DCP may still see the save that is being replaced, and must see all of it.
    if (!recovered && !store->renames() && !store->status(join(step_folder(step), kDcpMetadataName))) continue;
    const std::string metadata = store->read_all(join(step_folder(step), kDcpMetadataName), kMiB);
    const int64_t for_dcp = metadata.find(data_name(concat("a-", number), 0, 0)) != std::string::npos || recovered
                                ? number
                                : number + (number == 2 ? 1 : -1);
    for (const int rank : {0, 1}) {
      const std::string name = data_name(concat("a-", for_dcp), rank, 0);
      ASSERT_THAT(metadata, testing::HasSubstr(name));
      ASSERT_TRUE(store->status(join(step_folder(step), name)));
    }
  }
}

template <class Crashing>
void cut_power_at_every_operation(unsigned seeds) {
  int operations = 0;
  for (bool cut = true; cut && !testing::Test::HasFailure(); ++operations) {
    for (unsigned seed = 0; seed < seeds; ++seed) {
      SCOPED_TRACE(concat("operation ", operations, ", seed ", seed));
      Dice dice((operations * 100) + seed);
      const auto store = std::make_shared<Crashing>();
      store->cut_power_after(operations);
      const int64_t reported = save_until_the_power_is_cut(*store);
      cut = reported >= 0;
      store->reboot(dice);
      expect_whole(store, reported, false);
      try {  // The recovery may be cut short too.
        store->cut_power_after(static_cast<int>(dice.between(0, 30)));
        recover(*store);
      } catch (const PowerCut&) {
        store->reboot(dice);
      }
      store->cut_power_after(-1);
      recover(*store);
      expect_whole(store, reported, true);
      ASSERT_THAT(store->list(kPendingFolder), testing::IsEmpty());
      const auto is_step = [](const std::string& name) { return step_of(name).has_value(); };
      ASSERT_EQ(std::ranges::count_if(store->list(""), is_step), Surveyor(*store).survey().steps().size());
    }
  }
  EXPECT_GT(operations, 150);
}

TEST(Crash, APowerCutAtAnyOperationLeavesEveryCheckpointWholeOrAbsent) {
  cut_power_at_every_operation<CrashingStore>(6);
}

TEST(Crash, SoDoesADeathAtAnyRequestToAnObjectStore) { cut_power_at_every_operation<CrashingObjects>(2); }

}  // namespace
}  // namespace stillframe
