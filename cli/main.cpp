#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "core/error.hpp"
#include "runtime/keeper/keeper.hpp"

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

int run(int argc, char** argv) {
  CLI::App app("Checkpoints for distributed PyTorch", "stillframe");
  app.set_version_flag("--version", STILLFRAME_VERSION);
  app.require_subcommand();

  KeeperOptions options;
  CLI::App* keeper =
      app.add_subcommand("keeper", "Hold and write one node's snapshots (trainers start this themselves)");
  keeper->add_option("--id", options.folder_id, "The id that is stored in the folder")->required();
  keeper->add_option("--log-level", options.log_level, "Write a log file at this level");
  keeper->add_option("folder", options.folder, "The run's folder")->required();
  keeper->callback([&] { run_keeper(options); });

  CLI11_PARSE(app, argc, argv);
  return EXIT_SUCCESS;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "stillframe: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
