"""A graph network over the topics, whose nodes start from an image's patches."""

import numpy as np
import torch
from torch import Tensor, nn

from medreport.methods.shared.layers import pool
from medreport.methods.shared.topics import COUNT, Topics


class FindingGraph(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, COUNT, bias=False)
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.adjacency: Tensor
        self.register_buffer("adjacency", torch.zeros(COUNT + 1, COUNT + 1))
        self.connect(Topics().edges())

    def connect(self, edges: np.ndarray) -> None:
        """D^-½ (A + I) D^-½, given A + I."""
        scale = edges.sum(1) ** -0.5
        self.adjacency.copy_(torch.from_numpy(scale[:, None] * edges * scale))

    def forward(self, patches: Tensor, present: Tensor | None) -> Tensor:
        """(studies, 21, width): the global node, then the topics."""
        scores = self.score(patches).mT
        if present is not None:
            scores = scores.masked_fill(~present[:, None], -torch.inf)
        nodes = torch.cat([pool(patches, present)[:, None], scores.softmax(-1) @ patches], dim=1)
        for layer in self.layers:
            nodes = nodes + (self.adjacency @ layer(nodes)).relu()
        return nodes
