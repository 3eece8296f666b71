"""The order of DDP's gradient buckets.

A new DDP sorts its buckets again after its first step. From three ranks up, the bucket that an element
is in decides the order of its sum, so a resumed run would round differently for one step and drift.
"""

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

from stillframe._errors import private

_orders: weakref.WeakKeyDictionary[DistributedDataParallel, list[int]] = weakref.WeakKeyDictionary()


def _order_matters(ddp: DistributedDataParallel) -> bool:
    return (
        ddp.process_group.size() > 2
        and hasattr(ddp, "reducer")
        and not (ddp.find_unused_parameters or ddp.static_graph)
        and not any(getattr(module, "sparse", False) is True for module in ddp.module.modules())
    )


def _current_order(ddp: DistributedDataParallel) -> list[int]:
    positions = {id(parameter): i for i, parameter in enumerate(ddp.module.parameters())}
    buckets = private(ddp.reducer, "_get_zeros_like_grad_buckets")()
    return [positions[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]


def bucket_order(ddp: DistributedDataParallel) -> list[int]:
    """Positions in `parameters()`, in the order that the next step uses. Empty if it is the first order."""
    if ddp not in _orders:
        if not _order_matters(ddp):
            return _orders.setdefault(ddp, [])
        # After one step, the next forward pass would do this.
        if not private(ddp, "_has_rebuilt_buckets") and not private(ddp.reducer, "_rebuild_buckets")():
            return []
        ddp._has_rebuilt_buckets = True
        _orders[ddp] = _current_order(ddp)
    return _orders[ddp]


def replay(ddp: DistributedDataParallel, order: list[int]) -> None:
    """Shows DDP zero gradients in the saved order, so that it builds the saved buckets."""
    if not order or not _order_matters(ddp) or bucket_order(ddp) or sorted(order) != sorted(_current_order(ddp)):
        return
    parameters = list(ddp.module.parameters())
    gradients = [parameter.grad for parameter in parameters]
    with torch.enable_grad():
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        for i in order:
            parameters[i].grad = None
            parameters[i].backward(torch.zeros_like(parameters[i]))
    bucket_order(ddp)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
