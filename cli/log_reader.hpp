#pragma once

#include <functional>
#include <string>

#include "core/basics.hpp"

namespace stillframe {

/// One line of an actor's log. Numbers that it lacks are -1.
struct Logged {
  double time = 0;
  std::string actor;
  std::string event;
  std::string message;
  int64_t rank = -1;
  int64_t step = -1;
  int64_t bytes = -1;
  int64_t world_size = -1;
  double seconds = -1;
  double waited = -1;
};

/// The events in a folder's logs, rotated ones included, oldest first. It passes over lines that are torn.
std::vector<Logged> read_logs(const std::string& folder);

/// The events in Chrome's trace format, which Perfetto opens: a process for each rank, a thread for each actor.
std::string render_trace(const std::vector<Logged>& events);

}  // namespace stillframe
