#include "describer.hpp"

namespace stillframe {
namespace {

// As in _description.py.
enum Row : uint8_t { kPath, kRegion, kFlags, kAnchor, kAlias };
enum ValueRow : uint8_t { kPickle = 1, kFingerprint = 4 };
constexpr unsigned kSharingBits = 3;
constexpr unsigned kFrozen = 4;
constexpr unsigned kFenceable = 8;
constexpr unsigned kUnchecked = 16;
constexpr unsigned kShelf = 32;

py::handle field(py::handle row, Py_ssize_t index) { return PyTuple_GetItem(row.ptr(), index); }

Described start_entry(py::handle row) {
  const auto flags = field(row, kFlags).cast<unsigned>();
  Described described{.anchor = field(row, kAnchor).cast<std::string>(),
                      .shelf = flags / kShelf,
                      .frozen = (flags & kFrozen) != 0,
                      .fenceable = (flags & kFenceable) != 0,
                      .unchecked = (flags & kUnchecked) != 0};
  described.entry.sharing = static_cast<Sharing>(flags & kSharingBits);
  for (const py::handle key : field(row, kPath))
    append_key(described.entry, {std::string(py::str(key)), py::isinstance<py::int_>(key)});
  return described;
}

// Consecutive rows with one path are the pieces of one tensor.
std::shared_ptr<const Description> build(const py::list& rows, const std::vector<PieceList::Added>& pieces) {
  auto description = std::make_shared<Description>();
  for (size_t i = 0; i < pieces.size(); ++i) {
    const py::handle row = rows[i];
    const py::handle region = field(row, kRegion);
    if (i == 0 || !field(row, kPath).is(field(rows[i - 1], kPath))) {
      Entry& entry = description->emplace_back(start_entry(row)).entry;
      entry.dtype = *pieces[i].dtype;
      entry.item_bytes = pieces[i].item_bytes;
      entry.shape = region.is_none() ? *pieces[i].size : field(region, 0).cast<Dims>();
      entry.placement = region.is_none() ? "" : field(region, 2).cast<std::string>();
      entry.on_accelerator = pieces[i].on_accelerator;
      entry.alias_of = field(row, kAlias).cast<std::string>();
    }
    Entry& entry = description->back().entry;
    entry.chunks.push_back({PieceList::box_of(pieces[i], region)});
    if (pieces[i].on_accelerator != entry.on_accelerator)
      throw Error("'", entry.name, "' has parts on several devices of one rank");
    if (volume(*pieces[i].size) > 0 && !fits_in(entry.chunks.back().box, entry.shape))
      throw Error("a part of '", entry.name, "' lies outside its shape");
  }
  return description;
}

// Actors drop these on threads that must not wait for the GIL.
void release_later(PyObject* object) {
  const auto release = [](void* held) {
    Py_DECREF(held);
    return 0;
  };
  if (Py_IsInitialized() != 0) Py_AddPendingCall(release, object);
}

/// A small part is copied, and a large one is borrowed.
Bytes hold(py::handle part, std::vector<std::shared_ptr<const void>>& owners, py::list& borrowed) {
  const Bytes bytes = bytes_of(part);
  if (bytes.size() < kMiB) {
    const auto copy = std::make_shared<const std::string>(bytes.begin(), bytes.end());
    owners.push_back(copy);
    return *copy;
  }
  borrowed.append(part);
  return bytes;
}

std::shared_ptr<const Values> build_values(const py::list& rows) {
  auto values = std::make_shared<Values>();
  py::list borrowed;
  for (const py::handle row : rows) {
    Entry& entry = values->description.emplace_back(start_entry(row)).entry;
    entry.shape = {0};
    for (std::vector<Bytes>& parts = values->pickles.emplace_back(); const py::handle part : field(row, kPickle))
      entry.shape[0] += std::ssize(parts.emplace_back(hold(part, values->owners, borrowed)));
    entry.chunks.push_back({whole(entry.shape)});
    values->fingerprints.push_back(field(row, kFingerprint).cast<uint64_t>());
  }
  if (!borrowed.empty()) values->owners.emplace_back(borrowed.release().ptr(), release_later);
  return values;
}

}  // namespace

LiveState Describer::describe(const py::list& rows, const py::list& tensors, const py::list& values, bool allow_meta) {
  PieceList list(device_);
  std::vector<PieceList::Added> pieces;
  pieces.reserve(rows.size());
  for (const py::handle row : rows) {
    try {
      pieces.push_back(list.add(tensors[pieces.size()], field(row, kRegion), allow_meta));
    } catch (const Error& error) {
      throw Error("'", start_entry(row).entry.name, "' ", error.what());
    }
  }
  if (!description_ || !rows.equal(rows_) || !still_fits(pieces)) {
    description_ = build(rows, pieces);
    rows_ = rows;
  }
  return {description_, list.tensors(), build_values(values)};
}

bool Describer::still_fits(const std::vector<PieceList::Added>& pieces) const {
  auto piece = pieces.begin();
  for (const Described& described : *description_) {
    for (const Chunk& chunk : described.entry.chunks) {
      if (*piece->size != chunk.box.size || *piece->dtype != described.entry.dtype ||
          piece->on_accelerator != described.entry.on_accelerator)
        return false;
      ++piece;
    }
  }
  return true;
}

}  // namespace stillframe
