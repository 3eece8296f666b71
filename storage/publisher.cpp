#include "storage/publisher.hpp"

#include <algorithm>
#include <ctime>

#include "core/error.hpp"
#include "storage/dcp_metadata.hpp"
#include "storage/persist.hpp"

namespace stillframe {
namespace {

void check_same_step(const std::vector<Receipt>& receipts) {
  for (size_t rank = 1; rank < receipts.size(); ++rank) {
    if (receipts[rank].save.step == receipts[0].save.step) continue;
    throw Error("the ranks saved different steps: rank 0 saved step ", receipts[0].save.step, " and rank ", rank,
                " saved step ", receipts[rank].save.step);
  }
}

}  // namespace

bool is_earlier(const std::string& save_id, const std::string& other) {
  return save_id.size() == other.size() ? save_id < other : save_id.size() < other.size();
}

std::vector<std::string> Publisher::pending() const {
  std::vector<std::string> ids = store_->list(kPendingFolder);
  std::ranges::sort(ids, is_earlier);
  return ids;
}

bool Publisher::is_complete(const std::string& save_id) const {
  const std::vector<std::string> names = store_->list(pending_folder(save_id));
  if (std::ranges::find(names, receipt_name(0)) == names.end()) return false;
  const auto receipts =
      std::ranges::count_if(names, [](const std::string& name) { return name.ends_with(kReceiptSuffix); });
  return receipts == read_receipt(*store_, join(pending_folder(save_id), receipt_name(0))).save.world_size;
}

Publisher::Published Publisher::commit(const std::string& save_id) {
  const std::string staging = pending_folder(save_id);
  const SaveInfo save = read_receipt(*store_, join(staging, receipt_name(0))).save;
  if (save.id() != save_id) throw Damage(store_->locate(staging), " holds a receipt of another save");
  const Commit commit = place_in_history(save);
  // A staged manifest means that an earlier attempt had checked everything and may have moved files.
  Manifest manifest = store_->status(join(staging, kManifestName)) ? read_manifest(*store_, staging) : stage(save);
  manifest.commit = commit;
  store_->sync_folder(staging);
  store_->write_atomically(join(staging, kManifestName), render_manifest(manifest));
  store_->sync_folder(staging);

  check_lease_();
  const std::string target = save.standalone ? "" : step_folder(save.step);
  surveyor_.forget(save.step);
  if (store_->status(target)) {
    replace(manifest, target);
  } else {
    store_->rename(staging, target);
    store_->sync_folder("");
    for (size_t rank = 0; rank < manifest.indexes.size(); ++rank) store_->remove(join(target, receipt_name(rank)));
  }
  return {save, manifest.bytes};
}

Commit Publisher::place_in_history(const SaveInfo& save) {
  if (save.standalone) return next_commit({}, save);
  const Survey survey = surveyor_.survey();
  for (const Unreadable& folder : survey.unreadable) {
    if (folder.step == save.step && (!folder.ours || save.restored_sequence == 0)) {
      throw Error(store_->locate(step_folder(save.step)), " exists and is not this run's to replace. Move it away");
    }
  }
  for (const Commit& commit : survey.history) {
    if (commit.launch != save.launch || commit.number < save.number) continue;
    if (commit.number > save.number) throw Error("a later save of the same run is already committed");
    return commit;
  }
  return next_commit(survey.history, save);
}

Manifest Publisher::stage(const SaveInfo& save) {
  const std::string staging = pending_folder(save.id());
  Manifest manifest;
  manifest.time = std::time(nullptr);
  std::vector<Receipt> receipts;
  std::vector<RankIndex> indexes;
  plans_.resize(save.world_size);
  for (size_t rank = 0; rank < plans_.size(); ++rank) {
    const std::string path = join(staging, receipt_name(rank));
    const Receipt& receipt = receipts.emplace_back(read_receipt(*store_, path));
    if (!plans_[rank] || plans_[rank]->hash != receipt.tensor_plan) {
      plans_[rank] = read_index(*store_, join(staging, index_name(save.id(), rank)), receipt.index_hash).tensors;
    }
    indexes.push_back({plans_[rank], decode_plan(receipt.value_plan, store_->locate(path)), {}});
    manifest.indexes.push_back(receipt.index_hash);
  }
  check_same_step(receipts);
  const Contents contents = merge_indexes(save.id(), indexes, receipts);
  std::vector<std::string> file_names;
  for (const DataFile& file : contents.files) {
    file_names.push_back(file.name);
    manifest.bytes += file.bytes;
  }
  store_->write(join(staging, kDcpMetadataName), dcp_metadata(contents.catalog, file_names));
  return manifest;
}

// The new files join the old ones under names of their own, and the manifest switches between them.
void Publisher::replace(const Manifest& manifest, const std::string& target) {
  const std::string id = manifest.save_id();
  const std::string staging = pending_folder(id);
  for (const std::string& name : store_->list(staging)) {
    if (is_rank_file(name)) store_->rename(join(staging, name), join(target, name));
  }
  store_->sync_folder(target);
  store_->write_atomically(join(target, kManifestName), render_manifest(manifest));
  if (store_->status(join(staging, kDcpMetadataName)))
    store_->rename(join(staging, kDcpMetadataName), join(target, kDcpMetadataName));
  store_->sync_folder(target);
  for (const std::string& name : store_->list(target)) {
    const bool payload = is_rank_file(name) || name.ends_with(".distcp");
    if (payload && !name.starts_with(id + "-")) move_to_trash(join(target, name));
  }
  discard(id);
}

std::vector<int64_t> Publisher::retire(const SaveInfo& save) {
  if (save.standalone) return {};
  std::vector<int64_t> steps = steps_to_retire(surveyor_.survey().history, save);
  if (!steps.empty()) check_lease_();
  for (const int64_t step : steps) move_to_trash(step_folder(step));
  return steps;
}

std::string Publisher::set_aside(int64_t step) {
  check_lease_();
  std::string name = concat(kSetAsidePrefix, step_folder(step), "-", random_id());
  store_->rename(step_folder(step), name);
  store_->sync_folder("");
  return name;
}

void Publisher::discard(const std::string& save_id) {
  const std::string staging = pending_folder(save_id);
  if (!store_->status(staging)) return;
  check_lease_();
  store_->remove(join(staging, receipt_name(0)));  // A half-deleted save must not look complete.
  store_->sync_folder(staging);
  store_->remove(staging);
}

void Publisher::empty_trash() {
  const std::vector<std::string> names = store_->list(kTrashFolder);
  if (names.empty()) return;
  // A step's name must be gone for good before its files are.
  store_->sync_folder(kTrashFolder);
  store_->sync_folder("");
  for (const std::string& name : names) store_->remove(join(kTrashFolder, name));
}

void Publisher::move_to_trash(const std::string& path) {
  store_->make_folder(kTrashFolder);
  store_->rename(path, join(kTrashFolder, random_id()));
}

}  // namespace stillframe
