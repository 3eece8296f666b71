#include "storage/lease.hpp"

#include <condition_variable>
#include <utility>

#include "core/error.hpp"
#include "storage/run_folder.hpp"

namespace stillframe {
namespace {

constexpr int kBeatsPerExpiry = 10;
// A job that is being restarted elsewhere gets this long to notice that its trainers are gone.
constexpr int kBeatsOfGrace = 3;

std::string lease_folder() { return join(kControlFolder, "lease"); }
std::string lease_file(int64_t epoch, std::string_view suffix = "") {
  return join(lease_folder(), concat(epoch, suffix));
}
int64_t epoch_of(std::string_view name) { return parse_count(name.substr(0, name.find('.'))).value_or(0); }

}  // namespace

Lease::Lease(Store& store, std::string holder, Clock::duration expiry)
    : store_(&store), holder_(std::move(holder)), expiry_(expiry) {}

Lease::Record Lease::newest_record() const {
  const std::vector<std::string> names = store_->list(lease_folder());
  Record record;
  for (const std::string& name : names) record.epoch = std::max(record.epoch, epoch_of(name));
  const std::string holder_prefix = concat(record.epoch, ".holder.");
  for (const std::string& name : names) {
    if (epoch_of(name) != record.epoch) continue;
    if (name.starts_with(holder_prefix)) record.holder = name.substr(holder_prefix.size());
    record.finishing |= name.ends_with(".finishing");
    record.released |= name.ends_with(".released");
  }
  return record;
}

Lease::Attempt Lease::try_acquire() {
  const Record record = newest_record();
  if (record.epoch == 0 || record.released || record.holder == holder_) return take(record.epoch + 1);
  rival_ = record.holder;
  const auto heartbeat = store_->status(lease_file(record.epoch));
  if (record.epoch != sighting_.epoch) {
    sighting_ = {record.epoch, heartbeat, Clock::now(), 0};
  } else if (heartbeat != sighting_.heartbeat) {
    sighting_ = {record.epoch, heartbeat, Clock::now(), sighting_.beats + 1};
  }
  if (Clock::now() - sighting_.changed > expiry_) return take(record.epoch + 1);
  if (sighting_.beats < kBeatsOfGrace || record.finishing) return Attempt::wait;
  sighting_ = {};
  return Attempt::in_use;
}

Lease::Attempt Lease::take(int64_t epoch) {
  heartbeat_ = {};
  epoch_ = 0;
  store_->make_folder(lease_folder());
  if (!store_->create_marker(lease_file(epoch))) return Attempt::wait;
  store_->create_marker(lease_file(epoch, ".holder." + holder_));
  // A slow contender can create an old epoch's file again after a newer holder cleared it.
  if (newest_record().epoch != epoch) return Attempt::wait;
  for (const std::string& name : store_->list(lease_folder())) {
    if (epoch_of(name) < epoch) store_->remove(join(lease_folder(), name));
  }
  epoch_ = epoch;
  heartbeat_ = std::jthread([this, epoch](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any timer;
    while (!timer.wait_for(lock, stop, expiry_ / kBeatsPerExpiry, [&] { return stop.stop_requested(); })) {
      try {
        store_->touch(lease_file(epoch));
      } catch (const Error&) {
        continue;  // If missed beats cost the lease, check() says so.
      }
    }
  });
  return Attempt::acquired;
}

void Lease::check() const {
  const Record record = newest_record();
  if (held() && record.epoch == epoch_ && record.holder == holder_) return;
  throw Error("this job no longer holds the lease on ", store_->locate(""), ": ",
              record.epoch == 0 ? "the folder was deleted or moved" : "another job took it (" + record.holder + ")");
}

void Lease::mark_finishing() {
  if (held() && newest_record().holder == holder_) store_->create_marker(lease_file(epoch_, ".finishing"));
}

void Lease::release() {
  heartbeat_ = {};
  const int64_t epoch = std::exchange(epoch_, 0);
  if (epoch != 0 && newest_record().holder == holder_) store_->create_marker(lease_file(epoch, ".released"));
}

}  // namespace stillframe
