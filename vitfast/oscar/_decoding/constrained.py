"""Constrained beam search (Anderson et al., 2017): a beam for each state of a machine that reads the caption.

The machine is (images, states, states, vocabulary), but almost every token has the same transitions. So a
beam offers only its best ordinary tokens and the few others, and no step touches the whole table.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.oscar._decoding.search import Search, extended, may_stop
from vitfast.oscar._losses import widened


def constrained_search(
    search: Search, beams: int, fsm: Tensor, constraints: Tensor, least: int
) -> tuple[Tensor, Tensor]:
    """Gives ids (images,1,max_length), without the first token and padded with the stop token, and scores."""
    states, rare = _analyse(fsm, search.pad)
    prefixes, parents = search.start, search.first_parents()
    images = torch.arange(len(fsm), device=fsm.device)[:, None, None, None]
    sums, origins = torch.zeros_like(parents, dtype=torch.float32), torch.zeros_like(parents)
    finished = torch.zeros_like(parents, dtype=torch.bool)
    after_stop = torch.where(search.is_stop(torch.arange(fsm.shape[3], device=fsm.device)), 0.0, -math.inf)
    for length in range(1, search.max_length):
        log_probs = widened(search.step(prefixes, parents)).log_softmax(dim=2)
        log_probs = torch.where(finished[..., None], after_stop, log_probs)
        offered = rare[:, None].expand(-1, sums.shape[1], -1)
        rare_scores = log_probs.gather(2, offered)
        scores, tokens = log_probs.scatter_(2, offered, -math.inf).topk(beams)
        tokens = torch.cat([tokens, offered], dim=2)
        totals = torch.cat([scores, rare_scores], dim=2) + sums[..., None]

        # (images, next state, beam, token)
        allowed = fsm[images, origins[:, None, :, None], states[:, :, None, None], tokens[:, None]] != 0
        allowed &= (states >= 0)[:, :, None, None]
        totals = totals[:, None].masked_fill(~allowed, -math.inf)
        sums, chosen = (x.flatten(1) for x in totals.flatten(2).topk(beams))
        parents, tokens = chosen // tokens.shape[2], tokens.flatten(1).gather(1, chosen)
        prefixes, origins = extended(prefixes, parents, tokens), states.repeat_interleave(beams, dim=1)
        finished = search.is_stop(tokens)
        if may_stop(finished | (sums == -math.inf), length):
            break

    ids = prefixes[:, ::beams, 1:]
    scores = sums[:, ::beams] / ((~search.is_stop(ids)).sum(dim=2) + 1)
    scores, winner = scores.masked_fill(~_eligible(states, scores, constraints, least), -math.inf).topk(1)
    ids = ids.take_along_dim(winner[..., None], dim=1)
    return F.pad(ids, (0, search.max_length - ids.shape[2]), value=search.stops[0]), scores


def _analyse(fsm: Tensor, ordinary_token: int) -> tuple[Tensor, Tensor]:
    """Each image's reachable states, padded with -1, and its tokens whose transitions are not the usual."""
    edges = fsm.amax(dim=3) != 0
    reached = (torch.arange(fsm.shape[1], device=fsm.device) == 0).expand(len(fsm), -1)
    for _ in range(fsm.shape[1] - 1):
        reached = reached | (edges & reached[..., None]).any(dim=1)
    unusual = torch.stack([(table != table[..., ordinary_token, None]).flatten(0, 1).any(0) for table in fsm])
    most_states, most_tokens = torch.stack([reached.sum(dim=1).max(), unusual.sum(dim=1).max()]).tolist()
    states = (~reached).argsort(dim=1, stable=True)[:, :most_states]
    tokens = (~unusual).argsort(dim=1, stable=True)[:, :most_tokens]
    return states.masked_fill(~reached.gather(1, states), -1), tokens


def _eligible(states: Tensor, scores: Tensor, constraints: Tensor, least: int) -> Tensor:
    """The states that meet enough constraints, or as many as any does where the caption was too short."""
    main = (states >= 0) & (states < 2 ** constraints[:, None]) & (scores > -math.inf)
    met = ((states[..., None] >> torch.arange(16, device=states.device)) & 1).sum(dim=2) * main
    return main & (met >= met.amax(dim=1, keepdim=True).clamp(max=least))
