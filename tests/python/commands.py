"""The command line, as a user runs it."""

import json
import os
import subprocess

from stillframe._runtime import KEEPER


def run(*words, status=0):
    done = subprocess.run([KEEPER, *map(os.fspath, words)], capture_output=True, timeout=120)
    assert done.returncode == status, done
    return (done.stdout + done.stderr).decode()


def report(*words, status=0):
    return json.loads(run(*words, "--json", status=status))
