#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/basics.hpp"
#include "core/text.hpp"
#include "storage/s3_access.hpp"

namespace stillframe {

struct S3Request {
  std::string method;
  std::string key;
  std::map<std::string, std::string> query;
  std::vector<std::string> headers;
  Bytes body;
  /// Takes a successful answer's body, if it is not empty.
  std::span<char> into;
  /// The transfer stops after this many bytes of a body.
  uint64_t limit = 64 * kMiB;
};

struct S3Response {
  /// 0 if no answer came.
  int64_t status = 0;
  std::string body;
  uint64_t received = 0;
  uint64_t content_length = 0;
  std::string etag;
  std::string bucket_region;
  /// S3's word for the error, such as "NoSuchKey", and a sentence about it.
  std::string code;
  std::string message;
  /// An earlier attempt may have taken effect.
  bool retried = false;

  bool succeeded() const { return status / 100 == 2 && code.empty(); }
};

/// Signed requests to one bucket, from any number of threads, on connections that stay open.
class S3Client : Immovable {
 public:
  /// One client serves a process, since finding credentials takes far longer than a request.
  static std::shared_ptr<S3Client> of(const std::string& bucket);

  explicit S3Client(std::string bucket) : bucket_(std::move(bucket)) {}

  /// Retries what may pass, and returns the last answer.
  S3Response send(const S3Request& request);

 private:
  using AccessPtr = std::shared_ptr<const S3Access>;

  /// Resolves again when it is due, or if the current one is `refused`.
  AccessPtr access(const AccessPtr& refused = nullptr, const std::string& region = "");
  S3Response attempt(const S3Request& request, const S3Access& access);

  std::string bucket_;
  std::mutex access_mutex_;
  AccessPtr access_;
  std::string region_;
  Clock::time_point refresh_at_;
  Clock::time_point expires_at_;
  std::mutex idle_mutex_;
  std::vector<std::shared_ptr<void>> idle_;
  std::atomic<bool> has_answered_ = false;
};

/// Percent-encodes all but unreserved characters and slashes.
std::string encode_key(std::string_view key);
std::string decode_key(std::string text);

}  // namespace stillframe
