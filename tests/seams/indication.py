"""A user's method: RATCHET's decoder, which also attends to the words of the indication."""

import torch

from medreport.methods.ratchet import Ratchet


class Informed(Ratchet):
    @classmethod
    def reads_context(cls, settings):
        return ["indication"]

    def start(self, batch):
        patches = self.project(batch.mean_of_views(self.vision(batch.images)))
        tokens = batch.encoded("indication", self.vocabulary)
        present = torch.cat([tokens.new_ones(patches.shape[:2]), tokens != self.vocabulary.pad], dim=1)
        return self.decoder.start(torch.cat([patches, self.decoder.embedding(tokens)], dim=1), present.bool())
