"""The recipes of docs/migrating.md."""

import pytest
import stillframe
import torch
import torch.distributed.checkpoint as dcp
from jobs import QUIET, loss_of, network, samples
from ranks import rank, run_ranks
from torch.distributed.checkpoint.state_dict import get_state_dict


@pytest.mark.parametrize("old_way", ["torch.save", "dcp"])
def test_a_run_carries_on_from_its_old_checkpoint(folder, old_way):
    old = folder.with_name("old")

    def build():
        model = torch.nn.parallel.DistributedDataParallel(network(dropout=0))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def train(model, optimizer, scheduler):
        for _ in range(3):
            (loss := loss_of(model, samples())).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return loss.item()

    def before():
        model, optimizer, scheduler = parts = build()
        train(*parts)
        if old_way == "dcp":
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state | {"scheduler": scheduler}, checkpoint_id=old)
        elif rank() == 0:
            torch.save([part.state_dict() for part in (model.module, optimizer, scheduler)], old)
        return train(*parts)

    def after():
        model, optimizer, scheduler = parts = build()
        extra = {"scheduler": scheduler}
        with stillframe.Checkpointer(
            folder, model=model, optimizer=optimizer, extra=extra, config=QUIET
        ) as checkpoints:
            assert checkpoints.restore() == 0 and checkpoints.last_restore is None
            if old_way == "dcp":
                checkpoints.restore(old)
            else:
                weights, moments, schedule = torch.load(old)
                stillframe.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
                scheduler.load_state_dict(schedule)
            return train(*parts)

    assert run_ranks(2, before) == run_ranks(2, after)
