#include "storage/roster.hpp"

#include "storage/codec.hpp"
#include "storage/pickle_writer.hpp"

namespace stillframe {
namespace {

constexpr std::string_view kSuffix = "-ranks.index";
// A slot is a record's offset, its length and the two halves of its hash.
constexpr uint64_t kSlotBytes = 32;
constexpr uint64_t kSmallRosterBytes = 256 << 10;
constexpr uint64_t kMaxRosterBytes = 4 * kGiB;

}  // namespace

std::string roster_name(const std::string& save_id) { return concat(save_id, kSuffix); }

std::optional<std::string> save_of_roster(const std::string& name) {
  return name.ends_with(kSuffix) ? std::optional(name.substr(0, name.size() - kSuffix.size())) : std::nullopt;
}

std::string render_roster(const SharedNames& names, const std::vector<RankRecord>& ranks) {
  std::string slots;
  std::string records;
  const auto add = [&](const std::string& record) {
    const Hash hash = hash_of(record);
    for (const uint64_t field :
         {(kSlotBytes * (ranks.size() + 1)) + records.size(), record.size(), hash.high, hash.low})
      append_little_endian(slots, field, 8);
    records += record;
  };
  add(encode(names));
  for (const RankRecord& rank : ranks) add(encode(rank));
  return slots + records;
}

Roster::Roster(std::unique_ptr<Reader> file, std::string save_id, std::string where)
    : file_(std::move(file)), save_id_(std::move(save_id)), where_(std::move(where)) {
  if (file_->size() <= kSmallRosterBytes) read_ahead();
}

Roster::Roster(const Store& store, const std::string& folder, const std::string& save_id)
    : Roster(store.open(join(folder, roster_name(save_id)), FileKind::checkpoint), save_id,
             store.locate(join(folder, roster_name(save_id)))) {}

void Roster::read_ahead() {
  const auto content = std::make_shared<std::string>(read_all(*file_, kMaxRosterBytes, where_));
  file_ = std::make_unique<MemoryReader>(*content, content);
}

template <class Record>
Record Roster::read(size_t slot) const {
  Scratch scratch;
  const Bytes fields = file_->read(slot * kSlotBytes, kSlotBytes, scratch);
  if (fields.size() != kSlotBytes) throw Damage(where_, " is cut short");
  const auto field = [&](size_t i) { return little_endian(fields.subspan(8 * i, 8)); };
  const Hash hash{field(2), field(3)};
  const Bytes bytes = file_->read(field(0), std::min(field(1), kMaxIndexBytes), scratch);
  if (bytes.size() != field(1) || hash_of(bytes) != hash) throw Damage(where_, " does not match its hash");
  auto record = decode<Record>({bytes.data(), bytes.size()}, where_);
  if (record.save_id != save_id_) throw Damage(where_, " belongs to another save");
  return record;
}

SharedNames Roster::names() const { return read<SharedNames>(0); }

RankRecord Roster::record(size_t rank) const {
  auto record = read<RankRecord>(rank + 1);
  if (record.rank != rank) throw Damage(where_, " is malformed");
  return record;
}

}  // namespace stillframe
