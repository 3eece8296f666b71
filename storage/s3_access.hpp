#pragma once

#include <string>

namespace stillframe {

/// Where a bucket is and how to sign for it, as botocore works it out from the usual AWS settings.
struct S3Access {
  /// With no slash at its end.
  std::string bucket_url;
  std::string region;
  std::string key_id;
  std::string secret;
  std::string token;
  std::string ca_bundle;
  double seconds_left = 0;
};

/// Runs botocore in a helper process. An empty `region` means the configured one.
S3Access resolve_s3_access(const std::string& bucket, const std::string& region);

/// The AWS settings in this process's environment. They include secrets.
std::string aws_environment();

/// Names the interpreter that has botocore. The default is the one that this executable is installed for.
void set_helper_python(std::string path);
std::string helper_python();

}  // namespace stillframe
