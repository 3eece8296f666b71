#include "cli/terminal.hpp"

#include <unistd.h>

#include <iomanip>
#include <iostream>

namespace stillframe {
namespace {

constexpr size_t kBarWidth = 30;
// One enormous name must not pad every other row.
constexpr size_t kWidestColumn = 160;
constexpr std::string_view kClearLine = "\r\x1b[K";

size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

void print_line(std::string_view text) { std::cout << printable(text) << '\n'; }

std::string dump_json(const Json& value) { return value.dump(-1, ' ', true, Json::error_handler_t::replace); }

void print_json(const Json& value) { std::cout << dump_json(value) << '\n'; }

void print_table(std::vector<Row> rows) {
  std::vector<size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(width_of(row[i] = printable(row[i])), kWidestColumn));
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      line.append(row[i]).append(2 + widths[i] - std::min(widths[i], width_of(row[i])), ' ');
    std::cout << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

std::string format_time(int64_t seconds_since_1970) {
  std::tm fields{};
  return localtime_r(&seconds_since_1970, &fields) == nullptr ? "?" : concat(std::put_time(&fields, "%F %T"));
}

Progress::Progress(std::string activity, uint64_t total_bytes)
    : activity_(std::move(activity)),
      total_(std::max<uint64_t>(total_bytes, 1)),
      visible_(::isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (visible_) std::cerr << kClearLine;
}

void Progress::advance(uint64_t bytes) {
  if (!visible_) return;
  const std::scoped_lock lock(mutex_);
  done_ = std::min(done_ + bytes, total_);
  if (Clock::now() < next_drawing_) return;
  next_drawing_ = Clock::now() + std::chrono::milliseconds(100);
  const size_t filled = done_ * kBarWidth / total_;
  std::cerr << concat(kClearLine, activity_, " [", std::string(filled, '#'), std::string(kBarWidth - filled, '.'), "] ",
                      done_ * 100 / total_, "% ", format_transfer(done_, seconds()));
}

}  // namespace stillframe
