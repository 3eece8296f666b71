#include "storage/dcp_item.hpp"

#include <algorithm>
#include <map>

#include "storage/torch_writer.hpp"

namespace stillframe {
namespace {

struct Frame {
  std::string header;
  std::string trailer;
};

Frame make_frame(const Entry& entry, const Box& box) {
  ZipWriter zip;
  Frame frame{zip.member(entry.is_value() ? "a/data.pkl" : "a/data/0", entry.bytes_of(box)), ""};
  if (!entry.is_value()) {
    PickleWriter out;
    pickle_tensor(out, entry.dtype, box.size, "0", entry.bytes_of(box));
    const std::string pickle = out.finish();
    frame.trailer = zip.member("a/data.pkl", pickle.size()) + pickle;
  }
  frame.trailer += zip.member("a/version", 2) + "3\n";
  frame.trailer += zip.end();
  return frame;
}

}  // namespace

Margins item_margins(const Entry& entry) {
  thread_local std::map<std::pair<std::string, size_t>, Margins> known;
  const auto [found, added] = known.try_emplace({entry.dtype, entry.shape.size()});
  if (added) {
    const Frame frame = make_frame(entry, whole(Dims(entry.shape.size(), 1)));
    found->second = {frame.header.size(), frame.trailer.size()};
  }
  return found->second;
}

void frame_items(const Plan& plan, char* image) {
  std::vector<uint64_t> file_starts{0};
  for (const uint64_t bytes : plan.file_bytes) file_starts.push_back(file_starts.back() + bytes);
  std::map<std::pair<std::string_view, Dims>, Frame> frames;
  std::vector<std::tuple<uint64_t, uint64_t, const Frame*>> items;
  for (const Entry& entry : plan.entries) {
    for (const Chunk& chunk : entry.chunks) {
      if (!chunk.written()) continue;
      const auto [found, added] = frames.try_emplace({entry.dtype, chunk.box.size});
      if (added) found->second = make_frame(entry, chunk.box);
      items.emplace_back(file_starts[chunk.file] + chunk.offset, entry.bytes_of(chunk.box), &found->second);
    }
  }
  std::ranges::sort(items);
  // Gaps are cleared, or leftovers of earlier snapshots and of device memory would reach the file.
  char* end = image;
  for (const auto& [offset, bytes, frame] : items) {
    char* header = image + offset - frame->header.size();
    std::fill(end, header, 0);
    std::ranges::copy(frame->header, header);
    end = std::ranges::copy(frame->trailer, image + offset + bytes).out;
  }
  std::fill(end, image + file_starts.back(), 0);
}

}  // namespace stillframe
