"""After DCL (Li et al., CVPR 2023): retrieved reports extend a graph, and contrast trains the retrieval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medreport.data.devices import send
from medreport.data.loader import Batch
from medreport.data.ranks import batch_mean, gather_rows
from medreport.data.vocabulary import Tokenizer
from medreport.methods.base import Epoch, Losses, Parts, TrainingData
from medreport.methods.shared.approximation import Approximation, batch_rows, sample_reports, study_reports
from medreport.methods.shared.layers import CrossAttentionBlock, PatchEmbedding, key_mask, masked_mean
from medreport.methods.shared.losses import info_nce
from medreport.methods.shared.momentum import Momentum
from medreport.methods.shared.retrieval import Index, batch_owners
from medreport.methods.shared.terms import mentions_of
from medreport.methods.shared.topics import ORGANS, TOPIC_COUNT, TOPICS, Topics
from medreport.metrics.labelling.rules.labeller import report_sentences
from medreport.nn.attention import Attention
from medreport.nn.decoders import CrossAttentionDecoder
from medreport.nn.layers import DecoderLayer, Dimensions, Encoder
from medreport.nn.state import State
from medreport.nn.vision import Vision
from medreport.settings import Count, NonNegative, Range, Share

# The graph's nodes are numbered: the global node, the topics and the organs, which make the base graph that
# every study has, and then the tags.
BASE_NODES = 1 + TOPIC_COUNT + len(ORGANS)
# A base node's group is its organ's number, from 1, or 0 if it has none. The tags make a further group.
_BASE_GROUPS = np.array(
    [0, *(["", *ORGANS].index(organ) for organ, _ in TOPICS.values()), *range(1, len(ORGANS) + 1)]
)


@dataclass(frozen=True)
class DclSettings(Dimensions):
    """DCL's settings under `model`."""

    tags: Count = 100
    pairs: Count = 30  # One report adds at most this many edges.
    retrieved: Count = 3  # This many reports extend a study's graph.
    nodes: Annotated[int, Range(BASE_NODES)] = 86  # One study's graph has at most this many nodes.
    graph_layers: Count = 2
    # The learning rate of the blocks in which patches attend to the graph. With null it is `train.lr`.
    # At a high rate these post-norm blocks soon give nearly the same output for every image.
    graph_attention_lr: NonNegative | None = None
    projection: Count = 256
    queue: Count = 65_536
    momentum: Share = 0.995
    soft_share: Share = 0.4  # The momentum copy gives this share of the contrastive targets.
    label_smoothing: Share = 0.1


def base_edges(topics: Topics, reports: Sequence[str] = ()) -> np.ndarray:
    """Returns the base graph's adjacency matrix.

    Organs are joined to each other and to their topics. On data that is not of the chest, they stand alone.
    """
    edges = np.eye(BASE_NODES, dtype=bool)
    if topics.tags is None:
        is_organ = np.arange(BASE_NODES) > TOPIC_COUNT
        edges |= is_organ[:, None] & (is_organ | (_BASE_GROUPS[:, None] == _BASE_GROUPS))
        edges[0] = True
    edges[: TOPIC_COUNT + 1, : TOPIC_COUNT + 1] = topics.edges(reports)
    return edges | edges.T


