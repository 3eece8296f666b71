#include "storage/s3_bucket.hpp"

#include <algorithm>
#include <pugixml.hpp>
#include <utility>

#include "core/error.hpp"
#include "core/parallel.hpp"

namespace stillframe {
namespace {

constexpr uint64_t kMaxParts = 10'000;

/// An answer's XML. One that is cut short or foreign must not pass for an empty listing.
class Answer : Immovable {
 public:
  Answer(const S3Response& response, const char* root, const std::string& where) {
    if (!document_.load_buffer(response.body.data(), response.body.size()) ||
        !std::string_view(document_.document_element().name()).starts_with(root)) {
      throw IoError("the server's answer about ", where, " is not S3's");
    }
  }

  pugi::xml_node root() const { return document_.document_element(); }
  std::string text(const char* name) const { return root().child_value(name); }
  std::string key(pugi::xml_node item, const char* name) const {
    return text("EncodingType") == "url" ? decode_key(item.child_value(name)) : item.child_value(name);
  }
  bool is_last_page() const { return text("IsTruncated") != "true"; }

 private:
  pugi::xml_document document_;
};

void turn_page(S3Request& request, const std::string& name, const std::string& token, const std::string& where) {
  if (token.empty() || std::exchange(request.query[name], token) == token)
    throw IoError("the server's listing of ", where, " does not advance");
}

}  // namespace

uint64_t s3_part_bytes(uint64_t object_bytes) {
  return std::max(8 * kMiB, round_up((object_bytes / kMaxParts) + 1, kMiB));
}

S3Response S3Bucket::call(const S3Request& request, std::string_view action, int64_t expected) const {
  S3Response response = client_->send(request);
  if (response.succeeded() || (response.status == expected && response.code != "NoSuchBucket")) return response;
  const auto prefix = request.query.find("prefix");
  throw IoError("cannot ", action, " ", url(prefix == request.query.end() ? request.key : prefix->second), ": ",
                response.code, response.message.empty() ? "" : ": ", response.message);
}

std::optional<FileStatus> S3Bucket::head(const std::string& key) const {
  if (key.empty()) return std::nullopt;
  const S3Response response = call({"HEAD", key}, "examine", 404);
  if (!response.succeeded()) return std::nullopt;
  return FileStatus{response.content_length, std::hash<std::string>()(response.etag)};
}

S3Response S3Bucket::get(const S3Request& request) const {
  S3Response response = client_->send(request);
  const std::string where = url(request.key);
  if (response.code == "NoSuchKey") throw Damage(where, " is missing");
  if (response.status == 416) throw Damage(where, " was cut short while it was read");
  if (request.into.empty()) check_limit(response.content_length, request.limit, where);
  if (!response.succeeded()) throw IoError("cannot read ", where, ": ", response.code, ": ", response.message);
  return response;
}

std::vector<std::string> S3Bucket::keys(const std::string& prefix, bool folded) const {
  S3Request request{"GET", "", {{"list-type", "2"}, {"prefix", prefix}, {"encoding-type", "url"}}};
  if (folded) request.query["delimiter"] = "/";
  std::vector<std::string> found;
  while (true) {
    const Answer page(call(request, "list"), "ListBucket", url(prefix));
    for (const pugi::xml_node item : page.root().children("Contents")) found.push_back(page.key(item, "Key"));
    for (const pugi::xml_node item : page.root().children("CommonPrefixes")) found.push_back(page.key(item, "Prefix"));
    if (page.is_last_page()) break;
    turn_page(request, "continuation-token", page.text("NextContinuationToken"), url(prefix));
  }
  std::erase_if(found, [&](const std::string& key) { return !key.starts_with(prefix); });
  return found;
}

// There is no copy in parts, since libcurl before 8.10 signs the two headers of that in the wrong order.
bool S3Bucket::copy(const std::string& from, const std::string& to) const {
  return call({"PUT", to, {}, {"x-amz-copy-source: /" + encode_key(name_ + "/" + from)}}, "copy to", 404).succeeded();
}

// One request a key: S3 does not bill them, and a batch would need a checksum that stores disagree on.
void S3Bucket::remove(const std::vector<std::string>& keys) const {
  run_in_parallel(keys.size(), kS3Connections, [&](size_t i, size_t) { call({"DELETE", keys[i]}, "remove", 404); });
}

void S3Bucket::abort_uploads(const std::string& prefix) const {
  S3Request request{"GET", "", {{"uploads", ""}, {"prefix", prefix}}};
  while (true) {
    // Listing uploads is a permission of its own. Without it, a lifecycle rule has to clear them.
    const S3Response response = call(request, "list the uploads in", 403);
    if (!response.succeeded()) return;
    const Answer page(response, "ListMultipartUploads", url(prefix));
    for (const pugi::xml_node upload : page.root().children("Upload")) {
      if (const std::string key = page.key(upload, "Key"); key.starts_with(prefix))
        call({"DELETE", key, {{"uploadId", upload.child_value("UploadId")}}}, "abort the upload of", 404);
    }
    if (page.is_last_page()) return;
    request.query["key-marker"] = page.text("NextKeyMarker");
    turn_page(request, "upload-id-marker", page.text("NextUploadIdMarker"), url(prefix));
  }
}

S3Bucket::Upload::Upload(const S3Bucket& bucket, std::string key, uint64_t bytes, uint64_t part_bytes)
    : bucket_(&bucket),
      key_(std::move(key)),
      bytes_(bytes),
      part_bytes_(part_bytes),
      id_(Answer(bucket.call({"POST", key_, {{"uploads", ""}}}, "write"), "InitiateMultipartUpload", bucket.url(key_))
              .text("UploadId")),
      etags_(round_up(bytes, part_bytes) / part_bytes) {}

S3Bucket::Upload::~Upload() {
  try {
    if (!id_.empty()) bucket_->client_->send({"DELETE", key_, {{"uploadId", id_}}});
  } catch (...) {
    return;  // Whoever clears the failed save aborts it.
  }
}

void S3Bucket::Upload::put(uint64_t offset, Bytes content) {
  const uint64_t part = offset / part_bytes_;
  etags_.at(part) =
      bucket_->call({"PUT", key_, {{"partNumber", std::to_string(part + 1)}, {"uploadId", id_}}, {}, content}, "write")
          .etag;
}

void S3Bucket::Upload::complete() {
  pugi::xml_document document;
  pugi::xml_node parts = document.append_child("CompleteMultipartUpload");
  for (size_t i = 0; i < etags_.size(); ++i) {
    pugi::xml_node part = parts.append_child("Part");
    part.append_child("PartNumber").text() = static_cast<unsigned>(i + 1);
    part.append_child("ETag").text() = etags_[i].c_str();
  }
  std::ostringstream body;
  document.save(body, "", pugi::format_raw | pugi::format_no_declaration);
  const S3Response response = bucket_->call({"POST", key_, {{"uploadId", id_}}, {}, body.view()}, "write", 404);
  // An attempt whose answer was lost has ended the upload, so the object has to tell.
  if (!response.succeeded() && (!response.retried || bucket_->head(key_).value_or(FileStatus()).bytes != bytes_))
    throw IoError("cannot write ", bucket_->url(key_), ": its upload was aborted");
  id_.clear();
}

}  // namespace stillframe
