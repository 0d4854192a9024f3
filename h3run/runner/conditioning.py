"""Embeddings of the heads and clauses, each computed as seldom as possible."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from h3run.loader.models import Models
from h3run.loader.tensor_cache import TensorCache
from h3run.progress import Progress
from h3run.runner.tokens import Tokens

_HEADS_KEPT = 8


class Embedder:
    """Clauses are cached on disk. Heads come from users' pictures and prompts, so a few are kept in memory only."""

    def __init__(self, models: Models, cache: TensorCache) -> None:
        self._models, self._cache = models, cache
        self._heads: dict[str, Tensor] = {}

    def embed(self, branches: Sequence[Tokens], progress: Progress) -> list[list[Tensor]]:
        """For each branch, its head and then its clauses. All that are new share one sweep of the text encoder."""
        device = self._models.hardware.device
        head_keys = [_digest(branch.head) for branch in branches]
        clauses = dict.fromkeys(clause for branch in branches for clause in branch.clauses)

        known: dict[object, Tensor] = {key: self._heads[key] for key in head_keys if key in self._heads}
        known |= {ids: found for ids in clauses if (found := self._cache.get("clause", ids)) is not None}
        wanted: dict[object, dict[str, Tensor]] = {ids: {"input_ids": torch.tensor([ids])} for ids in clauses}
        wanted |= {key: branch.head for key, branch in zip(head_keys, branches, strict=True)}

        if pending := [key for key in wanted if key not in known]:
            embeddings = self._models.text_encoder.encode([wanted[key] for key in pending], progress)
            for key, embedding in zip(pending, embeddings, strict=True):
                known[key] = embedding
                if isinstance(key, str):
                    self._heads[key] = embedding.cpu()
                else:
                    self._cache.put("clause", key, embedding)
            self._heads = dict(list(self._heads.items())[-_HEADS_KEPT:])

        on_device = {key: embedding.to(device) for key, embedding in known.items()}
        return [
            [on_device[key] for key in (head, *branch.clauses)]
            for head, branch in zip(head_keys, branches, strict=True)
        ]


def _digest(head: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in head.values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
