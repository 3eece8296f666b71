#include "storage/torch_writer.hpp"

#include <algorithm>

namespace stillframe {
namespace {

// In a field, the largest value means that ZIP64's records have the true one.
constexpr uint64_t kSeeZip64 = 0xffffffff;
constexpr uint64_t kSeeZip64Count = 0xffff;
constexpr uint64_t kLocalHeaderBytes = 30;

struct Field {
  uint64_t value = 0;
  size_t bytes = 0;
};

std::string& append(std::string& out, std::initializer_list<Field> fields) {
  for (const Field field : fields) append_little_endian(out, field.value, field.bytes);
  return out;
}

// What a member's local header and its directory record have in common.
std::string& append_member_fields(std::string& out, std::string_view name, uint64_t bytes, bool wide, uint64_t extra) {
  const uint64_t version = wide ? 45 : 20;
  const uint64_t size = wide ? kSeeZip64 : bytes;
  constexpr uint64_t kFirstDayOf1980 = 0x21;
  return append(
      out, {{version, 2}, {0, 6}, {kFirstDayOf1980, 2}, {0, 4}, {size, 4}, {size, 4}, {name.size(), 2}, {extra, 2}});
}

}  // namespace

void pickle_tensor(PickleWriter& out, const std::string& dtype, const Dims& shape, const std::string& storage_key,
                   uint64_t bytes) {
  out.global("torch._utils", "_rebuild_tensor_v3").mark();
  out.mark().text("storage").global("torch.storage", "UntypedStorage").text(storage_key).text("cpu");
  out.integer(static_cast<int64_t>(bytes)).end_tuple().persistent_id();
  out.integer(0).integers(shape).integers(row_major_strides(shape)).no();
  out.global("collections", "OrderedDict").integers({}).call().global("torch", dtype).end_tuple().call();
}

std::string ZipWriter::member(std::string_view name, uint64_t bytes, uint64_t alignment) {
  const bool wide = std::max(bytes, position_) >= kSeeZip64;
  std::string extra;
  if (wide) append(extra, {{1, 2}, {24, 2}, {bytes, 8}, {bytes, 8}, {position_, 8}});
  append_member_fields(directory_.append("PK\1\2\24\3"), name, bytes, wide, extra.size()).append(10, '\0');
  append(directory_, {{wide ? kSeeZip64 : position_, 4}}).append(name).append(extra);

  extra.clear();
  if (wide) append(extra, {{1, 2}, {16, 2}, {bytes, 8}, {bytes, 8}});
  if (alignment > 1) {
    const uint64_t unpadded = position_ + kLocalHeaderBytes + name.size() + extra.size() + 4;
    const uint64_t padding = round_up(unpadded, alignment) - unpadded;
    append(extra.append("FB"), {{padding, 2}}).append(padding, '\0');
  }
  std::string header = "PK\3\4";
  append_member_fields(header, name, bytes, wide, extra.size()).append(name).append(extra);
  position_ += header.size() + bytes;
  ++members_;
  return header;
}

std::string ZipWriter::end() const {
  std::string out = directory_;
  const uint64_t size = directory_.size();
  const bool wide = position_ + size >= kSeeZip64 || members_ >= kSeeZip64Count;
  if (wide) {
    append(out.append("PK\6\6"),
           {{44, 8}, {45, 2}, {45, 2}, {0, 8}, {members_, 8}, {members_, 8}, {size, 8}, {position_, 8}});
    append(out.append("PK\6\7"), {{0, 4}, {position_ + size, 8}, {1, 4}});
  }
  const uint64_t count = std::min(members_, kSeeZip64Count);
  return append(
      out.append("PK\5\6"),
      {{0, 4}, {count, 2}, {count, 2}, {std::min(size, kSeeZip64), 4}, {wide ? kSeeZip64 : position_, 4}, {0, 2}});
}

}  // namespace stillframe
