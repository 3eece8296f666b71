#pragma once

#include "storage/s3_client.hpp"
#include "storage/store.hpp"

namespace stillframe {

/// One connection to S3 carries about 90 MB/s.
constexpr size_t kS3Connections = 16;

/// S3's operations, by key. Failures are IoError, but for a missing object that is to be read.
class S3Bucket {
 public:
  explicit S3Bucket(std::string name) : name_(std::move(name)), client_(S3Client::of(name_)) {}

  std::string url(const std::string& key) const { return "s3://" + name_ + (key.empty() ? "" : "/") + key; }
  /// Throws unless it succeeds, or fails with the status `expected`.
  S3Response call(const S3Request& request, std::string_view action, int64_t expected = -1) const;

  std::optional<FileStatus> head(const std::string& key) const;
  S3Response get(const S3Request& request) const;
  /// The keys that start with `prefix`. With `folded`, those with another slash are cut after it.
  std::vector<std::string> keys(const std::string& prefix, bool folded) const;
  /// For up to 5 GB. False if there is no such object.
  bool copy(const std::string& from, const std::string& to) const;
  void remove(const std::vector<std::string>& keys) const;
  /// Unfinished uploads are billed until then.
  void abort_uploads(const std::string& prefix) const;

  /// A multipart upload, which is aborted unless it is completed.
  class Upload : Immovable {
   public:
    Upload(const S3Bucket& bucket, std::string key, uint64_t bytes, uint64_t part_bytes);
    ~Upload();

    void put(uint64_t offset, Bytes content);
    void complete();

   private:
    const S3Bucket* bucket_;
    std::string key_;
    uint64_t bytes_;
    uint64_t part_bytes_;
    std::string id_;
    std::vector<std::string> etags_;
  };

 private:
  std::string name_;
  std::shared_ptr<S3Client> client_;
};

/// The size of an object's parts: small enough to keep connections busy, and within S3's 10,000.
uint64_t s3_part_bytes(uint64_t object_bytes);

}  // namespace stillframe
