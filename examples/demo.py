"""Kills a training job part-way, starts it again, and compares it with one that was left alone."""

import argparse
import datetime
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent


def train(folder: Path, steps: int, kill_at: int | None = None) -> dict[int, tuple[str, float]]:
    """Returns each step's loss, in full precision, and its duration."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = [HERE / "train_gpt.py", folder, "--config", HERE / "stillframe.yaml", f"--steps={steps}"]
    results = {}
    with subprocess.Popen(
        [*torchrun, *script], stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    ) as job:
        last = time.perf_counter()
        for line in job.stdout or ():
            _, step, _, loss = line.split()
            results[int(step)] = loss, -last + (last := time.perf_counter())
            if int(step) == kill_at:
                ranks = [
                    int(pid)
                    for task in Path(f"/proc/{job.pid}/task").iterdir()
                    for pid in (task / "children").read_text().split()
                ]
                for pid in (job.pid, *ranks):
                    os.kill(pid, signal.SIGKILL)
                return results
    if job.returncode:
        sys.exit(f"torchrun ended with status {job.returncode}")
    return results


def show_log(folder: Path, lines: int) -> None:
    events = [json.loads(line) for path in (folder / "logs").iterdir() for line in path.read_text().splitlines()]
    for event in sorted(events, key=lambda event: event["time"])[-lines:]:
        clock = datetime.datetime.fromtimestamp(event["time"]).time().isoformat("milliseconds")
        rank = f"rank {event['rank']}" if "rank" in event else ""
        step = f"step {event['step']} " if "step" in event and event["actor"] != "trainer" else ""
        print(f"  {clock} {rank:6} {event['actor']:10} {step}{event['message']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/demo"))
    parser.add_argument("--steps", type=int, default=60, help="at least 30")
    arguments = parser.parse_args()
    steps, kill_at = arguments.steps, arguments.steps // 20 * 10 + 4
    alone, killed = arguments.folder / "uninterrupted", arguments.folder / "killed"
    for folder in (alone, killed):
        shutil.rmtree(folder, ignore_errors=True)

    print(f"1. A small GPT trains for {steps} steps on 2 ranks under FSDP2, and saves every 10.", flush=True)
    expected = train(alone, steps)
    print(f"\n2. The same job again, killed with SIGKILL at step {kill_at}.", flush=True)
    train(killed, steps, kill_at)
    print("\nThe end of the actors' log:")
    show_log(killed, 10)
    print("\n3. The killed job is started again.", flush=True)
    resumed = train(killed, steps)

    print(f"\n  step  {'uninterrupted':20}  resumed")
    for step in (*list(resumed)[:3], steps):
        print(f"  {step:4}  {expected[step][0]:20}  {resumed[step][0]}")
    if min(resumed) == 1 or any(expected[step][0] != loss for step, (loss, _) in resumed.items()):
        sys.exit("The job did not resume exactly.")
    print(f"All {len(resumed)} resumed losses are equal, bit for bit.")

    # A save disturbs the step that makes it, and the next, while it is written.
    usual = statistics.median(seconds for step, (_, seconds) in expected.items() if step % 10 > 1)
    lost = statistics.median(expected[step][1] + expected[step + 1][1] - 2 * usual for step in range(10, steps, 10))
    print(f"A step takes {usual * 1000:.0f} ms, and a save cost {lost * 1000:.0f} ms of training time.")


if __name__ == "__main__":
    main()
