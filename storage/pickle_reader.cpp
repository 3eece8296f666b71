#include "storage/pickle_reader.hpp"

#include "core/error.hpp"
#include "storage/hash.hpp"

namespace stillframe {
namespace {

using Kind = Pickled::Kind;

[[noreturn]] void malformed(std::string_view why) { throw Damage("a pickle ", why); }

void expect(bool condition) {
  if (!condition) malformed("does not have the expected structure");
}

class Machine {
 public:
  Machine(std::string_view bytes, std::deque<Pickled>& nodes) : rest_(bytes), nodes_(&nodes) {}

  const Pickled* run() {
    for (auto opcode = number(1); opcode != '.'; opcode = number(1)) {
      if (!load_scalar(opcode) && !load_container(opcode) && !load_object(opcode) && !manage(opcode)) {
        malformed(concat("has the unsupported opcode ", opcode));
      }
    }
    return pop();
  }

 private:
  bool load_scalar(uint64_t opcode) {
    switch (opcode) {
      case 'N': push(Kind::none); break;
      case 0x88: push(Kind::boolean).integer = 1; break;
      case 0x89: push(Kind::boolean); break;
      case 'K': push_integer(static_cast<int64_t>(number(1))); break;
      case 'M': push_integer(static_cast<int64_t>(number(2))); break;
      case 'J': push_integer(static_cast<int32_t>(number(4))); break;
      case 0x8a: push_long(take(number(1))); break;
      case 0x8b: push_long(take(number(4))); break;
      case 'G': push(Kind::real).integer = static_cast<int64_t>(__builtin_bswap64(number(8))); break;
      case 0x8c: push_sized(Kind::text, 1); break;
      case 'X': push_sized(Kind::text, 4); break;
      case 0x8d: push_sized(Kind::text, 8); break;
      case 'C': push_sized(Kind::bytes, 1); break;
      case 'B': push_sized(Kind::bytes, 4); break;
      case 0x8e: push_sized(Kind::bytes, 8); break;
      case 0x96: push_sized(Kind::byte_array, 8); break;
      default: return false;
    }
    return true;
  }

  bool load_container(uint64_t opcode) {
    switch (opcode) {
      case ')': push(Kind::tuple); break;
      case ']': push(Kind::list); break;
      case '}': push(Kind::dict); break;
      case 0x8f: push(Kind::set); break;
      case 0x85:
      case 0x86:
      case 0x87: wrap(Kind::tuple, opcode - 0x84); break;
      case 't': wrap(Kind::tuple, since_mark()); break;
      case 'l': wrap(Kind::list, since_mark()); break;
      case 'd': wrap(Kind::dict, since_mark()); break;
      case 0x91: wrap(Kind::frozen_set, since_mark()); break;
      case 'a': extend(Kind::list, 1); break;
      case 'e': extend(Kind::list, since_mark()); break;
      case 's': extend(Kind::dict, 2); break;
      case 'u': extend(Kind::dict, since_mark()); break;
      case 0x90: extend(Kind::set, since_mark()); break;
      default: return false;
    }
    return true;
  }

  bool load_object(uint64_t opcode) {
    switch (opcode) {
      case 'c':
        push(Kind::text).text = line();
        push(Kind::text).text = line();
        [[fallthrough]];
      case 0x93:
        wrap(Kind::global, 2);
        expect(top().at(0).kind == Kind::text && top().at(1).kind == Kind::text);
        break;
      case 'Q': wrap(Kind::persistent_id, 1); break;
      case 'R':
      case 0x81:
        expect(top().kind == Kind::tuple);
        push(Kind::none);
        push(Kind::list);
        push(Kind::dict);
        wrap(Kind::call, 5);
        expect(top().at(Pickled::kCallable).kind == Kind::global);
        break;
      case 'b': {
        Pickled* state = pop();
        expect(top().kind == Kind::call);
        top().items[Pickled::kState] = state;
        break;
      }
      default: return false;
    }
    return true;
  }

