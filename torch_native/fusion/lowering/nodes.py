"""What the nodes of a traced graph are. Any of ATen's ops that is not listed here is decomposed, or left to torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeGuard, cast

from torch import Tensor, fx

from torch_native.errors import Declined
from torch_native.fusion.lowering.operations import ARITHMETIC, COMPARISONS, TESTS
from torch_native.ops.arguments import DimArgument, as_dims

RESHAPES = frozenset(("view", "_unsafe_view", "unsqueeze", "squeeze"))
COPIES = frozenset(("alias", "detach", "clone", "_to_copy", "copy", "expand"))
# With the position of the value among the arguments. The others are zeros.
FILLS = {"full": 1, "full_like": 1, "scalar_tensor": 0, "empty": None, "empty_like": None, "empty_permuted": None}
ELEMENTWISE = frozenset((*ARITHMETIC, *COMPARISONS, *TESTS, *COPIES, *FILLS))
REDUCTIONS = frozenset(("sum", "mean", "amax", "amin", "var", "var_mean", "logsumexp"))
SOFTMAXES = frozenset(("_softmax", "_log_softmax"))
PARTS = frozenset(("slice", "select"))
REPLACED_PARTS = frozenset(("slice_scatter", "select_scatter"))
SCATTERS = frozenset(("scatter", "scatter_add"))
_OTHERS = frozenset(("permute", "cat", "gather", "iota", "native_dropout"))
KNOWN = ELEMENTWISE | RESHAPES | REDUCTIONS | SOFTMAXES | PARTS | REPLACED_PARTS | SCATTERS | _OTHERS


class Origin(NamedTuple):
    step: int  # its position in the island
    is_backward: bool


class Refusal(Exception):
    """One step of an island has no kernel, or none beside the others."""

    def __init__(self, step: int, cause: Declined) -> None:
        self.step = step
        self.cause = cause


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target)).rpartition(".")[2]


def tensor_of(node: fx.Node) -> Tensor:
    """The fake of its result, or of the first of those."""
    value = node.meta["val"]
    return cast(Tensor, value[0] if isinstance(value, tuple | list) else value)


def is_tensor(argument: object) -> TypeGuard[fx.Node]:
    return isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), Tensor | tuple | list)


def origin_of(node: fx.Node) -> Origin:
    return cast(Origin, node.meta["origin"])


def argument_of(node: fx.Node, position: int, name: str, default: object = None) -> object:
    """A node that computes a number stands for that."""
    argument = node.args[position] if position < len(node.args) else node.kwargs.get(name, default)
    return argument.meta["val"] if isinstance(argument, fx.Node) and not is_tensor(argument) else argument


def dim_of(node: fx.Node, position: int = 1) -> int:
    """The dim of its first operand that an op works along."""
    rank = tensor_of(operands_of(node)[0]).dim()
    return cast(int, argument_of(node, position, "dim", 0)) % (rank or 1)


def reduced_dims(node: fx.Node) -> set[int]:
    rank = tensor_of(operands_of(node)[0]).dim()
    given = as_dims(cast(DimArgument, argument_of(node, 1, "dim")))
    return {dim % rank for dim in given or range(rank)} if rank else set()


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The tensors whose values it reads."""
    if name_of(node) in FILLS or not is_tensor(node):
        return []
    arguments = node.args[1:] if name_of(node) == "copy" else node.args
    found: list[fx.Node] = []
    fx.map_arg((arguments, node.kwargs), found.append)
    return list(filter(is_tensor, found))


def leading_to(results: Iterable[fx.Node]) -> set[fx.Node]:
    """These nodes, and all that they are made of."""
    found = set(results)
    pending = list(found)
    while pending:
        operands = set(operands_of(pending.pop())) - found
        found |= operands
        pending += operands
    return found


@contextmanager
def blaming(node: fx.Node) -> Iterator[None]:
    try:
        yield
    except Declined as cause:
        raise Refusal(origin_of(node).step, cause) from None
