#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace stillframe {

using Clock = std::chrono::steady_clock;

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

/// "2.19 GB"
std::string format_bytes(uint64_t bytes);
/// "1.02 s" or "3.4 ms"
std::string format_seconds(double seconds);
/// "2.19 GB in 1.02 s (2.15 GB/s)"
std::string format_transfer(uint64_t bytes, double seconds);
/// "[2, 3]"
std::string format_dims(const std::vector<int64_t>& dims);
/// "a, b, c and 4 more"
std::string format_list(const std::vector<std::string>& items);
/// "rank 1" or "ranks 1, 3"
std::string format_ranks(const std::vector<int>& ranks);

/// Names come from users and from files, and must not reach a terminal as control sequences.
std::string printable(std::string_view text);

/// The number that `text` spells in plain decimal digits, with nothing around it.
std::optional<int64_t> parse_count(std::string_view text);
/// 16 random hexadecimal digits.
std::string random_id();

double seconds_since(Clock::time_point start);
Clock::duration to_duration(double seconds);

}  // namespace stillframe
