#include "storage/pickle_writer.hpp"

#include <bit>
#include <utility>

namespace stillframe {

void append_little_endian(std::string& out, uint64_t value, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i, value >>= 8) out += static_cast<char>(value & 0xff);
}

PickleWriter& PickleWriter::raw(std::string_view bytes) {
  bytes_ += bytes;
  return *this;
}

PickleWriter& PickleWriter::text(std::string_view value) {
  append_little_endian(raw("X").bytes_, value.size(), 4);
  return raw(value);
}

PickleWriter& PickleWriter::integer(int64_t value) {
  const bool small = std::in_range<int32_t>(value);
  append_little_endian(raw(small ? "J" : "\x8a\x08").bytes_, value, small ? 4 : 8);
  return *this;
}

PickleWriter& PickleWriter::real(double value) {
  append_little_endian(raw("G").bytes_, __builtin_bswap64(std::bit_cast<uint64_t>(value)), 8);
  return *this;
}

PickleWriter& PickleWriter::integers(const Dims& values) {
  mark();
  for (const int64_t value : values) integer(value);
  return end_tuple();
}

PickleWriter& PickleWriter::global(std::string_view module, std::string_view name) {
  return raw("c").raw(module).raw("\n").raw(name).raw("\n");
}

PickleWriter& PickleWriter::shared_text(std::string_view value) {
  return recall(value) ? *this : text(value).remember(value);
}

PickleWriter& PickleWriter::shared_global(std::string_view module, std::string_view name) {
  return recall(name) ? *this : global(module, name).remember(name);
}

bool PickleWriter::recall(std::string_view key) {
  const auto found = memo_.find(key);
  if (found == memo_.end()) return false;
  const bool small = found->second < 256;
  append_little_endian(raw(small ? "h" : "j").bytes_, found->second, small ? 1 : 4);
  return true;
}

PickleWriter& PickleWriter::remember(std::string_view key) {
  append_little_endian(raw("r").bytes_, memo_.size(), 4);
  memo_.emplace(key, memo_.size());
  return *this;
}

}  // namespace stillframe
