#include "storage/hash.hpp"

#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h>  // Redirects XXH3 to the widest vector unit of this processor.
#endif

#include <iomanip>

#include "core/text.hpp"

namespace stillframe {

std::string Hash::hex() const { return concat(std::hex, std::setfill('0'), std::setw(16), high, std::setw(16), low); }

Hash hash_of(Bytes bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

}  // namespace stillframe
