"""torchdata's StatefulDataLoader with workers, as `per_rank` state of a plain Checkpointer."""

import pytest
import torch
from jobs import QUIET, die_together, loss_of, network, samples, tail
from ranks import KILLED, rank, run_ranks
from stillframe import Checkpointer
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


class Stream(IterableDataset):
    """Each worker of each rank has rows and a position of its own."""

    def __init__(self):
        self._rows, self._position = samples(32)[rank() :: 2], 0

    def __iter__(self):
        rows = self._rows[get_worker_info().id :: 2]
        while self._position < len(rows):
            self._position += 1
            yield rows[self._position - 1]
        self._position = 0

    def state_dict(self):
        return {"position": self._position}

    def load_state_dict(self, state):
        self._position = state["position"]


LOADERS = {
    "shuffled": lambda: {"dataset": samples(32)[rank() :: 2], "shuffle": True},
    "distributed": lambda: {"dataset": samples(32), "sampler": StatefulDistributedSampler(samples(32))},
    "stream": lambda: {"dataset": Stream()},
    "persistent": lambda: {"dataset": Stream(), "persistent_workers": True},
    "sparse snapshots": lambda: {"dataset": Stream(), "snapshot_every_n_steps": 2},
}


@pytest.mark.parametrize("kind", LOADERS)
def test_killed_in_the_second_epoch_it_resumes_with_the_same_losses(folder, kind):
    def train(where, last=None):
        model = torch.nn.parallel.DistributedDataParallel(network())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        loader = StatefulDataLoader(batch_size=4, num_workers=2, **LOADERS[kind]())
        losses = {}
        with Checkpointer(where, model=model, optimizer=optimizer, per_rank={"data": loader}, config=QUIET) as saves:
            step = saves.restore()
            while step < 12:
                for batch in loader:
                    step += 1
                    loss = loss_of(model, batch)
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    losses[step] = loss.item()
                    if step == last:
                        saves.save(step).wait_captured()
                        die_together()
        return losses

    expected = run_ranks(2, train, folder.with_name("whole"))
    assert run_ranks(2, train, folder, 7) == [KILLED] * 2
    assert run_ranks(2, train, folder) == [tail(each, 8) for each in expected]
