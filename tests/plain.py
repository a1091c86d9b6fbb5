"""Token-Mixer's equations and beam search, written out with no cache and no batching. The tests' oracle."""

import math

import torch

from medreport.data.vocabulary import END, PAD, START, UNK


def attention(module, queries, memory, causal):
    """Eq. 6-8, one head at a time."""
    width = queries.shape[1]
    q, (k, v) = module.query(queries), module.key_value(memory).split(width, dim=1)
    heads = []
    for columns in torch.arange(width).chunk(module.heads):
        scores = q[:, columns] @ k[:, columns].T / math.sqrt(len(columns))
        if causal:
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        heads.append(scores.softmax(1) @ v[:, columns])
    return module.out(torch.cat(heads, dim=1))


def residual(around, x, block):
    return x + block(around.norm(x)) if around.pre else around.norm(x + block(x))


def layer_output(layer, x, prompt):
    x = residual(layer.around_attention, x, lambda h: attention(layer.attention, h, h, causal=True))
    if layer.cross:
        x = residual(layer.around_cross, x, lambda h: attention(layer.cross, h, prompt, causal=False))
    first, second = layer.feed_forward[0], layer.feed_forward[-1]
    return residual(layer.around_feed_forward, x, lambda h: second(first(h).clamp(min=0)))  # eq. 9


def decoder_logits(decoder, kind, prompt, tokens):
    """(N, width) prompt and a list of tokens -> (len(tokens), words)."""
    n, width = prompt.shape
    positions = [
        [(math.cos if i % 2 else math.sin)(t / 10000 ** (i // 2 * 2 / width)) for i in range(width)]
        for t in range(len(tokens))
    ]
    e = decoder.embedding.table.weight[tokens] * math.sqrt(width) + torch.tensor(positions)
    for layer in decoder.layers:
        if kind == "cross_attention":
            e = layer_output(layer, e, prompt)
            continue
        o = layer_output(layer, torch.cat([prompt, e]), None)  # eq. 3-4
        e = o[n:]  # eq. 5
        if kind == "first_layer":
            prompt = o[:n]
    return decoder.head(decoder.norm(e))  # eq. 10


def beam_search(logits_after, beam, max_length, length_penalty=0.0):
    """`logits_after` takes all tokens so far."""
    kept = [(0.0, [START])]
    for _ in range(max_length):
        candidates = [(score, tokens) for score, tokens in kept if tokens[-1] == END]
        for score, tokens in kept:
            if tokens[-1] != END:
                for word, log_p in enumerate(logits_after(tokens).log_softmax(0).tolist()):
                    if word not in (PAD, START, UNK):
                        candidates.append((score + log_p, [*tokens, word]))
        kept = sorted(candidates, reverse=True)[:beam]
    return max(kept, key=lambda each: each[0] / (len(each[1]) - 1) ** length_penalty)[1][1:]
