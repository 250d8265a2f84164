"""Greedy search, sampling and beam search, as tensor operations on a whole batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from vitfast.ops import may_read_values
from vitfast.oscar._decoding.steps import Step
from vitfast.oscar._losses import widened

_UNFILLED = -1e5
_STEPS_PER_WAIT = 4


@dataclass(frozen=True)
class Search:
    step: Step
    start: Tensor  # (images,1,1), the first token
    max_length: int
    pad: int
    stops: tuple[int, ...]
    sample: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float

    def log_probs(self, prefixes: Tensor, parents: Tensor, fewest: int = 1) -> Tensor:
        """(images,beams,vocabulary), after the penalty and, when sampling, filters that leave `fewest`."""
        logits = widened(self.step(prefixes, parents))
        if (penalty := self.repetition_penalty) != 1:
            used = torch.zeros_like(logits, dtype=torch.bool).scatter_(2, prefixes, True)
            logits = torch.where(used, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self.sample:
            logits = _filtered(logits / self.temperature, self.top_k, self.top_p, fewest)
        return logits.log_softmax(dim=2)

    def is_stop(self, tokens: Tensor) -> Tensor:
        return torch.stack([tokens == stop for stop in self.stops]).any(dim=0)

    def first_parents(self) -> Tensor:
        return torch.zeros_like(self.start[:, 0])


def may_stop(done: Tensor, length: int) -> bool:
    """Stopping early changes no result. On a GPU the answer has to be waited for, so it is seldom asked."""
    return may_read_values(done) and (done.is_cpu or length % _STEPS_PER_WAIT == 0) and bool(done.all())


def extended(prefixes: Tensor, parents: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([prefixes.take_along_dim(parents[..., None], dim=1), tokens[..., None]], dim=2)


def independent_search(search: Search, copies: int) -> tuple[Tensor, Tensor]:
    """Greedy or sampled. Gives ids (images,copies,max_length) and each one's mean log-probability."""
    prefixes, parents = search.start, search.first_parents()
    own = torch.arange(copies, device=parents.device).expand(len(parents), -1)
    running, terms, counted = torch.ones_like(own, dtype=torch.bool), [], []
    for length in range(1, search.max_length):
        log_probs = search.log_probs(prefixes, parents).expand(-1, copies, -1)
        tokens = _draw(log_probs, 1)[..., 0] if search.sample else log_probs.argmax(dim=2)
        terms.append(log_probs.gather(2, tokens[..., None])[..., 0].masked_fill(~running, 0))
        counted.append(running)
        tokens, running = tokens.masked_fill(~running, search.pad), running & ~search.is_stop(tokens)
        if length + 1 == search.max_length:
            tokens = tokens.masked_fill(running, search.stops[0])
        parents = own if length > 1 else torch.zeros_like(own)
        prefixes = extended(prefixes, parents, tokens)
        if may_stop(~running, length):
            break
    ids = F.pad(prefixes, (0, search.max_length - prefixes.shape[2]), value=search.pad)
    return ids, torch.stack(terms).sum(dim=0) / torch.stack(counted).sum(dim=0)


def beam_search(search: Search, beams: int, keep: int, length_penalty: float) -> tuple[Tensor, Tensor]:
    """Gives each image's `keep` best ids (images,keep,max_length), and their scores."""
    prefixes, parents, limit = search.start, search.first_parents(), search.max_length
    sums = torch.zeros_like(parents, dtype=torch.float32)
    best_ids = prefixes.new_full((len(sums), keep, limit), search.pad)
    best, done = sums.new_full((len(sums), keep), -math.inf), torch.zeros_like(sums, dtype=torch.bool)
    for length in range(1, limit):
        totals, parents, tokens = _candidates(search, prefixes, parents, sums, 2 * beams)
        done = done | (best[:, -1:] >= totals[:, :1] / (limit - 1) ** length_penalty)

        # Going down the candidates, a stop token closes a hypothesis, until `beams` others have been passed.
        closes = search.is_stop(tokens) | (length + 1 == limit)
        closed = closes & ((~closes).cumsum(dim=1) < beams) & ~done
        scores = (totals / length**length_penalty).masked_fill(~closed, -math.inf)
        ids = extended(prefixes, parents, torch.full_like(tokens, search.stops[0]))
        ids = F.pad(ids, (0, limit - length - 1), value=search.pad)
        best, order = (x[:, :keep] for x in torch.cat([best, scores], 1).sort(descending=True, stable=True))
        best_ids = torch.cat([best_ids, ids], dim=1).take_along_dim(order[..., None], dim=1)
        if may_stop(done, length):
            break

        going_on = closes.argsort(dim=1, stable=True)[:, :beams]
        sums = totals.masked_fill(closes, -math.inf).gather(1, going_on)
        parents = parents.gather(1, going_on)
        prefixes = extended(prefixes, parents, tokens.gather(1, going_on))
    return best_ids, best.masked_fill(best == -math.inf, _UNFILLED)


def _candidates(
    search: Search, prefixes: Tensor, parents: Tensor, sums: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sums, beams and tokens of each image's `count` next candidates, best first."""
    log_probs = search.log_probs(prefixes, parents, fewest=2)
    each = min(-(-count // sums.shape[1]) if search.sample else count, log_probs.shape[2])
    tokens = _draw(log_probs, each) if search.sample else log_probs.topk(each).indices
    totals = (log_probs.gather(2, tokens) + sums[..., None]).flatten(1)
    totals, chosen = totals.topk(min(count, totals.shape[1]))
    return totals, chosen // each, tokens.flatten(1).gather(1, chosen)


def _draw(log_probs: Tensor, count: int) -> Tensor:
    """Distinct tokens, as `torch.multinomial` draws them, with no check that would wait for the device."""
    noise = log_probs.new_empty(log_probs.shape).exponential_()
    return (log_probs.detach() - noise.log()).topk(count).indices


def _filtered(logits: Tensor, top_k: int, top_p: float, fewest: int) -> Tensor:
    if top_k > 0:
        lowest = logits.topk(min(max(top_k, fewest), logits.shape[2])).values[..., -1:]
        logits = logits.masked_fill(logits < lowest, -math.inf)
    if top_p < 1:
        ranked, order = logits.detach().sort(descending=True)
        dropped = ranked.softmax(dim=2).cumsum(dim=2).roll(1, dims=2) > top_p  # the one that crosses p stays
        dropped[..., :fewest] = False
        logits = logits.masked_fill(dropped.scatter(2, order, dropped), -math.inf)
    return logits
