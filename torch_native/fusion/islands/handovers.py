"""Work of the backward pass that an island takes over from autograd, since it passes over that gradient anyway.

Autograd adds up the gradients of a tensor that has several users. If later users each get an alias from one island
instead, their gradients all reach that island's kernel. And a linear layer sums its result's gradient for its bias,
which the island that computes that gradient can do as it goes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from math import prod

import torch

from torch_native.fusion.islands.island import Alias, Bias, Island
from torch_native.fusion.islands.partition import Partition
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.padded_linear import padded_linear
from torch_native.planning.host_tuning import HOST
from torch_native.torch_private import expression_of, hint_of

User = Step | Island

_PLACE_OF_THE_BIAS: dict[object, int] = {torch.nn.functional.linear: 2, padded_linear: 2, torch.addmm: 0}


def hand_over(partition: Partition) -> None:
    """Gives each island its aliases and its biases. Nothing outside the graph can tell."""
    steps = partition.survey.steps
    written = {each.allocation for step in steps for each in step.changed}
    returned = {each.allocation for each in partition.survey.returned}
    users = [turn for turn in partition.turns if isinstance(turn, User) and _has_gradients(turn)]
    handed: set[Step] = set()
    for position, island in enumerate(users):
        if not isinstance(island, Island) or _only_adds(island):
            continue
        results = [each for each in island.results if each.allocation not in returned]
        largest = _largest_among([*results, *island.operands], island)
        for source in largest:
            if source not in handed and source.allocation not in written:
                aliases = _aliases_of(source, island, users[position + 1 :])[: HOST.most_aliases]
                island.aliases += aliases
                handed.update(alias.source for alias in aliases)
        for product in filter(largest.__contains__, island.operands):
            is_private = set(partition.users[product]) <= set(island.steps) and product not in returned
            if is_private and product not in written and (bias := _bias_of(product, island, written)):
                island.biases.append(bias)


def _has_gradients(user: User) -> bool:
    steps = user.results if isinstance(user, Island) else [user]
    return any(each.requires_grad for step in steps for each in step.tensors)


def _only_adds(island: Island) -> bool:
    """Then its backward pass hands a gradient on, with no kernel."""
    ops = {op for step in island.steps if not step.is_view for op in step.ops}
    dtypes = {each.dtype for step in island.operands for each in step.tensors}
    return ops <= {torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor} and len(dtypes) == 1


def _largest_among(steps: Iterable[Step], island: Island) -> list[Step]:
    """The gradient of a smaller one is a sum, to which a kernel cannot add a tensor."""
    most = max(_size(step) for step in (*island.operands, *island.steps))
    return [step for step in steps if _has_gradients(step) and _size(step) == most]


def _size(step: Step) -> int:
    return prod(map(hint_of, step.likeness.shape)) if step.is_tensor else 0


def _aliases_of(source: Step, island: Island, later: Sequence[User]) -> list[Alias]:
    """An alias of an input ties its user to the island's node, so it goes only to those that already lead there."""
    users = [user for user in later if source in user.operands and (isinstance(user, Island) or not user.memory)]
    if source in island.results:
        return [Alias(source, user) for user in users[1:]]  # the first gets the result itself
    return [Alias(source, user) for user in users if _leads_to(user, island.results)]


def _leads_to(user: User, results: Collection[Step]) -> bool:
    """Whether its gradients flow to any of these."""
    pending = list(user.operands)
    seen = set(pending)
    while pending:
        step = pending.pop()
        if not _has_gradients(step):
            continue
        if step in results:
            return True
        pending += [each for each in step.operands if each not in seen]
        seen.update(step.operands)
    return False


def _bias_of(product: Step, island: Island, written: Collection[Step]) -> Bias | None:
    """Only if the island leaves the product's rows whole, so that the sum is one for each column."""
    place = _PLACE_OF_THE_BIAS.get(product.target)
    if place is None or product.kwargs or len(product.args) != 3:
        return None
    bias = product.args[place]
    if not isinstance(bias, Step) or not _has_gradients(bias) or bias.allocation in written:
        return None
    others = [each for each in product.operands if each is not bias]
    if len(others) != 2 or not any(map(_has_gradients, others)):
        return None
    width = _width(product)
    keeps_rows = all(_width(step) == width for step in island.steps if _size(step) == _size(product))
    is_one_row = tuple(map(expression_of, bias.likeness.shape)) == width
    fits = keeps_rows and is_one_row and len(product.likeness.shape) > 1 and _size(bias) <= HOST.widest_summed_bias
    return Bias(bias, product) if fits else None


def _width(step: Step) -> tuple[object, ...]:
    return tuple(map(expression_of, step.likeness.shape[-1:]))
