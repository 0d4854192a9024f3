"""Embeddings of the heads and clauses, each computed as seldom as possible."""

from collections.abc import Sequence

from torch import Tensor

from h3run.model.tensor_cache import TensorCache
from h3run.model.text_encoder import TextEncoder
from h3run.model.tokens import Tokenizer, Tokens, clause_input
from h3run.progress import Progress

PASSES_IN_A_SWEEP = 8
_HEADS_KEPT = 2 * PASSES_IN_A_SWEEP  # guidance has a head of its own

_Key = str | tuple[int, ...]  # a head's digest, or a clause's tokens


class Embedder:
    """Clauses are cached on disk. Heads come from users' pictures and prompts, so a few are kept in memory only.

    In a group, only the lead keeps embeddings.
    """

    def __init__(self, tokenizer: Tokenizer, encoder: TextEncoder, cache: TensorCache) -> None:
        self._tokenizer, self._encoder, self._cache = tokenizer, encoder, cache
        self._heads: dict[str, Tensor] = {}

    def embed(self, branches: Sequence[Tokens], upcoming: Sequence[Tokens], progress: Progress) -> list[list[Tensor]]:
        """Each branch's head and then its clauses. If the text encoder has to run, it also encodes `upcoming`."""
        group = self._encoder.group
        known, new = self._look_up(branches) if group.is_lead else ({}, {})
        if group.from_lead(bool(new)) and not group.is_lead:
            self._encoder.encode([], progress)
        if new:
            new |= self._look_up(upcoming)[1]
            for key, embedding in zip(new, self._encoder.encode([*new.values()], progress), strict=True):
                known[key] = embedding
                if isinstance(key, str):
                    self._heads[key] = embedding.cpu()
                else:
                    self._cache.put("clause", key, embedding)
            self._heads = dict(list(self._heads.items())[-_HEADS_KEPT:])

        on_device = {key: embedding.to(self._encoder.device) for key, embedding in known.items()}
        on_device = group.from_lead(on_device, self._encoder.device)
        return [[on_device[key] for key in _keys(branch)] for branch in branches]

    def _look_up(self, branches: Sequence[Tokens]) -> tuple[dict[_Key, Tensor], dict[_Key, dict[str, Tensor]]]:
        """The embeddings that are kept, and the text encoder's inputs for the rest."""
        known, new = {}, {}
        owners = {key: branch for branch in branches for key in _keys(branch)}
        for key, branch in owners.items():
            if (found := self._kept(key)) is not None:
                known[key] = found
            else:
                new[key] = self._tokenizer.head_input(branch) if isinstance(key, str) else clause_input(key)
        return known, new

    def _kept(self, key: _Key) -> Tensor | None:
        if not isinstance(key, str):
            return self._cache.get("clause", key)
        if key in self._heads:
            self._heads[key] = self._heads.pop(key)  # now the most recently used
        return self._heads.get(key)


def _keys(branch: Tokens) -> list[_Key]:
    return [branch.head_sha256, *branch.clauses]
