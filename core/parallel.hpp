#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace stillframe {

/// Calls `work(task, worker)` for every task on up to `workers` threads, the caller's among them.
/// The first exception stops the remaining tasks and is rethrown.
template <class Work>
void run_in_parallel(size_t tasks, size_t workers, const Work& work) {
  std::atomic<size_t> next = 0;
  const auto run = [&](size_t worker) {
    try {
      for (size_t task = next++; task < tasks; task = next++) work(task, worker);
    } catch (...) {
      next = tasks;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t worker = 1; worker < std::min(workers, tasks); ++worker) {
    helpers.push_back(std::async(std::launch::async, run, worker));
  }
  run(0);
  for (auto& helper : helpers) helper.get();
}

}  // namespace stillframe
