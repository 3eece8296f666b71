#include "layout.hpp"

#include "core/text.hpp"

namespace stillframe {
namespace {

constexpr int kLayers = 126;
constexpr int64_t kWidth = 16384;
constexpr int64_t kHidden = 53248;
constexpr int64_t kKeyWidth = 1024;
constexpr int64_t kVocabulary = 128256;
constexpr int kReplicated = -1;

struct Parameter {
  std::string name;
  Dims shape;
  /// The dimension that tensor parallelism cuts.
  int cut = kReplicated;
};

std::vector<Parameter> parameters_of(int stage, int stages) {
  std::vector<Parameter> found;
  if (stage == 0) found.push_back({"tok_embeddings.weight", {kVocabulary, kWidth}, 0});
  for (int layer = stage * kLayers / stages; layer < (stage + 1) * kLayers / stages; ++layer) {
    for (Parameter parameter : std::vector<Parameter>{{"attention.wq", {kWidth, kWidth}, 0},
                                                      {"attention.wk", {kKeyWidth, kWidth}, 0},
                                                      {"attention.wv", {kKeyWidth, kWidth}, 0},
                                                      {"attention.wo", {kWidth, kWidth}, 1},
                                                      {"feed_forward.w1", {kHidden, kWidth}, 0},
                                                      {"feed_forward.w2", {kWidth, kHidden}, 1},
                                                      {"feed_forward.w3", {kHidden, kWidth}, 0},
                                                      {"attention_norm", {kWidth}},
                                                      {"ffn_norm", {kWidth}}}) {
      parameter.name = concat("layers.", layer, ".", parameter.name, ".weight");
      found.push_back(std::move(parameter));
    }
  }
  if (stage == stages - 1)
    found.insert(found.end(), {{"norm.weight", {kWidth}}, {"output.weight", {kVocabulary, kWidth}, 0}});
  return found;
}

void take_share(Box& box, int dimension, int share, int shares) {
  const int64_t size = box.size[dimension];
  box.offset[dimension] += share * size / shares;
  box.size[dimension] = ((share + 1) * size / shares) - (share * size / shares);
}

Described described(std::initializer_list<std::string> path, const std::string& dtype, const Dims& shape,
                    const Box& box, Sharing sharing = Sharing::replicated) {
  Described result{{.dtype = dtype,
                    .item_bytes = dtype == "float32" ? 4 : 1,
                    .shape = shape,
                    .sharing = sharing,
                    .chunks = {{box}}}};
  for (const std::string& key : path) append_key(result.entry, {key});
  return result;
}

}  // namespace

Description Layout::tensors(int rank) const {
  Description description;
  for (const auto& [name, shape, cut] : parameters_of(rank / (tensor_parallel * shards), stages)) {
    Box box = whole(shape);
    if (cut != kReplicated) take_share(box, cut, rank % tensor_parallel, tensor_parallel);
    take_share(box, 0, rank / tensor_parallel % shards, shards);
    description.push_back(described({"model", name}, "float32", shape, box));
    for (const char* item : {"exp_avg", "exp_avg_sq"})
      description.emplace_back(described({"optimizer", "state", name, item}, "float32", shape, box)).anchor =
          "model." + name;
    description.emplace_back(described({"optimizer", "state", name, "step"}, "float32", {}, {})).anchor =
        "model." + name;
  }
  for (const auto& [generator, bytes] : {std::pair<const char*, int64_t>{"torch", 5056}, {"cuda", 16}}) {
    description.push_back(described({"_stillframe", concat("rank", rank), "own", generator}, "uint8", {bytes},
                                    whole({bytes}), Sharing::exclusive));
  }
  return description;
}

Values Layout::values(int rank) {
  Values values;
  const auto add = [&](std::initializer_list<std::string> path, int64_t bytes, Sharing sharing) {
    values.description.push_back(described(path, "", {bytes}, whole({bytes}), sharing));
    values.fingerprints.push_back(0);
  };
  for (const char* key : {"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "foreach", "capturable",
                          "differentiable", "fused", "decoupled_weight_decay", "initial_lr", "params"}) {
    add({"optimizer", "param_groups", "0", key}, 24, Sharing::may_differ);
  }
  for (const char* key : {"last_epoch", "base_lrs", "_step_count", "_last_lr"})
    add({"scheduler", key}, 24, Sharing::replicated);
  for (const char* key : {"python", "numpy", "buckets", "loader", "structure"})
    add({"_stillframe", concat("rank", rank), "own", key}, 2500, Sharing::exclusive);
  return values;
}

}  // namespace stillframe
