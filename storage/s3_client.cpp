#include "storage/s3_client.hpp"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <pugixml.hpp>
#include <random>
#include <thread>
#include <utility>

#include "core/error.hpp"

namespace stillframe {
namespace {

using namespace std::chrono_literals;
using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

constexpr auto kRetryWindow = 60s;
// An endpoint that has never answered is more likely mistyped than busy.
constexpr auto kFirstRetryWindow = 3s;
constexpr double kFirstBackoffSeconds = 0.05;
constexpr double kLongestBackoffSeconds = 5;
constexpr double kLongestUseSeconds = 900;
// NOLINTBEGIN(google-runtime-int): libcurl takes long.
constexpr long kConnectSeconds = 10;
constexpr long kSilenceSeconds = 60;
constexpr long kBufferBytes = 512 << 10;
// NOLINTEND(google-runtime-int)

std::string escape(std::string_view text) {
  if (text.empty()) return "";
  return CurlText(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free).get();
}

// Before 8.3, libcurl signs the query as it is given, so it must be sorted and encoded here.
std::string url_of(const S3Request& request, const S3Access& access) {
  std::string url = access.bucket_url + "/" + encode_key(request.key);
  for (char separator = '?'; const auto& [name, value] : request.query)
    url += std::exchange(separator, '&') + name + "=" + escape(value);
  return url;
}

struct Download {
  CURL* handle = nullptr;
  const S3Request* request = nullptr;
  S3Response* response = nullptr;
  bool too_long = false;

  static size_t receive(char* data, size_t /*size*/, size_t bytes, void* opaque) {
    auto& [handle, request, response, too_long] = *static_cast<Download*>(opaque);
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response->status);
    const bool success = response->status / 100 == 2;
    const bool direct = success && !request->into.empty();
    const uint64_t limit = success ? request->limit : kMiB;
    too_long = response->received + bytes > (direct ? request->into.size() : limit);
    if (too_long) return 0;
    if (direct) {
      std::memcpy(request->into.data() + response->received, data, bytes);
    } else {
      response->body.append(data, bytes);
    }
    response->received += bytes;
    return bytes;
  }
};

std::string header_of(CURL* handle, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(handle, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

// A copy, or the end of a multipart upload, can fail after the status 200 has been sent.
void read_error(const S3Request& request, S3Response& response) {
  const bool success = response.status / 100 == 2;
  if (success && (request.method == "GET" || response.body.empty())) return;
  pugi::xml_document document;
  document.load_buffer(response.body.data(), response.body.size());
  const pugi::xml_node error = document.child("Error");
  if (success && !error) return;
  response.code = error ? error.child_value("Code") : "";
  if (response.code.empty()) response.code = concat("HTTP ", response.status);
  // Only the message: other elements of the body repeat the session token.
  response.message = error.child_value("Message");
}

bool may_pass(const S3Response& response) {
  constexpr std::array<int64_t, 7> kStatuses{0, 408, 429, 500, 502, 503, 504};
  constexpr std::array<std::string_view, 6> kCodes{
      "InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout", "ConditionalRequestConflict",
      "IncompleteBody"};
  return std::ranges::count(kStatuses, response.status) + std::ranges::count(kCodes, response.code) > 0;
}

}  // namespace

std::string encode_key(std::string_view key) {
  const size_t slash = key.find('/');
  return slash == std::string_view::npos ? escape(key)
                                         : escape(key.substr(0, slash)) + "/" + encode_key(key.substr(slash + 1));
}

std::string decode_key(std::string text) {
  std::ranges::replace(text, '+', ' ');
  int size = 0;
  const CurlText plain(curl_easy_unescape(nullptr, text.c_str(), 0, &size), curl_free);
  return {plain.get(), static_cast<size_t>(size)};
}

std::shared_ptr<S3Client> S3Client::of(const std::string& bucket) {
  // Never destroyed: a forked child must not close its parent's connections.
  static auto* const clients = new std::map<std::string, std::shared_ptr<S3Client>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (clients->empty()) curl_global_init(CURL_GLOBAL_DEFAULT);
  std::shared_ptr<S3Client>& client = (*clients)[concat(::getpid(), "/", bucket, "/", aws_environment())];
  if (!client) client = std::make_shared<S3Client>(bucket);
  return client;
}

S3Client::AccessPtr S3Client::access(const AccessPtr& refused, const std::string& region) {
  const std::scoped_lock lock(access_mutex_);
  const auto now = Clock::now();
  if (access_ && access_ != refused && now < refresh_at_) return access_;
  if (!region.empty()) region_ = region;
  try {
    access_ = std::make_shared<const S3Access>(resolve_s3_access(bucket_, region_));
    expires_at_ = now + to_duration(access_->seconds_left);
  } catch (const IoError&) {
    if (!access_ || access_ == refused || now >= expires_at_) throw;  // Otherwise the old ones still work.
  }
  refresh_at_ =
      Clock::now() + std::clamp<Clock::duration>((expires_at_ - now) / 2, 1s, to_duration(kLongestUseSeconds));
  return access_;
}

S3Response S3Client::send(const S3Request& request) {
  thread_local std::minstd_rand jitter(std::random_device{}());
  AccessPtr signer = access();
  std::optional<Clock::time_point> give_up;
  bool refreshed = false;
  for (double backoff = kFirstBackoffSeconds;; backoff = std::min(2 * backoff, kLongestBackoffSeconds)) {
    S3Response response = attempt(request, *signer);
    response.retried |= give_up.has_value();
    if (response.succeeded()) return response;
    const bool elsewhere = !response.bucket_region.empty() && response.bucket_region != signer->region;
    const bool refused = response.status == 403 || (response.status == 400 && !signer->token.empty());
    if ((elsewhere || refused) && !std::exchange(refreshed, true)) {
      signer = access(signer, response.bucket_region);
      continue;
    }
    if (!give_up) give_up = Clock::now() + (has_answered_ ? kRetryWindow : kFirstRetryWindow);
    if (!may_pass(response) || Clock::now() > *give_up) return response;
    std::this_thread::sleep_for(to_duration(std::uniform_real_distribution(backoff / 2, backoff)(jitter)));
    signer = access();
  }
}

S3Response S3Client::attempt(const S3Request& request, const S3Access& access) {
  std::shared_ptr<void> connection;
  if (const std::scoped_lock lock(idle_mutex_); !idle_.empty()) {
    connection = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!connection) connection.reset(curl_easy_init(), curl_easy_cleanup);
  CURL* handle = connection.get();
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(handle, option, value); };

  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  const auto add = [&](const std::string& line) { headers.reset(curl_slist_append(headers.release(), line.c_str())); };
  // SHA-256 would cost more than the upload, and the index's hashes cover these bytes.
  add("x-amz-content-sha256: UNSIGNED-PAYLOAD");
  if (!access.token.empty()) add("x-amz-security-token: " + access.token);
  std::ranges::for_each(request.headers, add);
  if (request.method == "PUT" || request.method == "POST") {
    add("content-type: application/octet-stream");
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : request.body.data());
  }