  bool manage(uint64_t opcode) {
    switch (opcode) {
      case 0x80: take(1); break;  // protocol
      case 0x95: take(8); break;  // frame
      case '(': marks_.push_back(stack_.size()); break;
      case 0x94: remember(memo_.size()); break;
      case 'q': remember(number(1)); break;
      case 'r': remember(number(4)); break;
      case 'h': recall(number(1)); break;
      case 'j': recall(number(4)); break;
      default: return false;
    }
    return true;
  }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) malformed("is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t bytes) { return little_endian(take(bytes)); }

  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  Pickled& push(Kind kind) {
    Pickled& node = nodes_->emplace_back();
    node.kind = kind;
    stack_.push_back(&node);
    return node;
  }

  void push_integer(int64_t value) { push(Kind::integer).integer = value; }
  void push_sized(Kind kind, size_t length_bytes) { push(kind).text = take(number(length_bytes)); }

  void push_long(std::string_view bytes) {
    if (bytes.size() > 8) {
      push(Kind::big_integer).text = bytes;
      return;
    }
    const size_t unused = bytes.empty() ? 0 : 64 - (8 * bytes.size());
    push_integer(static_cast<int64_t>(little_endian(bytes) << unused) >> unused);
  }

  Pickled& top() {
    expect(!stack_.empty());
    return *stack_.back();
  }

  Pickled* pop() {
    Pickled* node = &top();
    stack_.pop_back();
    return node;
  }

  size_t since_mark() {
    expect(!marks_.empty() && marks_.back() <= stack_.size());
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void move_items(size_t count, Pickled& into) {
    expect(count <= stack_.size() && (into.kind != Kind::dict || count % 2 == 0));
    into.items.insert(into.items.end(), stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
  }

  void wrap(Kind kind, size_t count) {
    Pickled& node = push(kind);
    stack_.pop_back();
    move_items(count, node);
    stack_.push_back(&node);
  }

  void extend(Kind kind, size_t count) {
    expect(count < stack_.size());
    Pickled* target = stack_[stack_.size() - count - 1];
    if (target->kind == Kind::call)
      target = target->items[kind == Kind::dict ? Pickled::kDictItems : Pickled::kListItems];
    expect(target->kind == kind);
    move_items(count, *target);
  }

  void remember(uint64_t index) {
    expect(index <= memo_.size());
    if (index == memo_.size()) memo_.emplace_back();
    memo_[index] = &top();
  }

  void recall(uint64_t index) {
    expect(index < memo_.size());
    stack_.push_back(memo_[index]);
  }

  std::string_view rest_;
  std::deque<Pickled>* nodes_;
  std::vector<Pickled*> stack_;
  std::vector<Pickled*> memo_;
  std::vector<size_t> marks_;
};

// References let a few bytes spell an endless or enormous tree. After this, any walk is bounded.
void check_expansion(const Pickled& node, int depth, uint64_t& budget) {
  if (depth > kMaxPickleDepth) malformed(concat("contains itself or nests deeper than ", kMaxPickleDepth, " levels"));
  const uint64_t cost = 1 + (node.text.size() / 8);
  if (cost > budget) malformed("repeats its parts too often");
  budget -= cost;
  for (const Pickled* item : node.items) check_expansion(*item, depth + 1, budget);
}

uint64_t fingerprint_of(const Pickled& node) {
  uint64_t result = mix(static_cast<uint64_t>(node.kind), node.text.empty() ? node.integer : hash_of(node.text).low);
  for (size_t i = 0; i < node.items.size(); ++i) {
    const uint64_t item = fingerprint_of(*node.items[i]);
    if (node.kind == Kind::dict) {
      result += mix(item, fingerprint_of(*node.items[++i]));
    } else {
      result = node.kind == Kind::set || node.kind == Kind::frozen_set ? result + item : mix(result, item);
    }
  }
  return mix(result, node.items.size());
}

}  // namespace

const Pickled& Pickled::at(size_t index) const {
  expect(index < items.size());
  return *items[index];
}

int64_t Pickled::as_integer() const {
  expect(kind == Kind::integer);
  return integer;
}

std::string_view Pickled::as_text() const {
  expect(kind == Kind::text);
  return text;
}

Dims Pickled::as_dims() const {
  if (kind == Kind::call) return at(kArguments).at(0).as_dims();
  expect(kind == Kind::tuple || kind == Kind::list);
  Dims dims;
  for (const Pickled* item : items) dims.push_back(item->as_integer());
  return dims;
}

std::string_view Pickled::global_name() const {
  if (kind == Kind::call) return at(kCallable).global_name();
  expect(kind == Kind::global);
  return at(1).text;
}

const Pickled* Pickled::find(std::string_view key) const {
  if (kind == Kind::call) return at(kState).find(key);
  for (size_t i = 0; kind == Kind::dict && i < items.size(); i += 2) {
    if (items[i]->kind == Kind::text && items[i]->text == key) return items[i + 1];
  }
  return nullptr;
}

const Pickled& Pickled::operator[](std::string_view key) const {
  const Pickled* value = find(key);
  if (value == nullptr) malformed(concat("lacks the field '", key, "'"));
  return *value;
}

Pickle::Pickle(std::string_view bytes) : root_(Machine(bytes, nodes_).run()) {
  uint64_t budget = (16 * bytes.size()) + kMiB;
  check_expansion(*root_, 0, budget);
}

uint64_t Pickle::fingerprint() const { return fingerprint_of(*root_); }

}  // namespace stillframe
