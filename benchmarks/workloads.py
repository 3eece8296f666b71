"""The models that are saved, and the wrappers around them."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WRAPPERS = ("fsdp2", "ddp", "zero", "fsdp1", "tp")


def _linears(count: int, width: int) -> list[nn.Module]:
    return [nn.Linear(width, width) for _ in range(count)]


# The layers of each model, and the shape of its input.
MODELS = {
    # With AdamW: 1.6 GB in 64 parameters.
    "large": (lambda: _linears(32, 2048), (2, 2048)),
    # 50 MB in 2,000 parameters.
    "many": (lambda: _linears(1000, 64), (2, 64)),
    # 8.2 GB, for a GPU.
    "transformer": (
        lambda: [nn.TransformerEncoderLayer(1536, 12, 6144, batch_first=True) for _ in range(24)],
        (8, 1024, 1536),
    ),
}


class Residual(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + 0.01 * layer(x)
        return x


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: torch.Tensor

    def forward_and_backward(self) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.batch.is_cuda):
            loss = self.model(self.batch).square().mean()
        loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.batch.is_cuda:
            torch.cuda.current_stream().synchronize()

    def step(self) -> None:
        self.forward_and_backward()
        self.update()


def build(name: str, wrapper: str, device: torch.device) -> Workload:
    make_layers, input_shape = MODELS[name]
    torch.manual_seed(0)
    with device:
        model: nn.Module = Residual([nn.Sequential(*group) for group in _in_groups(make_layers())])
        batch = torch.randn(input_shape)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    if wrapper == "fsdp2":
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    elif wrapper == "fsdp1":
        for i, layer in enumerate(model.layers):
            model.layers[i] = FullyShardedDataParallel(layer, device_id=device, use_orig_params=True)
        model = FullyShardedDataParallel(model, device_id=device, use_orig_params=True)
    elif wrapper == "tp":
        for layer in [module for module in model.modules() if isinstance(module, nn.Linear)]:
            parallelize_module(layer, mesh, ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate()))
    else:
        model = DistributedDataParallel(model)
    # One fused call keeps a step short, so that its noise does not drown what a save costs.
    if wrapper == "zero":
        return Workload(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True), batch)
    return Workload(model, torch.optim.AdamW(model.parameters(), fused=True), batch)


def _in_groups(layers: list[nn.Module]) -> list[list[nn.Module]]:
    size = max(len(layers) // 24, 1)
    return [layers[i : i + size] for i in range(0, len(layers), size)]
