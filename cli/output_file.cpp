#include "cli/output_file.hpp"

#include <future>
#include <utility>

#include "cli/elements.hpp"

namespace stillframe {
namespace {

constexpr uint64_t kStretchBytes = 64 * kMiB;

}  // namespace

OutputFile& OutputFile::add(std::string text) {
  const uint64_t offset = std::exchange(bytes_, bytes_ + text.size());
  pieces_.push_back({offset, bytes_, std::move(text)});
  return *this;
}

OutputFile& OutputFile::add(const Exported& tensor) {
  const uint64_t offset = std::exchange(bytes_, bytes_ + tensor.bytes());
  pieces_.push_back({offset, bytes_, "", &tensor});
  return *this;
}

void OutputFile::fill(Checkpoint& checkpoint, uint64_t begin, std::span<char> stretch) const {
  const uint64_t end = begin + stretch.size();
  Gathering gathering;
  for (auto piece = std::ranges::upper_bound(pieces_, begin, {}, &Piece::end);
       piece != pieces_.end() && piece->offset < end; ++piece) {
    const auto first = static_cast<int64_t>(std::max(piece->offset, begin) - piece->offset);
    const auto last = static_cast<int64_t>(std::min(piece->end, end) - piece->offset);
    char* to = stretch.data() + (piece->offset + first - begin);
    if (const Exported* tensor = piece->tensor) {
      gathering.add(*tensor->holder, first / tensor->item_bytes, last / tensor->item_bytes, tensor->dtype, to);
    } else {
      piece->text.copy(to, last - first, first);
    }
  }
  gathering.read_from(checkpoint);
}

void OutputFile::write(Checkpoint& checkpoint, Store& store, const std::string& path, Progress& progress) const {
  const auto writer = store.create(path, bytes_);
  const uint64_t stretch_bytes = round_up(std::min(kStretchBytes, bytes_), writer->unit());
  std::array<Scratch, 2> memory;
  std::future<void> writing;
  for (uint64_t begin = 0; begin < bytes_; begin += stretch_bytes) {
    const uint64_t bytes = std::min(stretch_bytes, bytes_ - begin);
    const std::span stretch(memory.at(begin / stretch_bytes % 2).reserve(bytes), bytes);
    fill(checkpoint, begin, stretch);
    if (writing.valid()) writing.get();
    writing = std::async(std::launch::async, [&, stretch] {
      writer->append(stretch, [&](uint64_t, Bytes part) { progress.advance(part.size()); });
    });
  }
  if (writing.valid()) writing.get();
  writer->finish();
}

}  // namespace stillframe
