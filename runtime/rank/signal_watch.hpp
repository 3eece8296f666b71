#pragma once

#include <vector>

#include "core/basics.hpp"
#include "storage/descriptor.hpp"

namespace stillframe {

/// Catches signals below Python, so that they are noticed while the trainer is inside a collective.
/// Handlers that were installed earlier still run. A signal's default action does not.
class SignalWatch : Immovable {
 public:
  explicit SignalWatch(std::vector<int> signals);
  ~SignalWatch();

  /// Readable while a signal waits to be taken.
  int descriptor() const { return read_end_.get(); }
  /// The number of a watched signal that has arrived since the last call, or 0.
  int take();

 private:
  std::vector<int> signals_;
  Descriptor read_end_;
  Descriptor write_end_;
};

/// Does what the signal would have done without any watch, if that was to end the process.
void die_as_by_default(int signal);

}  // namespace stillframe
