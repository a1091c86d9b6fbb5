"""A user's method: a pretrained language model, with its own tokenizer, behind the image's patches."""

from dataclasses import dataclass

import torch

from medreport.methods.base import Method
from medreport.nn.hub import HubTokenizer, transformers_model
from medreport.nn.state import State


@dataclass(frozen=True)
class Settings:
    name: str = "distilbert/distilgpt2"


class Prompted(Method):
    Settings = Settings

    def make_tokenizer(self):
        return HubTokenizer(self.settings.name, self.parts.assets.setdefault("tokenizer", {}), max_length=80)

    def __init__(self, settings, parts):
        super().__init__(settings, parts)
        self.trunk = transformers_model(settings.name, parts.assets.setdefault("language_model", {}))
        self.words = self.trunk.resize_token_embeddings(len(self.vocabulary), mean_resizing=False)
        self.project = torch.nn.Linear(self.vision.channels, self.words.embedding_dim)

    def start(self, batch):
        return State(own={"read": self.project(batch.mean_of_views(self.vision(batch.images)))[:, ::7]})

    def forward(self, state, tokens):
        read = state.own["read"] = torch.cat([state.own["read"], self.words(tokens)], dim=1)
        return self.trunk(inputs_embeds=read).last_hidden_state[:, -tokens.shape[1] :] @ self.words.weight.T
