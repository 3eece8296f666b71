#include "storage/zip_reader.hpp"

#include "core/error.hpp"

namespace stillframe {
namespace {

constexpr uint64_t kEndRecordBytes = 22;
constexpr uint64_t kZip64LocatorBytes = 20;
constexpr uint64_t kZip64EndRecordBytes = 56;
constexpr uint64_t kDirectoryRecordBytes = 46;
constexpr uint64_t kLocalHeaderBytes = 30;
constexpr uint64_t kSeeZip64 = 0xffffffff;
constexpr uint64_t kReadAhead = 16384;

void expect(bool condition) {
  if (!condition) throw Damage("an item is not an intact, uncompressed torch.save archive");
}

std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t count) {
  expect(offset <= bytes.size() && count <= bytes.size() - offset);
  return bytes.substr(offset, count);
}

uint64_t field(std::string_view bytes, uint64_t offset, uint64_t width) {
  return little_endian(slice(bytes, offset, width));
}

std::string_view zip64_fields(std::string_view extra) {
  while (!extra.empty()) {
    const std::string_view body = slice(extra, 4, field(extra, 2, 2));
    if (field(extra, 0, 2) == 1) return body;
    extra.remove_prefix(4 + body.size());
  }
  return {};
}

}  // namespace

ZipReader::ZipReader(const Reader& file, uint64_t start, uint64_t bytes) : file_(&file), start_(start), bytes_(bytes) {
  const uint64_t tail = std::min(bytes, kReadAhead);
  fetch(bytes - tail, tail);
  const std::string_view end = fetch(bytes - kEndRecordBytes, kEndRecordBytes);
  expect(end.starts_with("PK\5\6"));
  uint64_t size = field(end, 12, 4);
  uint64_t offset = field(end, 16, 4);
  if (offset == kSeeZip64) {
    const uint64_t at = field(fetch(bytes - kEndRecordBytes - kZip64LocatorBytes, kZip64LocatorBytes), 8, 8);
    const std::string_view end64 = fetch(at, kZip64EndRecordBytes);
    size = field(end64, 40, 8);
    offset = field(end64, 48, 8);
  }
  read_directory(fetch(offset, size));
}

void ZipReader::read_directory(std::string_view directory) {
  uint64_t unclaimed = bytes_;
  while (!directory.empty()) {
    expect(directory.starts_with("PK\1\2") && field(directory, 10, 2) == 0);
    const std::string_view name = slice(directory, kDirectoryRecordBytes, field(directory, 28, 2));
    const std::string_view extra = slice(directory, kDirectoryRecordBytes + name.size(), field(directory, 30, 2));
    uint64_t wide_fields = 0;
    const auto widened = [&](uint64_t offset) {
      const uint64_t value = field(directory, offset, 4);
      return value == kSeeZip64 ? field(zip64_fields(extra), 8 * wide_fields++, 8) : value;
    };
    const uint64_t size = widened(24);
    expect(widened(20) == size && size <= unclaimed);
    unclaimed -= size;
    members_[std::string(name.substr(name.find('/') + 1))] = {widened(42), size};
    directory.remove_prefix(
        slice(directory, 0, kDirectoryRecordBytes + name.size() + extra.size() + field(directory, 32, 2)).size());
  }
}

std::string_view ZipReader::fetch(uint64_t offset, uint64_t bytes) {
  expect(offset <= bytes_ && bytes <= bytes_ - offset);
  if (offset < fetched_at_ || offset + bytes > fetched_at_ + fetched_.size()) {
    fetched_ = file_->read(start_ + offset, std::max(bytes, std::min(kReadAhead, bytes_ - offset)), scratch_);
    fetched_at_ = offset;
  }
  return slice({fetched_.data(), fetched_.size()}, offset - fetched_at_, bytes);
}

std::vector<std::string> ZipReader::names() const {
  std::vector<std::string> names;
  names.reserve(members_.size());
  for (const auto& [name, member] : members_) names.push_back(name);
  return names;
}

std::pair<uint64_t, uint64_t> ZipReader::locate(const std::string& name) {
  const auto found = members_.find(name);
  expect(found != members_.end());
  const Member& member = found->second;
  const std::string_view header = fetch(member.header, kLocalHeaderBytes);
  const uint64_t offset = member.header + kLocalHeaderBytes + field(header, 26, 2) + field(header, 28, 2);
  expect(header.starts_with("PK\3\4") && offset <= bytes_ && member.bytes <= bytes_ - offset);
  return {start_ + offset, member.bytes};
}

std::string ZipReader::read(const std::string& name) {
  const auto [offset, bytes] = locate(name);
  return std::string(fetch(offset - start_, bytes));
}

}  // namespace stillframe