def mine_pairs(reports: Sequence[str], tags: Sequence[str], topics: Topics, count: int) -> np.ndarray:
    """Returns (reports, 2 × count): the two nodes of each edge that a report adds, and then zeros.

    An edge joins an affirmed tag to a topic or organ that its sentence names.
    """
    node_prefixes = [prefixes for _, prefixes in TOPICS.values()] + list(ORGANS.values())

    def base_nodes_named(term: str) -> list[int]:
        if topics.tags is not None:
            return [node for node, topic in enumerate(topics.tags, 1) if topic == term]
        return [node for node, prefixes in enumerate(node_prefixes, 1) if f"{term} ".startswith(prefixes)]

    tag_nodes = {}
    for node, tag in enumerate(tags, BASE_NODES):
        named = base_nodes_named(tag)
        # A tag of one word that names a base node is that node.
        tag_nodes[tag] = named[0] if named and " " not in tag else node

    @cache
    def sentence_pairs(sentence: str) -> list[tuple[int, int]]:
        mentions = mentions_of(sentence)
        subjects = {tag_nodes[term] for term, affirmed in mentions if affirmed and term in tag_nodes}
        objects = {node for term, _ in mentions for node in base_nodes_named(term)}
        return [(a, b) for a in sorted(subjects) for b in sorted(objects) if a != b]

    pairs = np.zeros((len(reports), 2 * count), int)
    for row, report in zip(pairs, reports, strict=True):
        distinct = dict.fromkeys(chain.from_iterable(map(sentence_pairs, report_sentences(report))))
        nodes = list(chain.from_iterable(islice(distinct, count)))
        row[: len(nodes)] = nodes
    return pairs


def hard_negatives(scores: Tensor) -> Tensor:
    """Returns for each row the index of another column, drawn by the softmax of the row's scores."""
    gumbel = -send(torch.empty(scores.shape).exponential_(), scores.device).log()
    return (scores.detach().float() + gumbel).fill_diagonal_(-torch.inf).argmax(1)


class DynamicGraph(nn.Module):
    """A Transformer encoder over the base graph, which retrieved reports' edges extend for each study."""

    def __init__(self, dims: Dimensions, tags: int, nodes: int, layers: int) -> None:
        super().__init__()
        self.max_nodes = nodes
        self.names = nn.Embedding(BASE_NODES + tags, dims.width)  # one for each node
        self.codes = nn.Embedding(len(ORGANS) + 2, dims.width)  # one for each group
        self.encoder = Encoder(replace(dims, encoder_layers=layers))
        self.base = nn.Buffer(torch.from_numpy(base_edges(Topics())))
        self.groups = nn.Buffer(torch.tensor([*_BASE_GROUPS, *[len(ORGANS) + 1] * tags]), persistent=False)

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (studies, nodes, width) states after attention along the edges only, and their mask."""
        nodes, edges, present = self.extend(pairs)
        x = self.names(nodes) + self.codes(self.groups[nodes])
        for layer in self.encoder.layers:
            x = layer(x, edges[:, None])
        return self.encoder.norm(x), present

    def extend(self, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each study's node numbers, adjacency matrix and node mask, given (studies, pairs, 2) edges.

        An edge with no end in the base graph is skipped. Past `max_nodes`, the rarest tags are dropped.
        """
        size = len(self.groups)
        touches_base = pairs.amin(-1, keepdim=True) < BASE_NODES
        a, b = (pairs * touches_base).unbind(-1)  # A skipped edge becomes the global node's self-loop.
        edges = torch.zeros(len(pairs), size * size, dtype=torch.bool, device=pairs.device)
        edges = edges.scatter(1, torch.cat([a * size + b, b * size + a], 1), True).view(-1, size, size)
        edges[:, :BASE_NODES, :BASE_NODES] |= self.base
        present = edges.any(2)
        nodes = (~present).byte().argsort(stable=True)[:, : self.max_nodes]
        edges = edges.take_along_dim(nodes[:, :, None], 1).take_along_dim(nodes[:, None], 2)
        self_loops = nodes[:, :, None] == nodes[:, None]
        return nodes, edges | self_loops, present.gather(1, nodes)


