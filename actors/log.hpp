#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/text.hpp"

namespace spdlog {
class logger;
}

namespace stillframe {

enum class Level : uint8_t { debug, info, warning, error };

struct Event {
  Level level = Level::info;
  /// A word for programs, such as "wrote".
  std::string kind;
  /// A sentence for people.
  std::string message;
  std::optional<int64_t> step;
  std::optional<uint64_t> bytes;
  std::optional<double> seconds;
  /// How long training stood still for it.
  std::optional<double> waited;
  std::optional<int> world_size;
};

/// One actor's voice in its process's JSON-lines file. Copies share the file. It never throws: a
/// full disk must not take the error about it along.
class Log {
 public:
  /// With an empty path, only `announce` is heard.
  Log(const std::string& path, const std::string& level);

  Log as(std::string actor, std::optional<int> rank) const;
  void write(const Event& event) const;
  /// Writes the event, and prints it as a readable line on standard error.
  void announce(const Event& event) const;

 private:
  std::shared_ptr<spdlog::logger> file_;
  Level level_;
  std::string actor_;
  std::optional<int> rank_;
};

}  // namespace stillframe
