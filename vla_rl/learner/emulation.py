"""bf16 on a CPU that has no instructions for it, where torch's own matrix products are 6 to 180 times slower."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _ATTENTION}
_PRODUCTS |= {_aten._scaled_dot_product_flash_attention_for_cpu_backward.default}


def cpu_has_bf16() -> bool:
    return "bf16" in Path("/proc/cpuinfo").read_text()


class Float32Products(TorchDispatchMode):
    """Multiplies bf16 numbers in float32 and rounds the result, as bf16 hardware does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        result = func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})
        if func is _ATTENTION:
            return result[0].bfloat16(), result[1]  # the second is float32 for any input
        return result.bfloat16() if isinstance(result, Tensor) else tuple(part.bfloat16() for part in result)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
