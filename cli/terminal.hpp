#pragma once

#include <atomic>
#include <mutex>
#include <nlohmann/json.hpp>

#include "core/basics.hpp"
#include "core/text.hpp"

/// All that commands print goes through here, where text from files is made harmless.
namespace stillframe {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

void print_line(std::string_view text);
/// In ASCII, on one line.
std::string dump_json(const Json& value);
void print_json(const Json& value);
/// The first row is the heading.
void print_table(std::vector<Row> rows);
/// Local time, to the second.
std::string format_time(int64_t seconds_since_1970);

/// A bar on standard error, if that is a terminal. Any thread may advance it.
class Progress : Immovable {
 public:
  Progress(std::string activity, uint64_t total_bytes);
  ~Progress();

  void advance(uint64_t bytes);
  double seconds() const { return seconds_since(start_); }

 private:
  std::string activity_;
  uint64_t total_;
  bool visible_;
  Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  uint64_t done_ = 0;
  Clock::time_point next_drawing_;
};

}  // namespace stillframe
