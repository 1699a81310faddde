"""OpenVLA-OFT's L1 regression head, under its published parameter names."""

from collections import OrderedDict

from torch import Tensor, nn


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.ffn(x)


class L1Head(nn.Module):
    def __init__(self, action_size: int, hidden: int) -> None:
        super().__init__()
        self._inputs = action_size * hidden
        layers = OrderedDict(
            layer_norm1=nn.LayerNorm(self._inputs),
            fc1=nn.Linear(self._inputs, hidden),
            relu=nn.ReLU(),
            mlp_resnet_blocks=nn.Sequential(_ResidualBlock(hidden), _ResidualBlock(hidden)),
            layer_norm2=nn.LayerNorm(hidden),
            fc2=nn.Linear(hidden, action_size),
        )
        self.model = nn.Sequential(layers)

    def forward(self, states: Tensor) -> Tensor:
        """[batch, chunk tokens, hidden] to normalised actions, [batch, chunk_length, action_size]."""
        return self.model(states.reshape(len(states), -1, self._inputs))
