#include "config/config.hpp"

#include <fstream>

#include "tests/support.hpp"

namespace stillframe {
namespace {

std::string meaning(const std::string& yaml) { return render_config(parse_config(yaml, "a.yaml")); }

TEST(Config, TheShippedFileListsEveryKeyWithItsDefault) {
  EXPECT_EQ(render_config(load_config("config/stillframe.yaml")), render_config({}));
  const std::string shipped = concat(std::ifstream("config/stillframe.yaml").rdbuf());
  std::istringstream settings(render_config({}));
  for (std::string line; std::getline(settings, line);)
    EXPECT_THAT(shipped, testing::HasSubstr(line.substr(line.find('.') + 1)));
}

TEST(Config, AFileAsPeopleSaveItMeansTheSame) {
  const std::string clean = "save:\n  every_steps: 1000\n  on_signals: [SIGTERM]\nmemory: {device: 4GiB}\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : clean) utf16 += {c, '\0'};
  EXPECT_THAT(meaning(clean), testing::HasSubstr("4294967296B"));
  EXPECT_EQ(meaning(utf16), meaning(clean));
  EXPECT_EQ(meaning("\xef\xbb\xbfSave:\r\n  every_steps : 1_000 \r\n  on_signals: term\r\nmemory.device: '4 gib'"),
            meaning(clean));
  EXPECT_EQ(meaning("# nothing\n"), render_config({}));
}

TEST(Config, AnErrorHasTheFileTheLineAndTheCause) {
  for (const auto& [yaml, message] : std::vector<std::pair<std::string, std::string>>{
           {"\nsave:\n  every_step: 5", "a.yaml:3: unknown key 'save.every_step'.*'save.every_steps'"},
           {"kep: {last: 1}", "a.yaml:1: .* nearest valid key is 'keep'"},
           {"linger_seconds: 1", "nearest valid key is 'memory.linger_seconds'"},
           {"keep:\n  last: 0", "a.yaml:2: 'keep.last' must be a whole number of 1 or more, or null, not '0'"},
           {"keep: {last: 1.5}", "whole number"},
           {"keep: {last: 1.000}", "whole number"},
           {"keep: {last: [1]}", "not .1."},
           {"keep: 3", "'keep' must be a mapping"},
           {"timeout_seconds: nan", "a number above 0"},
           {"memory: {device: 4}", "with a unit"},
           {"save: {on_signals: [SIGKILL]}", "not .SIGKILL."},
           {"log: {level: info}\nlog: {level: debug}", "a.yaml:2: 'log' is given twice"},
           {"save: [", "not valid YAML"},
           {"save:\n\tevery_steps: 1", "a.yaml:2: .* not tabs"},
           {std::string(60000, '['), "not valid YAML"},
           {std::string(70000, '#'), "at most 65536 bytes"}}) {
    EXPECT_THAT([text = yaml] { meaning(text); }, fails_with(message));
  }
  EXPECT_THAT([] { load_config("absent.yaml"); }, fails_with("absent.yaml: No such file"));
  EXPECT_THAT([] { load_config("config"); }, fails_with("Is a directory"));
}

}  // namespace
}  // namespace stillframe
