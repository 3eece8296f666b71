#include "core/text.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <iomanip>
#include <random>

namespace stillframe {
namespace {

std::string three_digits(double value) {
  const int decimals = value < 10 ? 2 : static_cast<int>(value < 100);
  return concat(std::fixed, std::setprecision(decimals), value);
}

}  // namespace

std::string format_bytes(uint64_t bytes) {
  constexpr std::array units{" B", " kB", " MB", " GB", " TB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1000 && unit + 1 < units.size(); ++unit) value /= 1000;
  return (unit == 0 ? std::to_string(bytes) : three_digits(value)) + units.at(unit);
}

std::string format_seconds(double seconds) {
  return seconds < 1 ? three_digits(seconds * 1000) + " ms" : three_digits(seconds) + " s";
}

std::string format_transfer(uint64_t bytes, double seconds) {
  const auto rate = static_cast<uint64_t>(static_cast<double>(bytes) / std::max(seconds, 1e-6));
  return concat(format_bytes(bytes), " in ", format_seconds(seconds), " (", format_bytes(rate), "/s)");
}

std::string format_dims(const std::vector<int64_t>& dims) {
  std::string out;
  for (const int64_t dim : dims) out += (out.empty() ? "" : ", ") + std::to_string(dim);
  return "[" + out + "]";
}

std::string format_list(const std::vector<std::string>& items) {
  const size_t shown = std::min<size_t>(items.size(), 12);
  std::string out;
  for (size_t i = 0; i < shown; ++i) out += (i == 0 ? "" : ", ") + items[i];
  return shown == items.size() ? out : concat(out, " and ", items.size() - shown, " more");
}

std::string format_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> numbers;
  numbers.reserve(ranks.size());
  for (const int rank : ranks) numbers.push_back(std::to_string(rank));
  return (ranks.size() == 1 ? "rank " : "ranks ") + format_list(numbers);
}

std::string printable(std::string_view text) {
  const auto byte_at = [&](size_t i) { return i < text.size() ? static_cast<uint8_t>(text[i]) : uint8_t{0}; };
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    const uint8_t byte = byte_at(i);
    const auto length = static_cast<size_t>(std::max(std::countl_one(byte), 1));
    bool plain = byte >= 0x20 && (byte < 0x7f || (byte >= 0xc2 && byte <= 0xf4));
    for (size_t next = 1; plain && next < length; ++next) plain = std::countl_one(byte_at(i + next)) == 1;
    if (plain && (byte != 0xc2 || byte_at(i + 1) >= 0xa0)) {  // U+0080 to U+009F are controls too.
      out += text.substr(i, length);
      i += length - 1;
    } else {
      out += concat("\\x", std::hex, std::setfill('0'), std::setw(2), static_cast<int>(byte));
    }
  }
  return out;
}

std::optional<int64_t> parse_count(std::string_view text) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || text.front() == '-') return std::nullopt;
  return value;
}

std::string random_id() {
  std::random_device source;
  return concat(std::hex, std::setfill('0'), std::setw(8), source(), std::setw(8), source());
}

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

Clock::duration to_duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

}  // namespace stillframe
