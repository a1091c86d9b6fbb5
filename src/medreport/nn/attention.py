"""Multi-head attention, with keys and values that can be kept between steps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.nn.state import State


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def keys_values(self, x: Tensor) -> Tensor:
        """(batch, length, width) -> (batch, 2, heads, length, width / heads)."""
        return self.key_value(x).unflatten(-1, (2, self.heads, -1)).permute(0, 2, 3, 1, 4)

    def forward(
        self, x: Tensor, keys_values: Tensor, mask: Tensor | None = None, *, fused: bool = True
    ) -> Tensor:
        """`mask` is true where a key may be seen. Neighbouring rows of `x` may share one row of keys."""
        query = self.query(x).view(len(keys_values), -1, self.heads, keys_values.shape[-1]).transpose(1, 2)
        keys, values = keys_values.unbind(1)
        mixed = self.attend(query, keys, values, mask, fused)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, fused: bool) -> Tensor:
        """`fused` is a hint to `nn.speed`."""
        return F.scaled_dot_product_attention(
            query, keys, values, mask, self.dropout if self.training else 0.0
        )

    def remember(self, x: Tensor, state: State) -> Tensor:
        """Adds the keys and values of `x` to those that this module keeps in `state`."""
        if state.tree and self in state.tree:
            state.own[self] = state.tree.release(self)
        new = self.keys_values(x)
        state.own[self] = torch.cat([state.own[self], new], dim=3) if self in state.own else new
        return state.own[self]

    def causal(self, x: Tensor, state: State) -> Tensor:
        """Each position attends over all that is remembered, those before it, and itself."""
        if state.tree and x.shape[1] == 1 and state.tree.in_step(self):
            keys_values, seen = state.tree.extend(self, self.keys_values(x))
            # For so few queries, two float32 products are quicker on a CPU.
            return self(x, keys_values, seen, fused=keys_values.dtype != torch.float32)
        keys_values = self.remember(x, state)
        new, total = x.shape[1], keys_values.shape[3]
        if state.tree and new == 1 and state.tree.fresh:
            state.tree.plant(self, state.own.pop(self))
        mask = x.new_ones(new, total, dtype=torch.bool).tril(total - new) if new > 1 else None
        return self(x, keys_values, mask)
