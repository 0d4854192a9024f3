"""Embeddings of the heads and clauses, each computed as seldom as possible."""

from collections.abc import Iterable, Sequence
from itertools import chain

from torch import Tensor

from h3run.loader.models import Models
from h3run.loader.tensor_cache import TensorCache
from h3run.progress import Progress
from h3run.runner.passes import arrays_sha256
from h3run.runner.tokens import Tokens, clause_input

JOBS_IN_A_SWEEP = 8
_HEADS_KEPT = 2 * JOBS_IN_A_SWEEP  # guidance has a head of its own

_Key = str | tuple[int, ...]  # a head's digest, or a clause's tokens
_Text = tuple[_Key, dict[str, Tensor]]


class Embedder:
    """Clauses are cached on disk. Heads come from users' pictures and prompts, so a few are kept in memory only."""

    def __init__(self, models: Models, cache: TensorCache) -> None:
        self._models, self._cache = models, cache
        self._heads: dict[str, Tensor] = {}

    def embed(self, branches: Sequence[Tokens], upcoming: Iterable[Tokens], progress: Progress) -> list[list[Tensor]]:
        """For each branch, its head and then its clauses. Any sweep of the text encoder takes `upcoming` along."""
        texts = [_keyed_texts(branch) for branch in branches]
        known, new = self._look_up(texts)
        if new:
            new |= self._look_up(map(_keyed_texts, upcoming))[1]
            for key, embedding in zip(new, self._models.text_encoder.encode([*new.values()], progress), strict=True):
                known[key] = embedding
                if isinstance(key, str):
                    self._heads[key] = embedding.cpu()
                else:
                    self._cache.put("clause", key, embedding)
            self._heads = dict(list(self._heads.items())[-_HEADS_KEPT:])

        on_device = {key: embedding.to(self._models.hardware.device) for key, embedding in known.items()}
        return [[on_device[key] for key, _ in branch] for branch in texts]

    def _look_up(self, branches: Iterable[list[_Text]]) -> tuple[dict[_Key, Tensor], dict[_Key, dict[str, Tensor]]]:
        """The embeddings that are kept, and the text encoder's inputs for the rest."""
        texts = dict(chain.from_iterable(branches))
        known = {key: found for key in texts if (found := self._kept(key)) is not None}
        return known, {key: text for key, text in texts.items() if key not in known}

    def _kept(self, key: _Key) -> Tensor | None:
        if not isinstance(key, str):
            return self._cache.get("clause", key)
        if key in self._heads:
            self._heads[key] = self._heads.pop(key)  # now the last to be dropped
        return self._heads.get(key)


def _keyed_texts(branch: Tokens) -> list[_Text]:
    digest = arrays_sha256(*(tensor.numpy() for tensor in branch.head.values()))
    return [(digest, branch.head), *((ids, clause_input(ids)) for ids in branch.clauses)]
