#include "actors/log.hpp"

#include <spdlog/fmt/chrono.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/rotating_file_sink.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace stillframe {
namespace {

constexpr std::array<std::string_view, 4> kLevelNames{"debug", "info", "warning", "error"};
constexpr size_t kMaxFileBytes = size_t{16} << 20;
constexpr size_t kOlderFiles = 2;

std::string dump(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Log::Log(const std::string& path, const std::string& level)
    : level_(static_cast<Level>(std::ranges::find(kLevelNames, level) - kLevelNames.begin())) {
  if (path.empty()) return;
  try {
    file_ = std::make_shared<spdlog::logger>(
        "", std::make_shared<spdlog::sinks::rotating_file_sink_mt>(path, kMaxFileBytes, kOlderFiles));
    file_->set_pattern("%v");
    file_->flush_on(spdlog::level::trace);
    file_->set_error_handler([](const std::string&) {});
  } catch (const spdlog::spdlog_ex& error) {
    as("log", std::nullopt).announce({Level::warning, "no_log", error.what()});
  }
}

Log Log::as(std::string actor, std::optional<int> rank) const {
  Log log = *this;
  log.actor_ = std::move(actor);
  log.rank_ = rank;
  return log;
}

void Log::write(const Event& event) const {
  if (!file_ || event.level < level_) return;
  nlohmann::ordered_json line{
      {"time", std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count()},
      {"level", kLevelNames.at(static_cast<size_t>(event.level))},
      {"actor", actor_},
      {"event", event.kind}};
  if (rank_) line["rank"] = *rank_;
  if (event.step) line["step"] = *event.step;
  if (event.bytes) line["bytes"] = *event.bytes;
  if (event.seconds) line["seconds"] = *event.seconds;
  if (event.waited) line["waited"] = *event.waited;
  if (event.world_size) line["world_size"] = *event.world_size;
  line["message"] = event.message;
  file_->log(spdlog::level::info, dump(line));
}

void Log::announce(const Event& event) const {
  write(event);
  if (event.level < level_) return;
  const std::string severity =
      event.level > Level::info ? concat(kLevelNames.at(static_cast<size_t>(event.level)), ": ") : "";
  const std::string line =
      fmt::format("{:%T} stillframe: {}{}\n", fmt::localtime(std::time(nullptr)), severity, printable(event.message));
  std::ignore = std::fputs(line.c_str(), stderr);
}

}  // namespace stillframe
