"""`torch.compile` on each block of a policy, behind a check against the eager block."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from vla_rl.policy import Policy
from vla_rl.sampling import Sampling
from vla_rl.utils import activity

_BATCHES = (3, 1)  # torch compiles one graph for all sizes from 2 up, and one for 1
_MAX_GRAPHS = 64
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # relative L2 error of one block
_TIMED_PASSES = 5
# On a GPU this fusion needs another backward graph for large batches, and the warm-up has only small ones.
_INDUCTOR: dict[str, Any] = {"triton.mix_order_reduction": False}


@dataclass
class _Call:
    """One kind of call to one kind of block, which takes one graph."""

    block: nn.Module
    forward: Callable[..., Any]
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    with_gradients: bool
    count: int = 0  # in a pass of the whole model


class CompiledBlocks:
    """Make it before the policy is sharded, so that FSDP and activation checkpointing stay outside the graphs.

    Equal blocks share their graphs, in which the batch and the sequence may have any size. After `warm_up` nothing
    more is compiled: a call that fits no graph runs eagerly, and is counted.
    """

    def __init__(self, policy: Policy) -> None:
        self.enabled = False
        self.eager_calls = 0
        self._policy, self._is_warm = policy, False
        self._recorded: dict[str, _Call] | None = None
        self._compiled = torch.compile(self._traced, dynamic=True, fullgraph=True, options=_INDUCTOR)
        for block in policy.compiled_blocks():
            block.forward = functools.partial(self._forward, block, block.forward)

    def warm_up(self, learns: bool, must_be_faster: bool) -> str | None:
        """Compiles and checks every graph, and returns why the blocks stay eager, if they do.

        A sharded policy must be gathered. Nothing here is a collective, so an error on one rank leaves no other stuck.
        """
        seconds = np.zeros(2)  # eager and compiled
        try:
            for size in _BATCHES:
                for call in self._record(size, learns):
                    if mismatch := self._compare(call):
                        return mismatch
                    if must_be_faster and size > 1:
                        seconds += [call.count * self._time(call, compiled) for compiled in (False, True)]
                    activity.beat()
        except Exception as error:
            return f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        finally:
            self.enabled, self._is_warm = False, True
        if seconds[1] > seconds[0]:
            return f"the compiled blocks take {seconds[1] / seconds[0]:.2f} times as long"
        self.enabled = True
        return None

    def _forward(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._recorded is not None:
            self._note(_Call(block, forward, (args, kwargs), torch.is_grad_enabled()), self._recorded)
        if not self.enabled:
            return forward(*args, **kwargs)
        with torch.compiler.set_stance("eager_on_recompile" if self._is_warm else "default"):
            return self._compiled(block, *args, **kwargs)

    def _traced(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.eager_calls += 1
        return type(block).forward(block, *args, **kwargs)

    def _record(self, size: int, learns: bool) -> Iterator[_Call]:
        """The calls of an eager pass over noise, when acting and when learning."""
        rng, blanks = np.random.default_rng(0), [self._policy.blank_observation("pick " * i) for i in range(size)]
        observations = [
            blank._replace(images=rng.integers(256, size=blank.images.shape, dtype=np.uint8)) for blank in blanks
        ]
        self.enabled, self._recorded = False, {}
        try:
            records = [decision.record for decision in self._policy.decide(observations, sampling=Sampling())]
            if learns:
                with keeping_no_activations():
                    self._policy.evaluate(records, Sampling())
            return iter(self._recorded.values())
        finally:
            self._recorded = None

    @staticmethod
    def _note(call: _Call, calls: dict[str, _Call]) -> None:
        def describe(tensor: Tensor) -> tuple[Any, ...]:
            return tuple(tensor.shape), tensor.stride(), tensor.requires_grad

        tensors = tree_map_only(Tensor, describe, (call.inputs, list(call.block.parameters())))
        if (key := repr((type(call.block), call.with_gradients, tensors))) not in calls:
            call.inputs = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), call.inputs)
            calls[key] = call
        calls[key].count += 1

    def _replay(self, call: _Call, compiled: bool) -> list[list[Tensor]]:
        """The block's outputs and, if it is learning, its gradients."""
        self.enabled, (args, kwargs) = compiled, call.inputs
        with torch.set_grad_enabled(call.with_gradients), _compiler_settings():
            outputs = _tensors(self._forward(call.block, call.forward, *args, **kwargs))
            if not (learnt := [output for output in outputs if output.requires_grad]):
                return [outputs]
            leaves = [leaf for leaf in (*_tensors(call.inputs), *call.block.parameters()) if leaf.requires_grad]
            gradients = torch.autograd.grad(learnt, leaves, [out.detach().cos() for out in learnt], allow_unused=True)
        return [outputs, _tensors(gradients)]

    def _compare(self, call: _Call) -> str | None:
        eager, compiled = self._replay(call, False), self._replay(call, True)
        tolerance = _TOLERANCE[eager[0][0].dtype]
        for name, expected, found in zip(("outputs", "gradients"), eager, compiled, strict=False):
            gap = _norm([a.detach() - b.detach() for a, b in zip(expected, found, strict=True)])
            if not gap <= tolerance * (size := _norm(expected)):  # so NaN fails too
                error = gap / max(size, 1e-30)
                return f"the {name} of a compiled {type(call.block).__name__} have a relative error of {error:.2g}"
        return None

    def _time(self, call: _Call, compiled: bool) -> float:
        """The fastest of a few passes."""
        seconds = []
        for _ in range(_TIMED_PASSES):
            began = time.perf_counter()
            self._replay(call, compiled)[-1][-1].flatten()[0].item()  # waits for the device
            seconds.append(time.perf_counter() - began)
        return min(seconds)


def keeping_no_activations() -> Any:
    """For a pass that no backward pass follows, and that must use the same kernels as one that learns."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)


def _compiler_settings() -> Any:
    """Under FSDP a block's own numbers, such as its head size, would be symbolic, and break torch's cache of graphs."""
    return torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS, specialize_int=True, specialize_float=True)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _norm(tensors: list[Tensor]) -> float:
    return torch.stack([tensor.detach().norm(dtype=torch.float32) for tensor in tensors]).norm().item()
