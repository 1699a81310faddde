"""ZeRO stage 1: a rank sums whole gradients on its own, and the ranks reduce them once for each optimiser step."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

_BUCKET_NUMBERS = 1 << 26  # gradients are reduced in buckets of about this size
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # renamed after torch 2.11


class WholeGradients:
    """FSDP can also delay its reduction, but only until a last pass that all ranks make together.

    Here no pass is a collective. So ranks do not wait for each other, and one that runs out of memory can retry alone.
    """

    def __init__(self, parameters: Sequence[Any], mesh: DeviceMesh, device: torch.device) -> None:
        """`parameters` are the sharded ones."""
        self._parameters, self._mesh, self._device = parameters, mesh, device
        self._sums: dict[int, Tensor] = {}  # in float32, by index in `parameters`
        self._gathered: Sequence[Tensor] = ()

    @contextlib.contextmanager
    def collecting(self, gathered: Sequence[Tensor]) -> Iterator[None]:
        """Takes each gradient from the gathered parameters as soon as a backward pass has made it."""
        self._gathered = gathered
        with contextlib.ExitStack() as hooks:
            for index, weight in enumerate(gathered):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(self._add, index)))
            yield

    def clear(self) -> None:
        self._sums.clear()
        for weight in self._gathered:
            weight.grad = None

    def reduce(self) -> None:
        """A collective. Leaves the mean over the ranks on the sharded parameters, as FSDP would."""
        has_gradient = torch.tensor([i in self._sums for i in range(len(self._parameters))], dtype=torch.uint8)
        dist.all_reduce(has_gradient := has_gradient.to(self._device), dist.ReduceOp.MAX)
        bucket: list[int] = []
        numbers = 0
        for index in has_gradient.nonzero().flatten().tolist():
            bucket.append(index)
            if (numbers := numbers + self._parameters[index].numel()) >= _BUCKET_NUMBERS:
                self._reduce_bucket(bucket)
                bucket, numbers = [], 0
        if bucket:
            self._reduce_bucket(bucket)

    def _add(self, index: int, weight: Tensor) -> None:
        assert weight.grad is not None
        if index in self._sums:
            self._sums[index].add_(weight.grad)
        else:
            self._sums[index] = weight.grad.float().contiguous()
        weight.grad = None

    @torch.no_grad()
    def _reduce_bucket(self, bucket: Sequence[int]) -> None:
        shards = [self._padded(index) for index in bucket]
        if self._mesh.size() > 1:
            widths, flat = [shard.shape[1] for shard in shards], torch.cat(shards, dim=1)
            del shards
            own = flat.new_empty(flat.shape[1])
            _reduce_scatter(own, flat.flatten(), group=self._mesh.get_group("shard"))
            if self._mesh.ndim > 1:
                dist.all_reduce(own, group=self._mesh.get_group("replicate"))
            shards = list(own.div_(self._mesh.size()).split(widths))
        for index, shard in zip(bucket, shards, strict=True):
            weight = self._parameters[index]
            like = weight.to_local()
            local = shard.flatten()[: like.numel()].view(like.shape)
            gradient = DTensor.from_local(
                local, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
            )
            weight.grad = gradient if gradient.device == weight.device else gradient.to(weight.device)  # offloaded

    def _padded(self, index: int) -> Tensor:
        """A gradient with one row for each rank of the shard group. FSDP splits the first dimension, rounding up."""
        shape, ranks = self._parameters[index].shape, self._mesh.shape[-1]
        whole = self._sums.pop(index) if index in self._sums else torch.zeros(shape, device=self._device)
        if missing := -shape[0] % ranks:
            whole = torch.cat([whole, whole.new_zeros(missing, *shape[1:])])
        return whole.view(ranks, -1)
