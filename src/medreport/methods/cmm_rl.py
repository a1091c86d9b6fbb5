"""CMM+RL (Qin and Song, Findings of ACL 2022): CMN with normalised queries, then self-critical training.

This is the model. Its second phase is `training/self_critical.py` with BLEU-4 as the reward.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from medreport.methods.base import Parts
from medreport.methods.cmn import Cmn, CmnSettings
from medreport.nn.trunks import TrunkSettings


class CmmRl(Cmn):
    def __init__(self, settings: CmnSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        nn.init.normal_(self.memory.matrix)
        self.norms = nn.ModuleDict({name: nn.BatchNorm1d(settings.width) for name in ("image", "text")})

    def query(self, modality: str, x: Tensor, present: Tensor | None) -> Tensor:
        """Batch normalisation, whose statistics leave the padding out."""
        norm = self.norms[modality]
        if present is None or not self.training:
            return norm(x.flatten(0, 1)).view(x.shape)
        return torch.zeros_like(x).index_put([present], norm(x[present]).to(x.dtype))

    @classmethod
    def footnote(cls, settings: CmnSettings, trunk: TrunkSettings, rewards: Collection[str]) -> str:
        if not rewards:
            return "Before self-critical training."
        return "" if set(rewards) == {"bleu4"} else "Its paper rewards BLEU-4 alone."
