"""A batched beam search over any model that can take a step from a `State`."""

from collections.abc import Callable

import torch
from torch import Tensor

from medreport.data.devices import send, sync_interval
from medreport.data.vocabulary import ANY_VOCABULARY, Tokenizer
from medreport.decoding.config import Search
from medreport.nn.speed import top_k
from medreport.nn.state import State

END_SYNC_STEPS = 8  # Asking which reports have ended blocks the GPU, so it is done only this often.

# A step reads (rows, 1) tokens into the state, and returns (rows, 1, words) logits for the next token.
Step = Callable[[State, Tensor], Tensor]


def beam_search(
    step: Step,
    state: State,
    studies: int,
    search: Search,
    max_length: int,
    guide: Step | None = None,
    tokenizer: Tokenizer = ANY_VOCABULARY,
) -> list[list[int]]:
    """Returns each study's best tokens. They close with the end token, unless `max_length` cut them off.

    At every step a study keeps its `beam` likeliest continuations. Those that end leave the beam, and are
    remembered, as in R2Gen's and Token-Mixer's code. `guide` is called as `step` is, and what it returns is
    added to the words' log-probabilities.
    """
    device = device_of(state)
    sync_every = sync_interval(device, END_SYNC_STEPS)
    banned = send(tokenizer.banned_ids, device)
    active = torch.arange(studies)  # These studies are still in the batch.
    tokens = torch.full((studies, 1, 1), tokenizer.start, device=device)  # (studies, hypotheses, length)
    scores = torch.zeros(studies, 1, device=device)
    # Plain scores only fall, so nothing can overtake an ended hypothesis that leads. Where length is
    # rewarded something could, and a study goes on until a whole beam's worth of ended ones lead.
    can_overtake = search.length_penalty or search.bonus > 0 or guide
    ended = _Ended(studies, search.beam if can_overtake else 1, max_length, tokenizer.pad, device)
    results: list[list[int]] = [[] for _ in range(studies)]

    with state.stepping():
        for length in range(1, max_length + 1):
            # Score the next word of every hypothesis.
            batch_size, hypotheses = scores.shape
            last_tokens = tokens[:, :, -1].reshape(-1, 1)
            log_p = step(state, last_tokens).float().log_softmax(-1)
            if guide:
                log_p += guide(state, last_tokens)
            log_p = add_length_bonus(log_p, search.bonus, tokenizer.end).index_fill_(-1, banned, -torch.inf)
            candidates = min(search.beam, log_p.shape[-1])
            log_p, words = top_k(log_p.view(batch_size, hypotheses, -1), candidates)

            # Keep each study's best continuations.
            totals = (scores[:, :, None] + log_p).flatten(1)
            scores, indices = totals.topk(min(search.beam, hypotheses * candidates))
            parents = indices // candidates + hypotheses * torch.arange(batch_size, device=device)[:, None]
            chosen = words.flatten(1).gather(1, indices)
            tokens = torch.cat([tokens.flatten(0, 1)[parents], chosen[:, :, None]], dim=2)

            # Set aside those that end. A study that is done gets no further ones, even if it stays a while.
            is_last = length == max_length
            ends = (chosen == tokenizer.end) | is_last
            ended.add(tokens[:, :, 1:], scores.masked_fill(~ends, -torch.inf), search.length_penalty)
            scores = scores.masked_fill(ends, -torch.inf)
            done = scores.amax(1) <= ended.likeliest[:, -1]
            scores = scores.masked_fill(done[:, None], -torch.inf)

            # Take the finished studies out of the batch.
            if is_last or (done.any() if sync_every == 1 else length % sync_every == 0):
                on_host = torch.cat([done[:, None], ended.best], dim=1).cpu()  # One copy is one wait.
                done = on_host[:, 0].bool()
                for study, row in zip(active[done].tolist(), on_host[done, 1:].tolist(), strict=True):
                    results[study] = [token for token in row if token != tokenizer.pad]
                if done.all():
                    break
                rows = unfinished_rows(done)
                active = active[rows]
                rows = send(rows, device)
                tokens, scores, parents = tokens[rows], scores[rows], parents[rows]
                ended.keep_studies(rows)
                state.keep_studies(rows)
            state.keep_hypotheses(parents.flatten())
    return results


def add_length_bonus(log_p: Tensor, bonus: float, end: int | Tensor) -> Tensor:
    """Returns (..., words) log-probabilities in which every token but the end has gained `bonus`."""
    if bonus:
        log_p = log_p + bonus
        log_p[..., end] -= bonus
    return log_p


def device_of(state: State) -> torch.device:
    """Returns the device that a state's tensors lie on."""
    return next(iter({**state.own, **state.shared}.values())).device


def unfinished_rows(done: Tensor) -> Tensor:
    """Returns the indices where `done` is false. The last ones fill the gaps, so that the others stay put."""
    unfinished = (~done).nonzero()[:, 0]
    rows = torch.arange(len(unfinished), device=done.device)
    rows[done[: len(unfinished)]] = unfinished[unfinished >= len(unfinished)]
    return rows


class _Ended:
    """Remembers each study's best ended hypothesis, and the scores of its `count` likeliest."""

    def __init__(self, studies: int, count: int, max_length: int, pad: int, device: torch.device) -> None:
        self.best = torch.full((studies, max_length), pad, device=device)
        self.best_score = torch.full((studies,), -torch.inf, device=device)  # after the length penalty
        self.likeliest = torch.full((studies, count), -torch.inf, device=device)  # in falling order

    def add(self, tokens: Tensor, scores: Tensor, length_penalty: float) -> None:
        """Takes in (studies, hypotheses, length) tokens. One that has not ended has a score of -inf."""
        length = tokens.shape[2]
        score, index = (scores / length**length_penalty).max(1)
        leader = tokens[torch.arange(len(tokens), device=tokens.device), index]
        is_better = score > self.best_score
        self.best[:, :length] = torch.where(is_better[:, None], leader, self.best[:, :length])
        self.best_score = torch.maximum(score, self.best_score)
        self.likeliest = torch.cat([self.likeliest, scores], dim=1).topk(self.likeliest.shape[1]).values

    def keep_studies(self, rows: Tensor) -> None:
        """Keeps the studies at `rows`."""
        self.best = self.best[rows]
        self.best_score = self.best_score[rows]
        self.likeliest = self.likeliest[rows]
