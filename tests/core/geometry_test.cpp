#include <numeric>

#include "core/reshard.hpp"
#include "core/transfers.hpp"
#include "tests/support.hpp"

namespace stillframe {
namespace {

TEST(Box, AnyFlatRangeBecomesFewBoxesOfExactlyItsElements) {
  Dice dice(1);
  for (int i = 0; i < 2000; ++i) {
    const Dims shape = dice.shape();
    const int64_t begin = dice.between(0, volume(shape));
    Dims expected(dice.between(0, volume(shape) - begin));
    std::iota(expected.begin(), expected.end(), begin);
    const std::vector<Box> boxes = boxes_of_range(shape, begin, begin + std::ssize(expected));
    Dims actual;
    for (const Box& box : boxes)
      std::ranges::copy(positions_of(box, row_major_strides(shape)), std::back_inserter(actual));
    ASSERT_EQ(actual, expected);
    ASSERT_LE(boxes.size(), std::max<size_t>(2 * shape.size(), 2) - 1);
  }
}

TEST(Box, TilingAgreesWithCountingElements) {
  Dice dice(2);
  int whole_ones = 0;
  for (int i = 0; i < 2000; ++i) {
    const Dims shape = dice.shape();
    std::vector<Box> boxes = dice.partition(whole(shape));
    const std::vector<Box> others = dice.partition(whole(shape));
    if (i % 2 == 0) boxes[dice.between(0, std::ssize(boxes) - 1)] = others.back();
    std::vector<int> covered(volume(shape));
    std::vector<const Box*> pointers;
    for (const Box& box : boxes) {
      pointers.push_back(&box);
      for (const int64_t at : positions_of(box, row_major_strides(shape))) ++covered[at];
    }
    const bool expected = std::ranges::count(covered, 1) == std::ssize(covered);
    whole_ones += static_cast<int>(expected);
    ASSERT_EQ(tiles(pointers, shape), expected);
  }
  EXPECT_THAT(whole_ones, testing::AllOf(testing::Gt(1000), testing::Lt(1900)));
}

// Counts each element that arrives with the value of its global position.
struct Checker final : Destination {
  Box wanted;
  Dims shape;
  std::map<int64_t, int> arrived;

  void write(size_t /*target*/, const Box& box, const HostView& from) override {
    const Dims places = positions_of(whole(box.size), from.strides);
    const Dims expected = positions_of(shifted_by(box, wanted.offset), row_major_strides(shape));
    for (size_t i = 0; i < places.size(); ++i) {
      EXPECT_EQ(little_endian({from.data + (places[i] * 8), 8}), expected[i]);
      ++arrived[expected[i]];
    }
  }
};

TEST(Reshard, AnyWindowsOverChunksInAnyOrderDeliverEachElementOnce) {
  Dice dice(3);
  for (int i = 0; i < 500; ++i) {
    Checker checker;
    checker.shape = dice.shape();
    checker.wanted = dice.partition(whole(checker.shape), 2).back();
    Entry entry{.item_bytes = 8, .shape = checker.shape};
    for (const Box& box : dice.partition(whole(checker.shape)))
      entry.chunks.push_back({box, 0, static_cast<uint64_t>(dice.between(0, 20))});
    const std::vector<Wanted> wanted{{&entry, checker.wanted, 0}};
    for (Read& read : plan_reads(wanted)) {
      Box stored = read.chunk->box;
      Dims strides = row_major_strides(checker.shape);
      if (i % 2 == 0) {  // Transposed, as stock DCP may write it.
        for (Dims* dims : {&stored.offset, &stored.size, &strides}) std::ranges::reverse(*dims);
        read.strides = row_major_strides(stored.size);
        std::ranges::reverse(read.strides);
      }
      std::vector<char> file(read.offset);
      for (const int64_t value : positions_of(stored, strides)) {
        for (int byte = 0; byte < 8; ++byte) file.push_back(static_cast<char>(value >> (8 * byte)));
      }
      const auto [begin, end] = byte_range(read);
      for (uint64_t at = begin, step = dice.between(1, 100); at < end; at += step)
        deliver(read, at, at + step, &file[at], checker);
    }
    ASSERT_EQ(std::ssize(checker.arrived), volume(checker.wanted.size));
    ASSERT_THAT(checker.arrived, testing::Each(testing::Pair(testing::_, 1)));
  }
}

// The global positions of the elements that travel in each round.
std::vector<Dims> traffic(const std::vector<Bucket>& buckets, const std::vector<Part>& parts, const Dims& shape) {
  std::vector<Dims> rounds;
  for (const Bucket& bucket : buckets) {
    EXPECT_LE(bucket.bytes, 64);
    rounds.emplace_back();
    for (const Transfer& transfer : bucket.transfers) {
      const Box global = shifted_by(transfer.box, parts.at(transfer.tensor).box.offset);
      std::ranges::copy(positions_of(global, row_major_strides(shape)), std::back_inserter(rounds.back()));
    }
  }
  return rounds;
}

TEST(Transfers, BothEndsAgreeAndNoBucketIsTooLarge) {
  Dice dice(4);
  for (int i = 0; i < 300; ++i) {
    const Dims shape = dice.shape();
    std::vector<Parts> ranks(3);
    for (const Box& box : dice.partition(whole(shape))) {
      for (Parts& rank : std::span(ranks).subspan(dice.between(0, 2)))
        rank.held.push_back({"x", box, rank.held.size(), "int32", 4});
    }
    for (Parts& rank : ranks) rank.wanted.push_back({"x", dice.partition(whole(shape), 1).front(), 0, "int32", 4});
    for (size_t to = 0; to < 3; ++to) {
      const TransferPlan plan = plan_transfers(ranks, to, 64);
      int64_t elements = 0;
      for (const auto& [source, target] : plan.local) elements += volume(target.box.size);
      for (size_t from = 0; from < 3; ++from) {
        const auto received = traffic(plan.receives[from], ranks[to].wanted, shape);
        ASSERT_EQ(received, traffic(plan_transfers(ranks, from, 64).sends[to], ranks[from].held, shape));
        for (const Dims& round : received) elements += std::ssize(round);
      }
      ASSERT_EQ(elements, volume(ranks[to].wanted[0].box.size));
    }
  }
  EXPECT_THAT([] { plan_transfers({{{}, {{"x", whole({2})}}}}, 0, 64); }, fails_with("'x' do not cover"));
}

}  // namespace
}  // namespace stillframe
