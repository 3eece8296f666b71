#include "storage/publisher.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "storage/dcp_metadata.hpp"
#include "storage/staging.hpp"

namespace stillframe {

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
  Published published{read_receipt(*store_, join(staging, receipt_name(0))).save};
  const SaveInfo& save = published.save;
  if (save.id() != save_id) throw Damage(store_->locate(staging), " holds a receipt of another save");
  if (!save.name.empty()) check_checkpoint_name(save.name);
  const Commit commit = place_in_history(save);

  // A staged manifest means that an earlier attempt had checked everything and may have moved files.
  Manifest manifest = store_->status(join(staging, kManifestName)) ? read_manifest(*store_, staging)
                                                                   : assembler_.assemble(save, published.figures);
  published.figures.bytes = manifest.bytes;
  manifest.commit = commit;
  store_->sync_folder(staging);
  store_->write_atomically(join(staging, kManifestName), render_manifest(manifest));
  store_->sync_folder(staging);

  check_lease_();
  const std::string target = target_folder(save);
  surveyor_.forget(save.step);
  if (!save.name.empty()) store_->make_way_for_folder(target);
  if (!store_->renames() || !store_->list(target).empty()) {
    replace(manifest, target);
  } else {
    store_->rename(staging, target);
    store_->sync_folder("");
    for (size_t rank = 0; rank < manifest.world_size; ++rank) store_->remove(join(target, receipt_name(rank)));
  }
  return published;
}

Commit Publisher::place_in_history(const SaveInfo& save) {
  if (!save.in_history()) return next_commit({}, save);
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

// The new files join any old ones under names of their own, and the manifest switches between them.
void Publisher::replace(const Manifest& manifest, const std::string& target) {
  const std::string id = manifest.commit.save_id();
  const std::string staging = pending_folder(id);
  point_at(*store_, id, target);
  for (const std::string& name : store_->renames() ? store_->list(staging) : std::vector<std::string>()) {
    if (is_rank_file(name)) store_->rename(join(staging, name), join(target, name));
  }
  store_->sync_folder(target);
  store_->write_atomically(join(target, kManifestName), render_manifest(manifest));
  move_in_companions(manifest, target);
  remove_replaced_files(manifest, target);
  // Without its first receipt it is never committed again, and the others can wait.
  store_->remove(join(staging, receipt_name(0)));
  store_->sync_folder(staging);
  to_discard_.push_back(id);
}

void Publisher::move_in_companions(const Manifest& manifest, const std::string& target) {
  for (const auto& [name, hash] : manifest.files) {
    const std::string staged = join(pending_folder(manifest.commit.save_id()), name);
    if (store_->status(staged)) store_->rename(staged, join(target, name));
  }
  store_->sync_folder(target);
}

void Publisher::remove_replaced_files(const Manifest& manifest, const std::string& target) {
  // Without a cheap rename, a later save of the same step may be writing here already.
  const std::vector<std::string> unfinished = store_->renames() ? std::vector{manifest.commit.save_id()} : pending();
  std::vector<std::string> names = store_->list(target);
  std::erase_if(names, [&](const std::string& name) {
    if (name == kDcpMetadataName) return manifest.files.contains(name);
    const bool payload = is_rank_file(name) || name.ends_with(".distcp");
    return !payload ||
           std::ranges::any_of(unfinished, [&](const std::string& id) { return name.starts_with(id + "-"); });
  });
  run_in_parallel(names.size(), store_->renames() ? 1 : store_->pace().threads, [&](size_t i, size_t) {
    store_->renames() ? move_to_trash(join(target, names[i])) : store_->remove(join(target, names[i]));
  });
}

std::vector<int64_t> Publisher::retire(const SaveInfo& save) {
  if (!save.in_history() || (save.keep.last == 0 && save.keep.every_steps == 0)) return {};
  const History history = surveyor_.survey().history;
  std::vector<int64_t> steps = steps_to_retire(history, save);
  if (!steps.empty()) check_lease_();
  for (const Commit& commit : history) {
    if (!commit.set_aside && std::ranges::count(steps, commit.step) > 0) withdraw(commit);
  }
  return steps;
}

void Publisher::withdraw(const Commit& commit) {
  const std::string folder = step_folder(commit.step);
  if (store_->renames()) return move_to_trash(folder);
  // It becomes an unfinished save again, which any lease holder clears.
  point_at(*store_, commit.save_id(), folder);
  store_->create_marker(join(pending_folder(commit.save_id()), kRetiredMarker));
  store_->remove(join(folder, kManifestName));
  to_discard_.push_back(commit.save_id());
}

std::string Publisher::set_aside(int64_t step) {
  check_lease_();
  std::string name = concat(kSetAsidePrefix, step_folder(step), "-", random_id());
  store_->rename(step_folder(step), name);
  store_->sync_folder("");
  return name;
}

bool Publisher::finish_if_committed(const std::string& save_id, const std::string& folder) {
  if (!store_->status(join(folder, kManifestName))) return false;
  try {
    const Manifest manifest = read_manifest(*store_, folder);
    if (manifest.commit.save_id() != save_id) return false;
    move_in_companions(manifest, folder);
    return true;
  } catch (const Damage&) {
    return true;  // When in doubt, nothing is deleted.
  }
}

void Publisher::remove_companions(const std::string& folder) {
  const std::vector<std::string> names = store_->list(folder);
  if (std::ranges::count(names, kManifestName) > 0) return;  // The step has been saved again.
  for (const std::string& name : names) {
    if (!is_rank_file(name)) store_->remove(join(folder, name));
  }
}

void Publisher::discard(const std::string& save_id) {
  if (std::ranges::count(pending(), save_id) == 0) return;
  check_lease_();
  const std::string staging = pending_folder(save_id);
  store_->remove(join(staging, receipt_name(0)));  // A half-deleted save must not look complete.
  store_->sync_folder(staging);
  const std::vector<std::string> names = store_->list(staging);
  for (const std::string& name : names) {
    const auto folder = pointed_at(name);
    if (!folder || !(folder->empty() || is_plain_name(*folder)) || finish_if_committed(save_id, *folder)) continue;
    if (std::ranges::count(names, kRetiredMarker) > 0) remove_companions(*folder);
    store_->remove_prefixed(*folder, save_id + "-");
  }
  store_->remove(staging);
}

void Publisher::empty_trash() {
  for (; !to_discard_.empty(); to_discard_.pop_back()) discard(to_discard_.back());
  if (!store_->renames()) return;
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
