#include "storage/dcp_item.hpp"

#include <algorithm>
#include <map>

#include "storage/pickle_writer.hpp"

namespace stillframe {
namespace {

struct Frame {
  std::string header;
  std::string trailer;
};

// The fields that a member's local header and its directory record have in common. The CRC is left
// zero: torch does not check it, and the index's hashes cover these bytes.
void append_member_fields(std::string& out, std::string_view name, uint64_t bytes) {
  append_little_endian(out, 20, 2);    // version needed
  append_little_endian(out, 0, 6);     // flags, method, time
  append_little_endian(out, 0x21, 2);  // date
  append_little_endian(out, 0, 4);     // CRC
  append_little_endian(out, bytes, 4);
  append_little_endian(out, bytes, 4);
  append_little_endian(out, name.size(), 2);
  append_little_endian(out, 0, 2);  // extra field
}

std::string tensor_pickle(const Entry& entry, const Box& box) {
  PickleWriter out;
  out.global("torch._utils", "_rebuild_tensor_v3").mark();
  out.mark().text("storage").global("torch.storage", "UntypedStorage").text("0").text("cpu");
  out.integer(static_cast<int64_t>(entry.bytes_of(box))).end_tuple().persistent_id();
  out.integer(0).integers(box.size).integers(row_major_strides(box.size)).no();
  out.global("collections", "OrderedDict").integers({}).call().global("torch", entry.dtype);
  return out.end_tuple().call().finish();
}

Frame make_frame(const Entry& entry, const Box& box) {
  Frame frame;
  std::string directory;
  uint64_t position = 0;
  uint64_t members = 0;
  const auto add_member = [&](std::string& out, std::string_view name, uint64_t bytes) -> std::string& {
    append_member_fields(directory.append("PK\1\2\24\3"), name, bytes);
    append_little_endian(directory.append(10, '\0'), position, 4);
    directory += name;
    const size_t start = out.size();
    append_member_fields(out.append("PK\3\4"), name, bytes);
    position += out.append(name).size() - start + bytes;
    ++members;
    return out;
  };
  add_member(frame.header, entry.is_value() ? "a/data.pkl" : "a/data/0", entry.bytes_of(box));
  if (!entry.is_value()) {
    const std::string pickle = tensor_pickle(entry, box);
    add_member(frame.trailer, "a/data.pkl", pickle.size()) += pickle;
  }
  add_member(frame.trailer, "a/version", 2) += "3\n";
  frame.trailer.append(directory).append("PK\5\6").append(4, '\0');
  append_little_endian(frame.trailer, members, 2);
  append_little_endian(frame.trailer, members, 2);
  append_little_endian(frame.trailer, directory.size(), 4);
  append_little_endian(frame.trailer, position, 4);
  frame.trailer.append(2, '\0');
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