class Encoders(nn.Module):
    """The image encoder and the report encoder, which shares all but its self-attention with the decoder."""

    def __init__(self, vision: Vision, tokenizer: Tokenizer, settings: DclSettings) -> None:
        super().__init__()
        self.pad = tokenizer.pad
        self.patches = PatchEmbedding(vision, settings)
        self.graph = DynamicGraph(settings, settings.tags, settings.nodes, settings.graph_layers)
        self.blocks = nn.ModuleList(CrossAttentionBlock(settings) for _ in range(2))
        self.decoder = CrossAttentionDecoder(len(tokenizer), settings, tokenizer.pad)
        self.both_ways = nn.ModuleList(
            Attention(settings.width, settings.heads, settings.dropout) for _ in range(settings.layers)
        )
        self.image_head = nn.Linear(settings.width, settings.projection)
        self.report_head = nn.Linear(settings.width, settings.projection)

    def encode_images(
        self, features: Tensor, batch: Batch, pairs: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns the patches after attention to the graph, their mask, and each study's unit vector."""
        x, present = self.patches(features, batch)
        nodes, node_mask = (tensor.expand(len(x), *tensor.shape[1:]) for tensor in self.graph(pairs))
        for block in self.blocks:
            x = block(x, nodes, node_mask)
        return x, present, F.normalize(self.image_head(masked_mean(x, present)).float(), dim=-1)

    def encode_reports(self, tokens: Tensor) -> Tensor:
        """Returns each report's unit vector, as (studies, projection)."""
        return F.normalize(self.report_head(self.first_token_state(tokens)).float(), dim=-1)

    def first_token_state(
        self, tokens: Tensor, patches: Tensor | None = None, present: Tensor | None = None
    ) -> Tensor:
        """Returns the first token's (studies, width) state, after attention to all words and any patches."""
        x = self.decoder.embedding(tokens)
        word_mask = key_mask(tokens != self.pad)
        for layer, attention in zip(self.decoder.layers, self.both_ways, strict=True):
            assert isinstance(layer, DecoderLayer)
            x = layer.around_attention(x, lambda h, f=attention: f(h, f.keys_values(h), word_mask))
            if patches is not None and (cross := layer.cross) and layer.around_cross:
                x = layer.around_cross(x, lambda h, f=cross: f(h, f.keys_values(patches), key_mask(present)))
            x = layer.around_feed_forward(x, layer.feed_forward)
        return self.decoder.norm(x[:, 0])


class Dcl(Approximation):
    """A decoder on patches that attend to a graph, which the reports of similar studies extend."""

    Settings = DclSettings
    holds = "the words of its training reports, and single reports' terms"
    retrieves = True

    def __init__(self, settings: DclSettings, parts: Parts) -> None:
        super().__init__(settings, parts)
        self.encoders = Encoders(self.vision, self.vocabulary, settings)
        self.slow = Momentum(self.encoders, settings.momentum)
        self.reports = Index(settings.queue, settings.projection, 2 * settings.pairs)
        self.images = Index(settings.queue, settings.projection, 0)
        self.temperature = nn.Parameter(torch.tensor(0.07))
        self.match = nn.Linear(settings.width, 1)

    def prepare(self, course: TrainingData) -> None:
        """Sets the base graph, and mines the edges of every training report."""
        course.training.pool = 1  # Batches by length would give a report much the same negatives every time.
        samples = course.training.samples
        topics = self.topics(samples)
        edges = torch.from_numpy(base_edges(topics, study_reports(samples)))
        for encoders in (self.encoders, self.slow.copy):
            encoders.graph.base.copy_(edges)
        self.pairs = mine_pairs(sample_reports(samples), self.tags(samples), topics, self.settings.pairs)

    def learning_rates(self) -> dict[nn.Module, float]:
        """Returns the rate of the blocks that attend to the graph, if they have their own."""
        lr = self.settings.graph_attention_lr
        return {} if lr is None else {self.encoders.blocks: lr}

    @torch.no_grad()
    def retrieve(self, features: Tensor, batch: Batch) -> Tensor:
        """Returns the (studies, pairs, 2) edges of the nearest queued reports, found with the base graph."""
        no_pairs = features.new_zeros(1, 1, 2, dtype=torch.long)
        _, _, vectors = self.encoders.encode_images(features, batch, no_pairs)
        return self.reports(vectors, batch_owners(batch), self.settings.retrieved).view(len(vectors), -1, 2)

    def start(self, batch: Batch) -> State:
        """Returns the decoder's state after the images and their retrieved graphs."""
        features = self.vision(batch.images)
        patches, present, _ = self.encoders.encode_images(features, batch, self.retrieve(features, batch))
        return self.encoders.decoder.start(patches, present)

    def forward(self, state: State, tokens: Tensor) -> Tensor:
        """Returns the decoder's (rows, length, words) logits."""
        return self.encoders.decoder(state, tokens)

    def losses(self, batch: Batch, epoch: Epoch) -> Losses:
        """Updates the momentum copy, and returns the report, contrastive and matching losses."""
        tokens = batch.tokens
        features = self.vision(batch.images)
        self.slow.update(self.encoders)
        pairs = self.retrieve(features, batch)
        patches, present, images = self.encoders.encode_images(features, batch, pairs)
        reports = self.encoders.encode_reports(tokens)
        with torch.no_grad():
            _, _, slow_images = self.slow.copy.encode_images(features, batch, pairs)
            slow_reports = self.slow.copy.encode_reports(tokens)
            self.temperature.clamp_(0.001, 0.5)
        logits = self(self.encoders.decoder.start(patches, present), tokens[:, :-1])
        targets = tokens[:, 1:].flatten()
        token_losses = F.cross_entropy(
            logits.flatten(0, 1), targets, reduction="none", label_smoothing=self.settings.label_smoothing
        )
        return {
            "report": batch_mean(token_losses, targets != self.vocabulary.pad),
            "contrast": self.contrastive_loss(batch, images, reports, slow_images, slow_reports),
            "matching": self.matching_loss(tokens, patches, present, images @ reports.T / self.temperature),
        }

    def contrastive_loss(
        self, batch: Batch, images: Tensor, reports: Tensor, slow_images: Tensor, slow_reports: Tensor
    ) -> Tensor:
        """Returns the mean loss of images against the momentum copy's reports, and of the reverse.

        The four tensors are (studies, projection) unit vectors. The batch then enters the queues.
        """
        local = (
            images,
            reports,
            slow_images,
            slow_reports,
            batch_owners(batch),
            batch_rows(self.pairs, batch),
        )
        images, reports, slow_images, slow_reports, owners, pairs = (
            gather_rows(x, batch.size) for x in local
        )
        allowed = F.pad(self.reports.retrievable(owners), (batch.size, 0), value=True)

        def loss(queries: Tensor, slow_queries: Tensor, slow_keys: Tensor, queue: Index) -> Tensor:
            keys = torch.cat([slow_keys, queue.vectors]).T
            scores = queries @ keys / self.temperature
            teacher_scores = slow_queries @ keys / self.temperature.detach()
            return info_nce(scores, allowed, teacher_scores, self.settings.soft_share)

        image_to_report = loss(images, slow_images, slow_reports, self.reports)
        report_to_image = loss(reports, slow_reports, slow_images, self.images)
        self.images.push(slow_images, pairs[:, :0], owners)
        self.reports.push(slow_reports, pairs, owners)
        return torch.stack([image_to_report, report_to_image]).mean()

    def matching_loss(
        self, tokens: Tensor, patches: Tensor, present: Tensor | None, scores: Tensor
    ) -> Tensor:
        """Returns the loss of telling each true pair from one with a wrong image and one with a wrong report.

        The wrong ones are drawn by the (images, reports) `scores`. A batch of one study has no wrong pair.
        """
        rows = torch.arange(len(tokens), device=tokens.device)
        images = torch.cat([rows, hard_negatives(scores.T), rows])
        reports = torch.cat([rows, rows, hard_negatives(scores)])
        mask = None if present is None else present[images]
        logits = self.match(self.encoders.first_token_state(tokens[reports], patches[images], mask))[
            :, 0
        ].float()
        is_match = (images == reports).float()
        return batch_mean(F.binary_cross_entropy_with_logits(logits, is_match, reduction="none"))
