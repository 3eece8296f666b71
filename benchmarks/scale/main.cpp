// Drives the real resolver, index code, committer and reader for simulated ranks. No tensor's bytes move.

#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "actors/actor_system.hpp"
#include "actors/committer.hpp"
#include "actors/resolver.hpp"
#include "core/parallel.hpp"
#include "counting_store.hpp"
#include "layout.hpp"
#include "storage/checkpoint.hpp"
#include "storage/persist.hpp"
#include "storage/staging.hpp"

namespace stillframe {
namespace {

constexpr int64_t kSaves = 3;

using Column = std::vector<std::pair<std::string, std::string>>;

class Simulation {
 public:
  Simulation(Layout layout, const std::filesystem::path& folder)
      : layout_(layout),
        ranks_store_(std::make_shared<CountingStore>(folder, false)),
        committers_store_(std::make_shared<CountingStore>(folder, true)) {}

  Column run() && {
    note("Ranks", layout_.world_size());
    const Committer committer = spawn_committer(*system_, committers_store_, "simulation", log_);
    committer.ask(Lead{"scale"}).get();
    agree();
    save_on_every_rank();
    for (int64_t number = 1; number <= kSaves; ++number) commit(committer, number);
    restore_one_rank();
    return std::move(column_);
  }

 private:
  template <class... Parts>
  void note(const std::string& what, const Parts&... parts) {
    column_.emplace_back(what, concat(parts...));
  }

  SaveInfo save_info(int64_t number) const {
    return {.launch = "scale", .number = number, .step = number, .world_size = layout_.world_size()};
  }

  void agree() {
    holdings_.resize(layout_.world_size());
    run_in_parallel(holdings_.size(), std::thread::hardware_concurrency(), [&](size_t rank, size_t) {
      holdings_[rank] = holdings_of(layout_.tensors(static_cast<int>(rank)));
      std::ranges::copy(holdings_of(Layout::values(static_cast<int>(rank)).description),
                        std::back_inserter(holdings_[rank]));
    });
    const auto start = Clock::now();
    duties_ = share_out(holdings_);
    note("Rank 0 shares out the replicas, once a launch", format_seconds(seconds_since(start)));
  }

  /// Returns the time of the rank's last save.
  double save_on(int rank, const Resolver& resolver) {
    const Resolve request{
        {std::make_shared<Description>(layout_.tensors(rank)), nullptr, std::make_shared<Values>(Layout::values(rank))},
        std::make_shared<Ownership>(holdings_[rank], duties_[rank])};
    auto start = Clock::now();
    for (int64_t number = 1; number <= kSaves; ++number) {
      start = Clock::now();
      const Resolve::Result plans = resolver.ask(request).get();
      const Snapshot snapshot{save_info(number),
                              rank,
                              plans.tensors->encoded,
                              plans.values->encoded,
                              std::vector<uint64_t>(plans.tensors->replicas.size()),
                              std::vector<uint64_t>(plans.values->replicas.size())};
      const std::string folder = data_folder(*ranks_store_, snapshot.save);
      ranks_store_->make_folder(folder);
      RankIndex index{snapshot.tensors, snapshot.values, {}};
      for (const uint64_t bytes : index.file_bytes()) {
        ranks_store_->create(join(folder, data_name(snapshot.save.id(), rank, index.block_hashes.size())), bytes);
        index.block_hashes.emplace_back(round_up(bytes, kBlockBytes) / kBlockBytes,
                                        Hash{mix(rank, bytes), mix(bytes, rank)});
      }
      seal(*ranks_store_, snapshot, index, snapshot.bytes(), start);
    }
    return seconds_since(start);
  }

  void save_on_every_rank() {
    const Resolver resolver = spawn_resolver(*system_, log_);
    std::vector<double> seconds(layout_.world_size());
    for (int rank = 0; rank < layout_.world_size(); ++rank) seconds[rank] = save_on(rank, resolver);
    std::ranges::sort(seconds);
    note("A rank plans and indexes a later save", format_seconds(seconds[seconds.size() / 2]));
    note("Storage calls of a rank for a save", ranks_store_->calls / kSaves / seconds.size());
    ::sync();  // Each rank would have synced its own.
  }

  void commit(const Committer& committer, int64_t number) {
    committers_store_->calls = committers_store_->bytes_read = 0;
    const auto start = Clock::now();
    const SaveFigures figures = committer.ask(TryCommit{save_info(number).id()}).get().value_or(SaveFigures());
    const std::string cost = concat(format_seconds(seconds_since(start)), ", ", committers_store_->calls.load(),
                                    " calls, ", format_bytes(committers_store_->bytes_read), " read");
    if (number == 1) note("First commit", cost);
    if (number != kSaves) return;
    note("Later commit", cost);
    note("Checkpoint", format_bytes(figures.bytes), " in ", committers_store_->list(step_folder(number)).size(),
         " files");
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    note("Peak memory of the simulation", format_bytes(usage.ru_maxrss * 1024));  // NOLINT(*-union-access)
  }

  void restore_one_rank() {
    const int rank = (layout_.world_size() / 2) + 11;
    const Description wanted = layout_.tensors(rank);
    ranks_store_->calls = ranks_store_->bytes_read = 0;
    const auto start = Clock::now();
    Checkpoint checkpoint(ranks_store_, step_folder(kSaves), {rank, static_cast<size_t>(layout_.world_size())});
    for (const Described& one : wanted) checkpoint.holder(one.entry.name, rank, &one.entry.chunks[0].box);
    checkpoint.check_sizes();
    note("A rank finds its bytes for a restore", format_seconds(seconds_since(start)), ", ", ranks_store_->calls.load(),
         " calls, ", format_bytes(ranks_store_->bytes_read), " read");
  }

  Layout layout_;
  std::shared_ptr<CountingStore> ranks_store_;
  std::shared_ptr<CountingStore> committers_store_;
  Log log_{"", "error"};
  std::shared_ptr<caf::actor_system> system_ = make_actor_system();
  std::vector<std::vector<Holding>> holdings_;
  std::vector<std::vector<Duty>> duties_;
  Column column_;
};

int run(int argc, char** argv) {
  CLI::App app("Simulates saves of a 405B-parameter model on 8 x 16 x SHARDS ranks");
  std::filesystem::path parent = "runs";
  std::vector<int> shard_counts{8, 32, 128};
  app.add_option("--folder", parent, "A folder on the disk to measure");
  app.add_option("--shards", shard_counts, "The sizes of the FSDP dimension")->check(CLI::Range(1, 128));
  CLI11_PARSE(app, argc, argv);

  const std::filesystem::path folder = parent / "stillframe-scale";
  std::vector<Column> columns;
  for (const int shards : shard_counts) {
    std::filesystem::remove_all(folder);
    columns.push_back(Simulation({.shards = shards}, folder).run());
  }
  std::filesystem::remove_all(folder);
  for (size_t row = 0; row < columns[0].size(); ++row) {
    std::cout << "| " << columns[0][row].first;
    for (const Column& column : columns) std::cout << " | " << column[row].second;
    std::cout << " |\n";
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace stillframe

int main(int argc, char** argv) {
  try {
    return stillframe::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
