"""A user's own methods: the one of docs/new-method.md, and one with every hook that the page lists."""

from dataclasses import dataclass, replace

import torch
from medreport.nn.dropout import Dropout
from medreport.nn.linear import Linear
from torch import nn

from medreport.data.ranks import batch_mean
from medreport.errors import MedreportError
from medreport.methods.base import Method, nll
from medreport.nn.attention import Attention
from medreport.nn.layers import Dimensions
from medreport.nn.state import State


@dataclass(frozen=True)
class Settings:
    width: int = 256


class ShowAndTell(Method):
    Settings = Settings

    def __init__(self, settings, parts):
        super().__init__(settings, parts)
        words, patches = len(self.vocabulary), self.vision.grid**2
        self.look = nn.Linear(patches * self.vision.channels, settings.width)
        self.embed = nn.Embedding(words, settings.width)
        self.gru = nn.GRU(settings.width, settings.width, batch_first=True)
        self.head = nn.Linear(settings.width, words)

    def start(self, batch):
        features = batch.mean_of_views(self.vision(batch.images))
        return State(own={"hidden": self.look(features.flatten(1)).tanh()})

    def forward(self, state, tokens):
        outputs, hidden = self.gru(self.embed(tokens), state.own["hidden"][None].float())
        state.own["hidden"] = hidden[0]
        return self.head(outputs)


@dataclass(frozen=True)
class HookedSettings(Dimensions):
    calm: float = 0.01


class Hooked(Method):
    """Each hook leaves a trace in the run's history, its model folder or its table."""

    Settings = HookedSettings
    without_labeller = "Trained without findings."

    def __init__(self, settings, parts):
        super().__init__(settings, parts)
        self.look = Linear(self.vision.channels, settings.width)
        self.embed = nn.Embedding(len(self.vocabulary), settings.width)
        self.attention = Attention(settings.width, settings.heads, settings.dropout)
        self.dropout = Dropout(0.1)
        self.head = Linear(settings.width, len(self.vocabulary))
        self.still = Linear(settings.width, settings.width)
        nn.init.zeros_(self.still.bias)

    def start(self, batch):
        return State(shared={"image": self.look(batch.mean_of_views(self.vision(batch.images)).amax(1))})

    def forward(self, state, tokens):
        image = state.shared["image"]
        x = self.embed(tokens) + self.still(image).repeat_interleave(len(tokens) // len(image), 0)[:, None]
        return self.head(self.dropout(x + self.attention.causal(x, state)))

    def prepare(self, course):
        truth = course.truth(course.training.samples)
        effusion = course.findings(["Small left effusion."])
        self.parts.assets["findings"] = [int(truth.sum()), int(effusion.sum())]

    def steps(self, epoch):
        before, undo = self.head.bias.clone(), epoch.snapshot()
        yield self.losses(next(epoch.course.training.shuffled(epoch.rng)), epoch)
        moved = not torch.equal(before, self.head.bias)
        undo()
        epoch.memory["seen"] = epoch.memory.get("seen", 0) + 1
        epoch.log["undone"] = moved and torch.equal(before, self.head.bias)
        epoch.log["seen"], epoch.log["pretraining"] = epoch.memory["seen"], epoch.pretraining
        yield from super().steps(epoch)
        epoch.log["still"] = not self.still.bias.any()

    def losses(self, batch, epoch):
        logits = self(self.start(batch), batch.tokens[:, :-1])
        calm = batch_mean(logits.square().mean((1, 2)))
        return {"words": nll(logits, batch.tokens), "calm": self.settings.calm * calm}

    def write(self, batch, search):
        return [each._replace(text=f"draft. {each.text}") for each in super().write(batch, search)]

    def learning_rates(self):
        return {self.still: 0.0}

    @property
    def pretraining_epochs(self):
        return 1

    @classmethod
    def pretraining_settings(cls, settings):
        return replace(settings, calm=0.0)

    @classmethod
    def check(cls, settings, trunk):
        if settings.calm > 1:
            raise MedreportError(f"calm is too high for {trunk.name}.")

    @classmethod
    def uses_labeller(cls, settings):
        return True

    @classmethod
    def reads_report(cls, settings):
        return False

    @classmethod
    def footnote(cls, settings, trunk, rewards):
        return f"Calmed by {settings.calm} on {trunk.name}, with {len(rewards)} rewards."
