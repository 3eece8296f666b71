"""A torchtitan recipe with stillframe. From a checkout of torchtitan, with this folder on PYTHONPATH:

torchrun --nproc-per-node 2 -m torchtitan.train --module with_torchtitan --config llama3_debug
"""

import stillframe.torchtitan
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def llama3_debug() -> Trainer.Config:
    config = llama3_debugmodel(seq_len=16)
    config.checkpointer = stillframe.torchtitan.CheckpointManager.Config(interval=4, keep_latest_k=2)
    return config
