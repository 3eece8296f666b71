#include <sys/socket.h>

#include <thread>

#include "actors/shared_buffer.hpp"
#include "runtime/keeper/channel.hpp"
#include "runtime/keeper/event_loop.hpp"
#include "runtime/rank/ledger.hpp"
#include "runtime/rank/schedule.hpp"
#include "tests/support.hpp"

namespace stillframe {
namespace {

using namespace std::chrono_literals;

TEST(Channel, CarriesMessagesLargerThanTheSocketAndSharedMemory) {
  const std::string name = "stillframe-test-" + random_id();
  const Descriptor listener = listen_at(name);
  EXPECT_FALSE(listen_at(name));
  Channel sender(connect_to(name), 1min);
  Channel receiver(Descriptor(::accept(listener.get(), nullptr, nullptr)), 1min);
  SharedBuffer buffer;
  buffer.resize(1);
  buffer.set_stamp(7);

  EventLoop loop;
  std::vector<std::pair<size_t, int64_t>> heard;
  loop.while_readable(receiver.descriptor(), [&] {
    const bool open = receiver.receive([&](std::string_view message, std::vector<Descriptor> descriptors) {
      heard.emplace_back(message.size(), descriptors.empty() ? 0 : SharedBuffer(std::move(descriptors[0])).stamp());
    });
    if (!open) loop.stop();
    return open;
  });
  std::jthread listening([&] { loop.run(); });
  EXPECT_TRUE(sender.send(std::string(5'000'000, 'x'), {buffer.descriptor()}));
  EXPECT_TRUE(sender.send(""));
  sender.hang_up();
  listening.join();
  EXPECT_THAT(heard, testing::ElementsAre(std::pair(5'000'000, 7), std::pair(0, 0)));
}

TEST(Ledger, NeverFreesTheNewestSnapshotThatAllRanksHold) {
  Dice dice(7);
  Ledger ledger(3);
  std::array<int64_t, 3> held{};
  for (int64_t concluded = 0; concluded < 1000;) {
    if (const auto slot = ledger.free_slot(); slot && dice.between(0, 1) == 0) {
      ASSERT_TRUE(held.at(*slot) != ledger.agreed() || ledger.agreed() == 0);
      ledger.occupy(*slot, ledger.begin(0, false, {}));
      held.at(*slot) = ledger.last_number();
    } else if (concluded < ledger.last_number()) {
      ledger.conclude({++concluded, dice.between(0, 9) == 0 ? "failed" : ""});
    } else {
      ASSERT_TRUE(ledger.free_slot());
    }
  }
}

TEST(Schedule, RanksAtDifferentCallsActAtTheSameOne) {
  for (const int64_t calls_made : {3, 5}) {
    Schedule schedule({});
    for (int64_t step = 1; step <= calls_made; ++step) schedule.next_call(step);
    EXPECT_TRUE(schedule.open_round(1, Reason::stop));
    EXPECT_FALSE(schedule.open_round(2, Reason::stop));
    EXPECT_EQ(schedule.undecided(), Reason::stop);
    schedule.decide(1, 6);
    for (int64_t step = calls_made + 1; step <= 8; ++step) EXPECT_EQ(schedule.next_call(step).stop, step == 6);
  }
}

TEST(Schedule, SnapshotsThatArePutOffComeBack) {
  Schedule schedule({.snapshot_every_steps = 1});
  schedule.open_round(1, Reason::put_off);
  schedule.decide(1, 1);
  for (int64_t step = 1; step <= 300; ++step)
    ASSERT_EQ(schedule.next_call(step).snapshot, step % 2 == 0 || step > 200) << step;
}

}  // namespace
}  // namespace stillframe
