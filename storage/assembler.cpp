#include "storage/assembler.hpp"

#include <ctime>
#include <utility>

#include "core/parallel.hpp"
#include "storage/codec.hpp"
#include "storage/dcp_metadata.hpp"
#include "storage/staging.hpp"

namespace stillframe {
namespace {

constexpr size_t kPlansAtOnce = 64;

void check_same_save(const std::vector<Receipt>& receipts) {
  const SaveInfo& first = receipts[0].save;
  for (size_t rank = 1; rank < receipts.size(); ++rank) {
    const SaveInfo& other = receipts[rank].save;
    if (other.step != first.step) {
      throw Error("the ranks saved different steps: rank 0 saved step ", first.step, " and rank ", rank, " saved step ",
                  other.step);
    }
    if (other.name != first.name) {
      throw Error("the ranks saved under different names: rank 0 under '", target_folder(first), "' and rank ", rank,
                  " under '", target_folder(other), "'");
    }
  }
}

std::vector<std::span<const uint64_t>> each(const std::vector<Receipt>& receipts,
                                            std::vector<uint64_t> Receipt::* fingerprints) {
  std::vector<std::span<const uint64_t>> by_rank;
  by_rank.reserve(receipts.size());
  for (const Receipt& receipt : receipts) by_rank.emplace_back(receipt.*fingerprints);
  return by_rank;
}

void check_kinds(const Catalog& tensors, const Catalog& values) {
  for (const Entry& value : values.entries()) {
    const Entry* tensor = tensors.find(value.name);
    if (tensor != nullptr && (tensor->sharing != Sharing::may_differ || value.sharing != Sharing::may_differ))
      throw Error("'", value.name, "' is a tensor on some ranks and not on others. Pass it under per_rank");
  }
}

SaveFigures figures_of(const std::vector<Receipt>& receipts) {
  SaveFigures figures;
  for (int rank = 0; const Receipt& receipt : receipts) {
    for (const uint64_t bytes : receipt.index.file_bytes) figures.bytes += bytes;
    figures.written_bytes += receipt.written_bytes;
    if (receipt.seconds > figures.slowest_write_seconds) {
      figures.slowest_rank = rank;
      figures.slowest_write_seconds = receipt.seconds;
    }
    ++rank;
  }
  return figures;
}

}  // namespace

Assembler::Merged Assembler::merge(size_t ranks, const std::function<SharedPlan(size_t)>& plan_of) const {
  Merged merged;
  CatalogBuilder builder;
  for (size_t first = 0; first < ranks; first += kPlansAtOnce) {
    std::vector<SharedPlan> plans(std::min(kPlansAtOnce, ranks - first));
    run_in_parallel(plans.size(), store_->pace().threads, [&](size_t i, size_t) { plans[i] = plan_of(first + i); });
    for (size_t rank = first; const SharedPlan& plan : plans) {
      builder.add(static_cast<int>(rank), plan->plan, static_cast<int32_t>(merged.files.size()));
      for (size_t file = 0; file < plan->plan.file_bytes.size(); ++file) merged.files.emplace_back(rank, file);
      ++rank;
    }
  }
  merged.catalog = builder.finish();
  merged.replicas = std::move(builder.replicas());
  for (const std::vector<Place>& places : std::exchange(merged.replicas.places, {}))
    merged.places.push_back(encode(places));
  Plan shared;
  for (const Entry& entry : merged.catalog.entries()) {
    if (!entry.name.starts_with(kRankPrefix)) shared.entries.push_back(without_chunks(entry));
  }
  merged.shared_names = encode(shared);
  merged.has_chunks = merged.catalog.chunk_count() <= kMaxChunksForDcpMetadata;
  if (!merged.has_chunks) merged.catalog.drop_chunks();
  return merged;
}

const Assembler::Merged& Assembler::merged_tensors(const SaveInfo& save, const std::vector<Receipt>& receipts) {
  if (std::ranges::equal(tensor_plans_, receipts, {}, {}, &Receipt::tensor_plan)) return tensors_;
  const std::string folder = data_folder(*store_, save);
  tensors_ = merge(receipts.size(), [&](size_t rank) {
    return read_index(*store_, join(folder, index_name(save.id(), rank)), receipts[rank].index.hash).tensors;
  });
  tensor_plans_.resize(receipts.size());
  std::ranges::transform(receipts, tensor_plans_.begin(), &Receipt::tensor_plan);
  return tensors_;
}

Manifest Assembler::assemble(const SaveInfo& save, SaveFigures& figures) {
  const std::string id = save.id();
  const std::string pending = pending_folder(id);
  std::vector<Receipt> receipts(save.world_size);
  run_in_parallel(receipts.size(), store_->pace().threads, [&](size_t rank, size_t) {
    receipts[rank] = read_receipt(*store_, join(pending, receipt_name(rank)));
  });
  check_same_save(receipts);
  const Merged& tensors = merged_tensors(save, receipts);
  const Merged values = merge(receipts.size(), [&](size_t rank) {
    return decode_plan(std::move(receipts[rank].value_plan), store_->locate(join(pending, receipt_name(rank))));
  });
  check_kinds(tensors.catalog, values.catalog);
  Differences differences;
  tensors.replicas.compare(tensors.catalog, each(receipts, &Receipt::tensor_fingerprints), differences);
  values.replicas.compare(values.catalog, each(receipts, &Receipt::value_fingerprints), differences);
  differences.throw_if_any();

  std::vector<RankRecord> records;
  records.reserve(receipts.size());
  for (size_t rank = 0; rank < receipts.size(); ++rank)
    records.push_back({id, rank, receipts[rank].index, tensors.places[rank], values.places[rank]});
  store_->write(join(data_folder(*store_, save), roster_name(id)),
                render_roster({id, tensors.shared_names, values.shared_names}, records));

  figures = figures_of(receipts);
  Manifest manifest{.time = std::time(nullptr), .bytes = figures.bytes, .world_size = receipts.size()};
  const auto attach = [&](const std::string& name, const std::string& content) {
    store_->write(join(pending, name), content);
    manifest.files[name] = hash_of(content).hex();
  };
  for (const Attachment& attachment : save.attachments) {
    check_attachment_name(attachment.name);
    attach(attachment.name, attachment.content);
  }
  if (tensors.has_chunks && values.has_chunks) {
    std::vector<NamedFiles> parts{{&tensors.catalog}, {&values.catalog}};
    for (const auto& [rank, file] : tensors.files) parts[0].file_names.push_back(data_name(id, rank, file));
    for (const auto& [rank, file] : values.files)
      parts[1].file_names.push_back(data_name(id, rank, receipts[rank].index.tensor_files + file));
    attach(kDcpMetadataName, dcp_metadata(parts));
  }
  return manifest;
}

}  // namespace stillframe
