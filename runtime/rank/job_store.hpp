#pragma once

#include <memory>
#include <string>

#include "core/basics.hpp"

namespace stillframe {

/// The key-value store that all ranks of a job reach. Its methods throw Error if it is lost.
class JobStore : Immovable {
 public:
  virtual ~JobStore() = default;

  /// A connection of its own, for a thread that blocks on it.
  virtual std::unique_ptr<JobStore> clone() = 0;
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Sets an absent key. Returns the value that the key has afterwards.
  virtual std::string set_if_absent(const std::string& key, const std::string& value) = 0;
  virtual void append(const std::string& key, const std::string& value) = 0;
  virtual int64_t add(const std::string& key, int64_t amount) = 0;
  virtual bool has(const std::string& key) = 0;
  virtual std::string get(const std::string& key) = 0;
  /// Like `get`, but it sleeps for as long as the key is absent.
  virtual std::string await(const std::string& key) = 0;
  virtual void remove(const std::string& key) = 0;
};

}  // namespace stillframe
