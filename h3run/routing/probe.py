"""Watch the attention that is about to run, and refuse unless it reads what the route table allows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from h3run.errors import RunError
from h3run.parallel.group import ALONE, Group
from h3run.routing.attention import Routes, strided_as_in_a_block
from h3run.routing.layout import Layout
from h3run.routing.patch import Rules
from h3run.routing.processor import RoutedProcessor, refine

_SHARE_TOLERANCE = 0.03  # how far a group's share of attention may be from its share of the readable rows


@dataclass(frozen=True)
class ProbeResult:
    kernels: list[str]
    blocks: int
    refiner: str
    closed_routes: int  # pairs of a reader group and a key group between which nothing at all was read
    largest_share_error: float


def probe(transformer: Any, routes: Routes | None, layout: Layout, rules: Rules) -> ProbeResult:
    """`routes` is what the blocks will be given. What they should do is worked out apart, from `layout` and `rules`."""
    processors = [block.attn.processor for block in transformer.transformer_blocks]
    if missed := [index for index, processor in enumerate(processors) if not isinstance(processor, RoutedProcessor)]:
        raise _refusal(f"block {missed[0]} does not have the patch's attention processor")
    if routes is not None and len(routes.row_groups) != layout.rows:
        raise _refusal(f"the mask was made for {len(routes.row_groups)} rows, and this pass has {layout.rows}")

    distinct = list(dict.fromkeys(processors))
    like = transformer.context_embedder.weight
    heads, dim = transformer.config.num_attention_heads, transformer.config.attention_head_dim
    group = routes.group if routes else ALONE
    zeros = like.new_zeros(len(group.share(layout.rows)), heads, dim)
    watched = [_watch_reads(processor, routes, layout, rules, zeros, group) for processor in distinct]

    refiner = _watch_refiner(transformer, layout, rules)
    if layout.clause_rows and refiner != rules.refiner:
        raise _refusal(f"the refiner should run its texts {rules.refiner}, but ran them {refiner}")
    return ProbeResult(
        kernels=[processor.kernel for processor in distinct],
        blocks=len(processors),
        refiner=refiner,
        closed_routes=min(closed for closed, _ in watched),
        largest_share_error=max(share for _, share in watched),
    )


def _watch_reads(
    processor: RoutedProcessor, routes: Routes | None, layout: Layout, rules: Rules, zeros: Tensor, processes: Group
) -> tuple[int, float]:
    """With q = k = 0 each row averages the values that it reads, so one-hot values show each group's share."""
    device, groups, width = zeros.device, len(layout.groups), zeros[0].numel()
    readable = torch.from_numpy(layout.allowed(rules.reads) * layout.group_sizes).to(device)
    shares = readable / readable.sum(1, keepdim=True)  # [reader group, key group]
    row_groups = torch.from_numpy(layout.engine_groups()[processes.own(layout.rows)]).to(device)

    closed, largest_error = 0, 0.0
    for first in range(0, groups, width):
        watched = (first + torch.arange(width, device=device)) % groups  # the key group that each channel shows
        values = strided_as_in_a_block((row_groups[:, None] == watched).to(zeros.dtype).view_as(zeros))
        extremes = _extremes(processor.attend(zeros, zeros, values, routes), row_groups, groups, processes)
        expected = shares[:, watched]
        off = (extremes - expected).abs().amax(0)  # [reader group, channel]
        forbidden, error = off.where(expected == 0, 0), (off / expected).where(expected > 0, 0)
        if len(wrong := (~((forbidden == 0) & (error <= _SHARE_TOLERANCE))).nonzero()):
            reader, channel = wrong[0].tolist()
            low, high = extremes[:, reader, channel].tolist()
            raise _refusal(
                f"{_name(layout, reader)} should give {_name(layout, int(watched[channel]))} "
                f"{expected[reader, channel]:.3%} of its attention, but its rows give {low:.3%} to {high:.3%}"
            )
        closed += int((extremes == 0).all(0)[:, : groups - first].sum())
        largest_error = max(largest_error, float(error.max()))
    return closed, largest_error


def _extremes(seen: Tensor, row_groups: Tensor, groups: int, processes: Group) -> Tensor:
    """[(least, most), reader group, channel], over the rows of every process, so that all refuse together."""
    extremes = torch.full((2, groups, seen.shape[1]), torch.inf, device=seen.device)
    extremes[1] = -torch.inf
    present, counts = row_groups.unique_consecutive(return_counts=True)
    extremes[:, present] = torch.stack(
        [torch.stack(it.aminmax(dim=0)) for it in seen.split(counts.tolist())], 1
    ).float()
    least, most = processes.all_gather(extremes[None], [1] * processes.size).unbind(1)
    return torch.stack([least.amin(0), most.amax(0)])


def _watch_refiner(transformer: Any, layout: Layout, rules: Rules) -> str:
    """Put a NaN in every second text, and see how far it spreads."""
    embedder = transformer.context_embedder
    lengths = (layout.head_rows, *layout.clause_rows)
    texts = {}
    for index, rows in enumerate(lengths):
        texts[rows, index % 2] = embedder.weight.new_ones(rows, embedder.in_features)
        texts[rows, index % 2][0] = torch.nan if index % 2 == 0 else 1
    refined = refine(transformer, [texts[rows, index % 2] for index, rows in enumerate(lengths)], rules)
    reached = torch.cat(refined).isnan().any(1).cpu()
    if reached.equal(torch.tensor([index % 2 == 0 for index, rows in enumerate(lengths) for _ in range(rows)])):
        return "apart"
    return "together" if reached.all() else "in some other way"


def _name(layout: Layout, index: int) -> str:
    kind, slot = layout.groups[index]
    if kind == "static":
        return list(layout.static_groups)[index]
    return f"clause {slot}" if kind == "clause" else f"video slot {slot}"


def _refusal(finding: str) -> RunError:
    return RunError(f"the routing probe failed, so the video would not be H3-World's: {finding}")
