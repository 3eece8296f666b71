#include <map>

#include "cli/log_reader.hpp"
#include "cli/terminal.hpp"

namespace stillframe {
namespace {

constexpr double kMicroseconds = 1e6;

class Trace {
 public:
  explicit Trace(double origin) : origin_(origin) {}

  /// With a negative duration it is an instant.
  void add(const Logged& event, const std::string& track, const std::string& name, double start, double seconds) {
    // Events without a rank are the committer's. Perfetto keeps process 0 for the kernel.
    const int64_t process = std::max<int64_t>(event.rank, -1) + 2;
    if (threads_[process].empty())
      name_track("process_name", process, 0, event.rank < 0 ? "keeper" : concat("rank ", event.rank));
    const auto [thread, added] = threads_[process].try_emplace(track, thread_count_ + 1);
    if (added) name_track("thread_name", process, ++thread_count_, track);
    Json record{{"name", event.step < 0 ? name : concat(name, " ", event.step)},
                {"ph", seconds < 0 ? "i" : "X"},
                {"pid", process},
                {"tid", thread->second},
                {"ts", (start - origin_) * kMicroseconds},
                {"args", {{"message", event.message}}}};
    if (seconds >= 0) record["dur"] = seconds * kMicroseconds;
    write(record);
  }

  std::string finish() const { return "{\"traceEvents\":[" + records_ + "\n]}\n"; }

 private:
  void name_track(const char* kind, int64_t process, int64_t thread, const std::string& name) {
    write({{"name", kind}, {"ph", "M"}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}});
  }

  void write(const Json& record) { records_.append(records_.empty() ? "\n" : ",\n").append(dump_json(record)); }

  double origin_;
  std::map<int64_t, std::map<std::string, int64_t>> threads_;
  int64_t thread_count_ = 0;
  std::string records_;
};

double start_of(const Logged& event) { return event.time - std::max(event.seconds, 0.0); }

}  // namespace

std::string render_trace(const std::vector<Logged>& events) {
  Trace trace(events.empty() ? 0 : start_of(std::ranges::min(events, {}, start_of)));
  for (const Logged& event : events) {
    if (event.event == "writing") continue;  // "wrote" spans it.
    trace.add(event, event.event == "saved" ? "save" : event.actor, event.event, start_of(event), event.seconds);
    if (event.waited >= 0) trace.add(event, "trainer", "waited for", start_of(event), event.waited);
  }
  return trace.finish();
}

}  // namespace stillframe
