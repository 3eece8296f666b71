#include <thread>

#include "storage/file_store.hpp"
#include "storage/lease.hpp"
#include "storage/manifest.hpp"
#include "storage/pickle_reader.hpp"
#include "storage/pickle_writer.hpp"
#include "tests/storage/snapshots.hpp"

namespace stillframe {
namespace {

using namespace std::chrono_literals;

Lease::Attempt keep_trying(Lease& lease) {
  Lease::Attempt attempt = Lease::Attempt::wait;
  while ((attempt = lease.try_acquire()) == Lease::Attempt::wait) std::this_thread::sleep_for(2ms);
  return attempt;
}

TEST(Lease, ALiveHolderKeepsItAndASilentOneLosesIt) {
  const TemporaryFolder folder;
  FileStore store(folder.path);
  Lease beating(store, "a", 100ms);
  Lease patient(store, "b", 1h);
  ASSERT_EQ(beating.try_acquire(), Lease::Attempt::acquired);
  EXPECT_EQ(keep_trying(patient), Lease::Attempt::in_use);
  EXPECT_EQ(patient.rival(), "a");
  beating.release();
  ASSERT_EQ(patient.try_acquire(), Lease::Attempt::acquired);
  EXPECT_EQ(keep_trying(beating), Lease::Attempt::acquired);  // The other beats only every six minutes.
  EXPECT_THAT([&] { patient.check(); }, fails_with("another job took it"));
  EXPECT_EQ(Lease(store, "a").try_acquire(), Lease::Attempt::acquired);
}

TEST(FileStore, PagesComeBackFromAnyOffset) {
  const TemporaryFolder folder;
  FileStore store(folder.path);
  Scratch source;
  const std::span content(source.reserve(41 * kMiB), 41 * kMiB);
  for (size_t i = 0; i < content.size(); i += 997) content[i] = static_cast<char>(i);
  uint64_t shown = 0;
  store.write_pages("f", content,
                    [&](uint64_t offset, Bytes part) { EXPECT_EQ(offset, std::exchange(shown, shown + part.size())); });
  EXPECT_EQ(shown, content.size());
  Scratch scratch;
  for (const uint64_t offset : {uint64_t{0}, uint64_t{4095}, (40 * kMiB) + 3, 41 * kMiB}) {
    EXPECT_EQ(hash_of(store.open("f")->read(offset, 3 * kMiB, scratch)),
              hash_of(content.subspan(offset, std::min(3 * kMiB, content.size() - offset))));
  }
  EXPECT_THROW(store.open("absent"), Damage);
}

TEST(Manifest, NoChangedCharacterGoesUnseen) {
  const Manifest manifest{{500, 3, 2, "abc", 7}, 1, 4096, {"h0", "h1"}};
  const std::string text = render_manifest(manifest);
  EXPECT_EQ(render_manifest(parse_manifest(text, "m")), text);
  for (size_t i = 0; i < text.size(); ++i) {
    std::string changed = text;
    changed[i] ^= 1;
    EXPECT_THROW(parse_manifest(changed, "m"), Damage) << i;
  }
  EXPECT_THROW(parse_manifest(render_manifest({{1, 1, 0, "../x", 1}, 1, 1, {"h"}}), "m"), Damage);
}

TEST(Index, APlanCannotClaimMoreThanItsFilesHold) {
  const Plan honest = HalfSnapshot({}, 0).snapshot.tensors->plan;
  const auto decodes = [](const Plan& plan) { decode_plan(encode_plan(plan)->bytes, "i"); };
  decodes(honest);
  for (const auto& spoil : std::vector<std::function<void(Entry&)>>{
           [](Entry& e) { e.chunks[0].file = 1; }, [](Entry& e) { e.chunks[0].offset = UINT64_MAX - 7; },
           [](Entry& e) { e.chunks[0].box.size = {3}; }, [](Entry& e) { e.chunks.resize(600, Chunk(e.chunks[0])); },
           [](Entry& e) { e.shape = {INT64_MAX}; }, [](Entry& e) { e.item_bytes = 0; },
           [](Entry& e) { e.path = {9}; }}) {
    Plan plan = honest;
    spoil(plan.entries[0]);
    EXPECT_THROW(decodes(plan), Damage);
  }
}

TEST(Pickle, WhatIsWrittenIsRead) {
  PickleWriter out;
  out.mark().shared_text("k").integers({-1, int64_t{1} << 40}).text("again").shared_text("k").end_dict();
  const std::string bytes = out.finish();
  const Pickle pickle(bytes);
  EXPECT_THAT(pickle.root()["k"].as_dims(), testing::ElementsAre(-1, int64_t{1} << 40));
  EXPECT_EQ(pickle.root()["again"].as_text(), "k");
  for (size_t size = 0; size < bytes.size(); ++size)
    EXPECT_THROW(Pickle(std::string_view(bytes).substr(0, size)), Damage);
}

}  // namespace
}  // namespace stillframe
