#include "cli/comparison.hpp"

#include <cmath>
#include <cstring>
#include <numeric>
#include <thread>
#include <utility>

#include "cli/elements.hpp"
#include "cli/terminal.hpp"
#include "core/parallel.hpp"

namespace stillframe {
namespace {

constexpr uint64_t kBatchBytes = 32 * kMiB;
constexpr int64_t kSliceElements = 1 << 18;
// Both sides of a tile stay in the first-level cache, and it holds whole elements of any dtype.
constexpr size_t kTile = 1024;
constexpr size_t kLanes = 8;

using Tile = std::array<double, kTile>;

struct Slice {
  Comparison* comparison = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  std::array<uint64_t, 2> offsets{};
};

const Entry& either(const Comparison& comparison) {
  return *(comparison.holders[0] != nullptr ? comparison.holders[0] : comparison.holders[1]);
}

int64_t components_of(const Entry& entry) { return entry.item_bytes / widener_of(entry).component_bytes; }

// Separate sums let the compiler use vectors. Tiles end in zeros.
double sum_of_squares(const Tile& values, size_t count) {
  std::array<double, kLanes> sums{};
  for (const double* next = values.data(); next < values.data() + count;) {
    for (double& sum : sums) {
      sum += *next * *next;
      ++next;
    }
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void count_non_finite(std::span<const double> values, int64_t first_component, int64_t components, NonFinite& found) {
  for (int64_t position = first_component; const double value : values) {
    if (!std::isfinite(value)) {
      ++(std::isnan(value) ? found.nans : found.infinities);
      found.first = std::min(found.first, position / components);
    }
    ++position;
  }
}

void add_changes(const std::array<Tile, 2>& tiles, size_t count, bool all_finite, Comparison& figures) {
  Tile change{};
  const std::span before = std::span(tiles[0]).first(count);
  const std::span after = std::span(tiles[1]).first(count);
  std::ranges::transform(after, before, change.begin(), [](double a, double b) { return std::abs(a - b); });
  if (!all_finite) std::ranges::replace_if(change, [](double value) { return !std::isfinite(value); }, 0);
  figures.squared_change += sum_of_squares(change, count);
  figures.largest_change = std::max(figures.largest_change, std::ranges::max(change));
}

template <class Word>
int64_t count_different(const char* before, const char* after, size_t count) {
  int64_t different = 0;
  for (size_t i = 0; i < count; ++i)
    different +=
        static_cast<int>(std::memcmp(before + (i * sizeof(Word)), after + (i * sizeof(Word)), sizeof(Word)) != 0);
  return different;
}

// By their bits, since doubles cannot tell all 64-bit integers apart.
int64_t count_different(const char* before, const char* after, size_t count, int64_t item_bytes) {
  if (std::memcmp(before, after, count * item_bytes) == 0) return 0;
  if (item_bytes == 2) return count_different<uint16_t>(before, after, count);
  if (item_bytes == 4) return count_different<uint32_t>(before, after, count);
  if (item_bytes == 8) return count_different<uint64_t>(before, after, count);
  return item_bytes == 16 ? count_different<__uint128_t>(before, after, count)
                          : count_different<uint8_t>(before, after, count * item_bytes);
}

Comparison measure(const Slice& slice, const std::array<const char*, 2>& data) {
  const auto& holders = slice.comparison->holders;
  const Entry& entry = either(*slice.comparison);
  const bool paired = holders[0] != nullptr && holders[1] != nullptr;
  const bool same_dtype = paired && holders[0]->dtype == holders[1]->dtype;
  const int64_t components = components_of(entry);
  const size_t total = (slice.end - slice.begin) * components;
  Comparison figures;
  if (same_dtype) figures.changed = count_different(data[0], data[1], slice.end - slice.begin, entry.item_bytes);
  const std::array wideners{widener_of(holders[0] != nullptr ? *holders[0] : entry),
                            widener_of(holders[1] != nullptr ? *holders[1] : entry)};
  std::array<Tile, 2> tiles{};
  for (size_t at = 0; at < total; at += kTile) {
    const size_t count = std::min(kTile, total - at);
    bool all_finite = true;
    for (const size_t side : {0, 1}) {
      if (holders.at(side) == nullptr) continue;
      Tile& tile = tiles.at(side);
      wideners.at(side).widen(data.at(side) + (at * wideners.at(side).component_bytes), count, tile.data());
      std::ranges::fill(std::span(tile).subspan(count), 0);
      double squares = sum_of_squares(tile, count);
      if (!std::isfinite(squares)) {
        all_finite = false;
        count_non_finite(std::span(tile).first(count), (slice.begin * components) + static_cast<int64_t>(at),
                         components, figures.non_finite.at(side));
        squares = std::accumulate(tile.begin(), tile.end(), 0.0, [](double sum, double value) {
          return std::isfinite(value) ? sum + (value * value) : sum;
        });
      }
      if (side == 0) figures.squared_before += squares;
    }
    if (paired && (!same_dtype || figures.changed > 0)) add_changes(tiles, count, all_finite, figures);
    for (size_t i = 0; paired && !same_dtype && i < count; ++i) {
      const double before = tiles[0].at(i);
      const double after = tiles[1].at(i);
      figures.changed += static_cast<int>(before != after && !(std::isnan(before) && std::isnan(after)));
    }
  }
  return figures;
}

std::vector<std::vector<Slice>> plan_batches(std::vector<Comparison>& comparisons, uint64_t& total_bytes) {
  std::vector<std::vector<Slice>> batches;
  std::array<uint64_t, 2> used{kBatchBytes, kBatchBytes};
  for (Comparison& comparison : comparisons) {
    const int64_t elements = volume(either(comparison).shape);
    for (int64_t begin = 0; begin < elements; begin += kSliceElements) {
      if (std::max(used[0], used[1]) >= kBatchBytes) {
        batches.emplace_back();
        used = {};
      }
      const Slice& slice =
          batches.back().emplace_back(Slice{&comparison, begin, std::min(elements, begin + kSliceElements), used});
      for (const size_t side : {0, 1}) {
        const Entry* holder = comparison.holders.at(side);
        const uint64_t bytes = holder == nullptr ? 0 : (slice.end - slice.begin) * holder->item_bytes;
        used.at(side) += bytes;
        total_bytes += bytes;
      }
    }
  }
  return batches;
}

}  // namespace

bool are_comparable(const Entry& before, const Entry& after) {
  if (before.shape != after.shape) return false;
  return before.dtype == after.dtype ? before.item_bytes == after.item_bytes
                                     : components_of(before) == components_of(after);
}

void Comparison::merge(const Comparison& part) {
  changed += part.changed;
  largest_change = std::max(largest_change, part.largest_change);
  squared_change += part.squared_change;
  squared_before += part.squared_before;
  for (const size_t side : {0, 1}) {
    NonFinite& own = non_finite.at(side);
    const NonFinite& other = part.non_finite.at(side);
    own = {own.nans + other.nans, own.infinities + other.infinities, std::min(own.first, other.first)};
  }
}

void compare(const std::array<Checkpoint*, 2>& checkpoints, std::vector<Comparison>& comparisons) {
  uint64_t total_bytes = 0;
  const auto batches = plan_batches(comparisons, total_bytes);
  Progress progress("comparing", total_bytes);
  // One batch is read while the one before it is measured.
  std::array<Scratch, 4> memory;
  const auto buffer = [&](size_t batch, size_t side) {
    return memory.at((2 * (batch % 2)) + side).reserve(kBatchBytes + (16 * kSliceElements));
  };
  const auto read = [&](size_t batch) {
    run_in_parallel(batch < batches.size() ? 2 : 0, 2, [&](size_t side, size_t) {
      Gathering gathering;
      for (const Slice& slice : batches[batch]) {
        const Entry* holder = slice.comparison->holders.at(side);
        if (holder == nullptr) continue;
        gathering.add(*holder, slice.begin, slice.end, holder->dtype, buffer(batch, side) + slice.offsets.at(side));
        progress.advance((slice.end - slice.begin) * holder->item_bytes);
      }
      gathering.read_from(*checkpoints.at(side));
    });
  };
  read(0);
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    const std::vector<Slice>& slices = batches[batch];
    const std::array data{buffer(batch, 0), buffer(batch, 1)};
    auto next = std::async(std::launch::async, read, batch + 1);
    std::vector<Comparison> parts(slices.size());
    run_in_parallel(slices.size(), std::min(std::thread::hardware_concurrency(), 8U), [&](size_t i, size_t) {
      parts[i] = measure(slices[i], {data[0] + slices[i].offsets[0], data[1] + slices[i].offsets[1]});
    });
    for (size_t i = 0; i < slices.size(); ++i) slices[i].comparison->merge(parts[i]);
    next.get();
  }
}

}  // namespace stillframe
