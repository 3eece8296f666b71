#include "storage/s3_store.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "storage/s3_bucket.hpp"

namespace stillframe {
namespace {

class S3Reader final : public Reader {
 public:
  S3Reader(std::shared_ptr<const S3Bucket> bucket, std::string key, uint64_t size)
      : bucket_(std::move(bucket)), key_(std::move(key)), size_(size) {}

  uint64_t size() const override { return size_; }

  Bytes read(uint64_t offset, uint64_t bytes, Scratch& scratch) const override {
    if (offset >= size_ || bytes == 0) return {};
    bytes = std::min(bytes, size_ - offset);
    const std::span into(scratch.reserve(bytes), bytes);
    const std::string range = concat("range: bytes=", offset, "-", offset + bytes - 1);
    if (bucket_->get({.method = "GET", .key = key_, .headers = {range}, .into = into}).received != bytes)
      throw Damage(bucket_->url(key_), " was cut short while it was read");
    return into;
  }

 private:
  std::shared_ptr<const S3Bucket> bucket_;
  std::string key_;
  uint64_t size_;
};

class S3Writer final : public Writer {
 public:
  S3Writer(std::shared_ptr<const S3Bucket> bucket, std::string key, uint64_t bytes)
      : bucket_(std::move(bucket)), key_(std::move(key)), part_bytes_(s3_part_bytes(bytes)) {
    if (bytes > part_bytes_) upload_.emplace(*bucket_, key_, bytes, part_bytes_);
  }

  uint64_t unit() const override { return part_bytes_; }

  void append(Bytes content, const OnPart& on_part) override {
    const uint64_t start = std::exchange(end_, end_ + content.size());
    run_in_parallel(round_up(content.size(), part_bytes_) / part_bytes_, kS3Connections, [&](size_t i, size_t) {
      const Bytes rest = content.subspan(i * part_bytes_);
      const Bytes part = rest.first(std::min(part_bytes_, rest.size()));
      on_part(i * part_bytes_, part);
      if (upload_) return upload_->put(start + (i * part_bytes_), part);
      bucket_->call({"PUT", key_, {}, {}, part}, "write");
    });
  }

  void finish() override {
    if (upload_) upload_->complete();
    if (end_ == 0) bucket_->call({"PUT", key_}, "write");
  }

 private:
  std::shared_ptr<const S3Bucket> bucket_;
  std::string key_;
  uint64_t part_bytes_;
  uint64_t end_ = 0;
  std::optional<S3Bucket::Upload> upload_;
};

}  // namespace

S3Store::S3Store(const std::string& bucket, std::string prefix)
    : bucket_(std::make_shared<S3Bucket>(bucket)), prefix_(std::move(prefix)) {}

std::string S3Store::locate(const std::string& path) const { return bucket_->url(key_of(path)); }

Pace S3Store::pace() const { return {8 * kMiB, kS3Connections}; }

std::vector<std::string> S3Store::list(const std::string& folder) const {
  const std::string prefix = inside(folder);
  std::vector<std::string> names;
  for (const std::string& key : bucket_->keys(prefix, true)) {
    std::string name = key.substr(prefix.size(), key.find('/', prefix.size()) - prefix.size());
    if (is_plain_name(name)) names.push_back(std::move(name));
  }
  return names;
}

std::optional<FileStatus> S3Store::status(const std::string& path) const { return bucket_->head(key_of(path)); }

std::unique_ptr<Reader> S3Store::open(const std::string& path, FileKind /*kind*/) const {
  const auto found = status(path);
  if (!found) throw Damage(locate(path), " is missing");
  return std::make_unique<S3Reader>(bucket_, key_of(path), found->bytes);
}

std::string S3Store::read_all(const std::string& path, uint64_t limit) const {
  return bucket_->get({.method = "GET", .key = key_of(path), .limit = limit}).body;
}

bool S3Store::create_marker(const std::string& path) {
  // The token tells a rival's marker from one that a lost attempt of this call made.
  const std::string token = random_id();
  const S3Response response = bucket_->call({"PUT", key_of(path), {}, {"if-none-match: *"}, token}, "create", 412);
  try {
    return response.succeeded() || (response.retried && read_all(path, kMiB) == token);
  } catch (const Damage&) {
    return false;
  }
}

void S3Store::touch(const std::string& path) { write(path, random_id()); }

void S3Store::write(const std::string& path, Bytes content) {
  bucket_->call({"PUT", key_of(path), {}, {}, content}, "write");
}

std::unique_ptr<Writer> S3Store::create(const std::string& path, uint64_t bytes) {
  return std::make_unique<S3Writer>(bucket_, key_of(path), bytes);
}

bool S3Store::share(const std::string& from, const std::string& to) {
  try {
    return bucket_->copy(key_of(from), key_of(to));
  } catch (const IoError&) {
    return false;  // The source may be archived or too large. A write reports any lasting fault.
  }
}

void S3Store::rename(const std::string& from, const std::string& to) {
  const auto move = [&](const std::string& rest) {
    if (!share(from + rest, to + rest)) relay(*this, from + rest, to + rest);
  };
  std::vector<std::string> keys{key_of(from)};
  if (!status(from)) keys = bucket_->keys(inside(from), false);
  if (keys.empty()) throw IoError("cannot move ", locate(from), ": it is missing");
  run_in_parallel(keys.size(), kS3Connections, [&](size_t i, size_t) { move(keys[i].substr(key_of(from).size())); });
  bucket_->remove(keys);
}

void S3Store::remove(const std::string& path) {
  std::vector<std::string> keys = bucket_->keys(key_of(path), false);
  std::erase_if(keys, [&](const std::string& key) { return key != key_of(path) && !key.starts_with(inside(path)); });
  bucket_->remove(keys);
  // Some servers have real folders, and go on listing an empty one.
  if (keys != std::vector{key_of(path)}) bucket_->remove({inside(path)});
}

void S3Store::remove_prefixed(const std::string& folder, const std::string& prefix) {
  bucket_->abort_uploads(inside(folder) + prefix);
  bucket_->remove(bucket_->keys(inside(folder) + prefix, false));
}

}  // namespace stillframe