  S3Response response;
  Download download{handle, &request, &response};
  std::array<char, CURL_ERROR_SIZE> cause{};
  set(CURLOPT_URL, url_of(request, access).c_str());
  set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  set(CURLOPT_NOBODY, request.method == "HEAD" ? 1L : 0L);
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_AWS_SIGV4, concat("aws:amz:", access.region, ":s3").c_str());
  set(CURLOPT_USERNAME, access.key_id.c_str());
  set(CURLOPT_PASSWORD, access.secret.c_str());
  set(CURLOPT_CAINFO, access.ca_bundle.c_str());
  set(CURLOPT_WRITEFUNCTION, &Download::receive);
  set(CURLOPT_WRITEDATA, &download);
  set(CURLOPT_ERRORBUFFER, cause.data());
  for (const CURLoption option : {CURLOPT_NOSIGNAL, CURLOPT_PATH_AS_IS, CURLOPT_LOW_SPEED_LIMIT}) set(option, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kSilenceSeconds);
  set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(CURLOPT_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);

  const CURLcode result = curl_easy_perform(handle);
  int64_t new_connections = 0;
  curl_easy_getinfo(handle, CURLINFO_NUM_CONNECTS, &new_connections);
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
  // libcurl sends a request again by itself if a kept connection turns out to be dead.
  response.retried = new_connections > 0;
  response.etag = header_of(handle, "etag");
  response.bucket_region = header_of(handle, "x-amz-bucket-region");
  response.content_length = parse_count(header_of(handle, "content-length")).value_or(0);
  if (result == CURLE_OK) {
    has_answered_ = true;
    read_error(request, response);
  } else if (download.too_long) {
    response.code = "TooLong";
    response.message = "the answer is longer than it should be";
  } else {
    response.status = 0;
    response.code = "no answer from " + access.bucket_url;
    response.message = cause[0] != 0 ? cause.data() : curl_easy_strerror(result);
  }
  curl_easy_reset(handle);
  const std::scoped_lock lock(idle_mutex_);
  idle_.push_back(std::move(connection));
  return response;
}

}  // namespace stillframe
