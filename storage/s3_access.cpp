#include "storage/s3_access.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "storage/descriptor.hpp"

namespace stillframe {
namespace {

constexpr int kHelperWaitMs = 120'000;

// It lets botocore address a request, which settles the endpoint and the style, and stops it there.
constexpr const char* kHelper = R"(
import json, sys, time
try:
    import botocore.session
    from botocore.httpsession import get_cert_path
    session = botocore.session.get_session()
    source = session.get_credentials()
    if source is None:
        raise LookupError("no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    keys = source.get_frozen_credentials()
    expiry = getattr(source, "_expiry_time", None)
    client = session.create_client("s3", region_name=sys.argv[2] or None)
    class Addressed(BaseException): pass
    def stop(request, **_): raise Addressed(request.url)
    client.meta.events.register("before-sign.s3", stop)
    try:
        client.head_bucket(Bucket=sys.argv[1])
    except Addressed as found:
        url = found.args[0]
    answer = {
        "url": url.partition("?")[0].rstrip("/"),
        "region": client.meta.region_name.replace("aws-global", "us-east-1"),
        "keys": [keys.access_key, keys.secret_key, keys.token or ""],
        "ca": get_cert_path(session.get_config_variable("ca_bundle") or True),
        "left": expiry.timestamp() - time.time() if expiry else 1e9,
    }
except ImportError as error:
    answer = {"error": f"{error}. Run: {sys.executable} -m pip install botocore"}
except Exception as error:
    answer = {"error": str(error)}
print(json.dumps(answer))
)";

std::string& chosen_python() {
  static std::string path;
  return path;
}

std::string run_for_output(std::vector<std::string> words) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw IoError("cannot create a pipe: ", system_message());
  const Descriptor output(ends[0]);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, arguments[0], &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  ::close(ends[1]);
  if (error != 0) throw IoError("cannot start ", words[0], " to find AWS credentials: ", system_message(error));
  std::string text;
  std::array<char, 4096> part{};
  pollfd readable{output.get(), POLLIN, 0};
  while (!text.ends_with("}\n") && TEMP_FAILURE_RETRY(::poll(&readable, 1, kHelperWaitMs)) == 1) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(output.get(), part.data(), part.size()));
    if (count <= 0) break;
    text.append(part.data(), count);
  }
  ::kill(pid, SIGKILL);  // Python takes longer to exit than a request does.
  TEMP_FAILURE_RETRY(::waitpid(pid, nullptr, 0));
  return text;
}

}  // namespace

void set_helper_python(std::string path) { chosen_python() = std::move(path); }

std::string helper_python() {
  namespace fs = std::filesystem;
  if (!chosen_python().empty()) return chosen_python();
  std::error_code unknown;
  for (fs::path folder = fs::read_symlink("/proc/self/exe", unknown); folder.has_relative_path();) {
    folder = folder.parent_path();
    if (folder.has_relative_path() && fs::exists(folder / "bin/python3", unknown)) return folder / "bin/python3";
  }
  return "python3";
}

std::string aws_environment() {
  std::string settings;
  for (char** setting = environ; *setting != nullptr; ++setting) {
    if (std::string_view(*setting).starts_with("AWS_")) settings.append(*setting).push_back('\n');
  }
  return settings;
}

S3Access resolve_s3_access(const std::string& bucket, const std::string& region) {
  // -P keeps the working directory's files from standing in for modules.
  const std::string text = run_for_output({helper_python(), "-P", "-c", kHelper, bucket, region});
  const auto answer = nlohmann::json::parse(text, nullptr, false);
  // The text may hold secrets, so no error quotes it.
  if (!answer.is_object()) throw IoError(helper_python(), " gave no answer when it was asked for AWS credentials");
  if (answer.contains("error")) throw IoError("cannot reach s3://", bucket, ": ", answer["error"].get<std::string>());
  const auto& keys = answer["keys"];
  return {answer["url"], answer["region"], keys[0], keys[1], keys[2], answer["ca"], answer["left"]};
}

}  // namespace stillframe
