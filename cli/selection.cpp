#include "cli/selection.hpp"

#include <utility>

#include "cli/elements.hpp"
#include "core/dtype.hpp"
#include "storage/json_file.hpp"

namespace stillframe {
namespace {

const std::string kRecipeName = "export.json";
constexpr int64_t kLargestValueBytes = 16 * kMiB;

/// The entry's keys below `part`. None if it is not inside it.
std::vector<Key> keys_below(const Entry& entry, const std::string& part) {
  std::vector<Key> keys = keys_of(entry);
  if (part.empty()) return keys;
  if (!entry.name.starts_with(part + ".")) return {};
  const auto first =
      std::ranges::find(keys, entry.name.data() + part.size() + 1, [](Key key) { return key.text.data(); });
  return {first, keys.end()};
}

std::vector<Exported> entries_below(const Catalog& catalog, const std::string& part) {
  std::vector<Exported> items;
  for (const Entry& entry : catalog.entries()) {
    const std::vector<Key> keys = keys_below(entry, part);
    if (keys.empty() || entry.name.starts_with(kReservedPrefix)) continue;
    const std::string name = entry.name.substr(part.empty() ? 0 : part.size() + 1);
    Exported& item = items.emplace_back(Exported{name, {}, &catalog.holder(entry), entry.dtype, entry.item_bytes});
    for (const Key key : keys) item.keys.push_back({std::string(key.text), key.is_index});
  }
  return items;
}

[[noreturn]] void refuse_part(Checkpoint& checkpoint, const std::string& part) {
  std::set<std::string> parts;
  for (const Entry& entry : checkpoint.everything().catalog.entries()) {
    const std::vector<Key> keys = keys_of(entry);
    if (keys.size() < 2 || entry.name.starts_with(kReservedPrefix)) continue;
    parts.emplace(keys[0].text);
    if (keys.size() > 2 && !keys[1].is_index) parts.insert(concat(keys[0].text, ".", keys[1].text));
  }
  throw Error(checkpoint.locate(), " has no '", part, "'",
              parts.empty() ? "" : ". --part can choose from " + format_list({parts.begin(), parts.end()}));
}

[[noreturn]] void refuse(const std::string& reason) {
  throw Error("the model cannot be exported as a whole: ", reason,
              ". --all-weights exports its shared weights as they are");
}

// Where the reader ties only the names in `retied` by itself, every other name needs the bytes.
void mark_ties(std::vector<Exported>& items, const std::optional<std::set<std::string>>& retied) {
  std::unordered_map<const Entry*, const Exported*> stored;
  const auto may_go = [&](const Exported& item) { return !retied || retied->contains(item.name); };
  for (const Exported& item : items) {
    if (!may_go(item)) stored.emplace(item.holder, &item);
  }
  for (Exported& item : items) {
    const Exported* first = stored.emplace(item.holder, &item).first->second;
    if (may_go(item) && first != &item) item.same_as = first->name;
  }
}

void follow_recipe(const nlohmann::json& recipe, Selection& selection) {
  if (recipe.contains("refusal")) refuse(recipe["refusal"].get<std::string>());
  selection.stem = recipe.at("stem");
  recipe.at("files").get_to(selection.companions);
  const auto escapes = [](const auto& file) { return !is_plain_name(file.first) || !file.first.ends_with(".json"); };
  if (!is_plain_name(selection.stem) || std::ranges::any_of(selection.companions, escapes))
    throw Damage(kRecipeName, " points outside its folder");
  if (!recipe.contains("names")) return;
  const nlohmann::json& names = recipe["names"];
  const std::string mark = "." + recipe.at("adapter").get<std::string>() + ".";
  const auto is_stray = [&](const Exported& item) {
    return !names.contains(item.name) && (item.name + ".").find(mark) != std::string::npos;
  };
  const auto listed =
      std::ranges::count_if(selection.weights, [&](const Exported& item) { return names.contains(item.name); });
  if (std::cmp_not_equal(listed, names.size()) || std::ranges::any_of(selection.weights, is_stray))
    refuse("its adapter is in several pipeline stages, or changed after the Checkpointer was constructed");
  std::erase_if(selection.weights, [&](const Exported& item) { return !names.contains(item.name); });
  for (Exported& item : selection.weights) {
    item.name = names[item.name];
    item.keys = {{item.name}};
  }
}

// from_pretrained converts the weights to the dtype that the configuration names.
void record_dtype(Selection& selection) {
  const auto config = selection.companions.find("config.json");
  const auto first = std::ranges::find_if(selection.weights, is_convertible, &Exported::dtype);
  if (config == selection.companions.end() || first == selection.weights.end()) return;
  Json fields = Json::parse(config->second);
  fields[fields.contains("torch_dtype") ? "torch_dtype" : "dtype"] = first->dtype;
  config->second = fields.dump(2) + "\n";
}

void read_values(Checkpoint& checkpoint, std::vector<Exported>& items) {
  std::vector<const Entry*> entries;
  for (const Exported& item : items) {
    if (!item.holder->is_value()) continue;
    if (item.holder->shape[0] > kLargestValueBytes)
      throw Error("'", item.name, "' is a Python value of over ", format_bytes(kLargestValueBytes),
                  ", too large to export");
    entries.push_back(item.holder);
  }
  std::vector<ArchivedValue> values = checkpoint.read_values(entries);
  for (auto value = values.begin(); Exported& item : items) {
    if (item.holder->is_value()) item.pickle = std::move((value++)->pickle);
  }
}

}  // namespace

Selection select_for_export(Checkpoint& checkpoint, const Arguments& arguments) {
  const std::string part = arguments.part.empty() ? "model" : arguments.part;
  if (!arguments.optimizer && !part.starts_with("optimizer")) checkpoint.pass_over("optimizer.state.");
  const Catalog& catalog = checkpoint.everything().catalog;
  Selection selection{entries_below(catalog, part)};
  const bool flat = std::ranges::all_of(catalog.entries(), [](const Entry& entry) {
    return entry.path.size() == 1 || entry.name.starts_with(kReservedPrefix);
  });
  if (flat && arguments.part.empty()) selection.weights = entries_below(catalog, "");
  if (selection.weights.empty()) refuse_part(checkpoint, part);

  if (arguments.optimizer) {
    selection.optimizer = entries_below(catalog, "optimizer");
    if (selection.optimizer.empty()) throw Error(checkpoint.locate(), " has no 'optimizer'");
    for (Exported& item : selection.optimizer) {
      item.name = "optimizer." + item.name;
      item.keys.insert(item.keys.begin(), {"optimizer"});
    }
  }
  for (Exported& item : selection.weights) {
    if (arguments.dtype.empty() || !is_convertible(item.dtype)) continue;
    item.dtype = arguments.dtype;
    item.item_bytes = find_dtype(item.dtype)->bytes;
  }
  try {
    const auto recipes = parse_json(checkpoint.attachment(kRecipeName).value_or("{}"), checkpoint.locate(kRecipeName));
    const auto recipe = recipes.find(part);
    const bool follows = recipe != recipes.end() && (!arguments.all_weights || recipe->value("stem", "") == "model");
    if (follows) follow_recipe(*recipe, selection);
    mark_ties(selection.weights,
              follows ? std::optional(recipe->at("tied").get<std::set<std::string>>()) : std::nullopt);
    record_dtype(selection);
  } catch (const nlohmann::json::exception&) {
    throw Damage(checkpoint.locate(kRecipeName), " is malformed");
  }
  read_values(checkpoint, selection.weights);
  read_values(checkpoint, selection.optimizer);
  return selection;
}

}  // namespace stillframe
