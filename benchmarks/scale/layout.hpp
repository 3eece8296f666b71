#pragma once

#include "messages/requests.hpp"

namespace stillframe {

/// Llama 3.1 405B with AdamW in fp32, under tensor, pipeline and fully sharded data parallelism.
struct Layout {
  int tensor_parallel = 8;
  int stages = 16;
  int shards = 128;

  int world_size() const { return tensor_parallel * stages * shards; }
  /// What the Python layer would describe on that rank.
  Description tensors(int rank) const;
  static Values values(int rank);
};

}  // namespace stillframe
