"""What a decoder remembers between steps."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class State:
    """Tensors under any keys, batch first. The search reorders them and needs to know nothing else.

    A study's hypotheses lie in neighbouring rows of `own`, and share its one row of `shared`.
    """

    own: dict[Hashable, Tensor] = field(default_factory=dict)
    shared: dict[Hashable, Tensor] = field(default_factory=dict)
    position: int = 0  # tokens read so far

    def keep_hypotheses(self, rows: Tensor) -> None:
        self.own = {key: value.index_select(0, rows) for key, value in self.own.items()}

    def keep_studies(self, rows: Tensor) -> None:
        self.shared = {key: value.index_select(0, rows) for key, value in self.shared.items()}
