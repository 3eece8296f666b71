#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "cli/commands.hpp"
#include "core/error.hpp"
#include "runtime/keeper/keeper.hpp"
#include "storage/s3_access.hpp"

namespace {

using namespace stillframe;

[[noreturn]] void run_keeper(const KeeperOptions& options) {
  if (::fcntl(protocol::kListenerDescriptor, F_GETFD) < 0)
    throw Error("a keeper is started by the trainers that need it, not by hand");
  // The trainer waits for this first process only, so it is left with no child to reap.
  if (const pid_t child = ::fork(); child != 0) std::_Exit(child < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
  // Schedulers send these to every process of a job. They are meant for the trainers.
  for (const int number : {SIGPIPE, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ, SIGQUIT})
    std::ignore = std::signal(number, SIG_IGN);
  Keeper keeper(options, Descriptor(protocol::kListenerDescriptor));
  keeper.run();
  std::_Exit(EXIT_SUCCESS);  // Its sockets close last, which tells the trainers that it is gone.
}

using Command = int (*)(const Arguments&);

CLI::App* add_command(CLI::App& app, const char* name, const char* purpose, Command command, Arguments& arguments,
                      int& status) {
  CLI::App* added = app.add_subcommand(name, purpose);
  added
      ->add_option("path", arguments.path,
                   "A run's folder, meaning its newest step, or one checkpoint; or an s3:// URL")
      ->required();
  added->add_flag("--json", arguments.json, "Report as JSON");
  return added->callback([command, &arguments, &status] { status = command(arguments); });
}

CLI::App* with_filter(CLI::App* command, Arguments& arguments) {
  command->add_option("-f,--filter", arguments.filter, "Only names that contain this text, or match this glob");
  command->add_flag("--all", arguments.internal, "Also stillframe's own entries, such as each rank's random state");
  return command;
}

void add_export_options(CLI::App* command, Arguments& arguments) {
  const std::map<std::string, std::string> short_names{
      {"fp32", "float32"}, {"fp16", "float16"}, {"bf16", "bfloat16"}, {"fp64", "float64"}};
  CLI::Option* to = command->add_option(
      "--to", arguments.to, "A .safetensors or .pt file, or else a folder for Hugging Face's shards and their index");
  command->add_option("--dtype", arguments.dtype, "Convert floating-point weights")
      ->transform(CLI::IsMember({"float32", "bfloat16", "float16", "float64"}, CLI::ignore_case))
      ->transform(CLI::Transformer(short_names, CLI::ignore_case).description(""));
  command->add_flag("--optimizer", arguments.optimizer, "Also export the optimizer's state");
  command->add_option("--part", arguments.part, "What to export in place of 'model', such as 'ema' or 'model.policy'");
  command->add_flag("--all-weights", arguments.all_weights,
                    "The weights as they are saved, and not just a PEFT model's adapter");
  command->add_option("--shard-size", arguments.shard_bytes, "The most that a shard holds (default: 5GB)")
      ->transform(CLI::AsSizeValue(true).description(""));
  command->add_flag("--force", arguments.force, "Replace an earlier export");
  command
      ->add_flag("--dcp-metadata", arguments.dcp_metadata, "Only add the .metadata that a very large checkpoint lacks")
      ->excludes(to);
}

int run(int argc, char** argv) {
  CLI::App app("Checkpoints for distributed PyTorch", "stillframe");
  app.set_version_flag("--version", STILLFRAME_VERSION);
  app.require_subcommand(1);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return "stillframe: " + printable(error.what()) + "\nRun with --help for more.\n";
  });

  Arguments arguments;
  int status = EXIT_SUCCESS;
  const auto add = [&](const char* name, const char* purpose, Command command) {
    return add_command(app, name, purpose, command, arguments, status);
  };
  add("ls", "List a run's checkpoints", run_list);
  with_filter(add("inspect", "Show names, shapes, dtypes and aliases", run_inspect), arguments);
  add("verify", "Check every hash", run_verify);
  with_filter(add("diff", "Show what changed, by how much, and where NaN or Inf appear", run_diff), arguments)
      ->add_option("later", arguments.other_path, "The checkpoint to compare it with")
      ->required();
  add_export_options(add("export", "Write weights as safetensors or a .pt file", run_export), arguments);
  add("status", "Show what each rank's save is doing", run_status)
      ->add_option("--trace", arguments.trace, "Write a timeline for Perfetto to this file");

  KeeperOptions options;
  CLI::App* keeper =
      app.add_subcommand("keeper", "Hold and write one node's snapshots (trainers start this themselves)");
  keeper->add_option("--id", options.folder_id, "The id that is stored in the folder")->required();
  keeper->add_option("--log-level", options.log_level, "Write a log file at this level");
  keeper->add_option_function<std::string>("--python", set_helper_python, "The interpreter that has botocore");
  keeper->add_option("folder", options.folder, "The run's folder")->required();
  keeper->callback([&] { run_keeper(options); });

  CLI11_PARSE(app, argc, argv);
  if (!std::cout.flush()) throw Error("cannot write the report: ", system_message());
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "stillframe: " << stillframe::printable(error.what()) << '\n';
    return EXIT_FAILURE;
  }
}
