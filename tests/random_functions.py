"""Random functions of the steps that `fuse` takes, held against the same functions as they are written.

`python -m tests.random_functions FIRST_SEED COUNT` checks many on every core, and prints each that fails.
"""

import math
import os
import random
import re
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import NamedTuple
from unittest import mock

import torch
from loky import cpu_count
from torch.nn import functional

import torch_native
from tests import cpu_dropout
from tests.rounding import assert_within_rounding
from tests.support import HAS_GPU, NOTHING_IS_SMALL, TINY_CARD
from torch_native.dispatch.cards import planning_with

UNARY = (
    "-{a}", "{a}.abs()", "{a}.exp()", "{a}.exp2()", "{a}.expm1()", "{a}.log()", "{a}.log2()", "{a}.log10()",
    "{a}.log1p()", "{a}.sqrt()", "{a}.rsqrt()", "{a}.reciprocal()", "{a}.square()", "{a}.tanh()", "{a}.sigmoid()",
    "{a}.erf()", "{a}.relu()", "{a}.sign()", "{a}.round()", "{a}.floor()", "{a}.ceil()", "{a}.trunc()", "{a}.isnan()",
    "{a}.isinf()", "{a}.logical_not()", "~{a}", "{a}.detach()", "{a}.to({dtype})", "{a}.to({dtype})", "{a} ** {power}",
    "{a} ** {power}", "{a}.clamp(-1, 2)", "{a}.clamp(min={number})", "F.silu({a})", "F.gelu({a})", "F.softplus({a})",
    "F.gelu({a}, approximate='tanh')", "F.leaky_relu({a}, 0.25)", "F.hardtanh({a})",
    "elu({a})", "torch.addcmul({a}, {a}, {a}, value=2)", "{a} + {number}", "{number} - {a}",
    "{a} * {number}", "{a} / {number}", "{number} / {a}", "{a} > {number}", "{a} == {number}",
)  # fmt: skip
BINARY = (
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {b}", "{a} / {b}", "torch.add({a}, {b}, alpha=2)", "{a} < {b}",
    "{a} != {b}", "{a} & {b}", "torch.logical_or({a}, {b})", "torch.maximum({a}, {b})", "torch.minimum({a}, {b})",
    "torch.where({a} > 0, {a}, {b})", "{a}.masked_fill({b} > 0, {number})",
)  # fmt: skip
REDUCTIONS = (
    "{a}.sum({dims}, keepdim={keep})", "{a}.mean({dims}, keepdim={keep})", "{a}.amax({dims}, keepdim={keep})",
    "{a}.amin({dims}, keepdim={keep})", "{a}.var({dims}, keepdim={keep})", "{a}.softmax({dim})", "{a}.max()",
    "{a}.std({dims}, correction=0, keepdim={keep})", "{a}.logsumexp({dims}, keepdim={keep})", "{a}.log_softmax({dim})",
    "{a}.norm(dim={dim}, keepdim={keep})", "{a}.max({dim}, keepdim={keep}).values", "{a}.min({dim}).indices",
    "{a}.argmax({dim})", "({a} > 0).any({dim})", "{a} - {a}.mean({dims}, keepdim=True)", "{a} / {a}.abs().sum()",
    "F.normalize({a}, dim={dim})", "F.group_norm({a}, {parts}, by_channel({a}), by_channel({b}))",
    "F.batch_norm({a}, None, None, by_channel({b}), training=True)", "instance_norm({a}, by_channel({b}))",
    "F.cross_entropy({a}.movedim(-1, 1), index.squeeze(-1), reduction={reduction}, ignore_index={place})",
    "F.cross_entropy({a}.flatten(0, -2), index.flatten(), classes({a}), reduction={reduction}, label_smoothing=0.25)",
    "F.kl_div({a}, {b}.abs(), reduction={reduction})", "F.kl_div({a}, {b}, reduction='batchmean', log_target=True)",
    "F.layer_norm({a}, {a}.shape[-1:])", "F.rms_norm({a}, {a}.shape[-1:], eps=1e-3)", "{a}.gather(-1, index)",
    "{a}.scatter(-1, index, {b})", "{a}.scatter(-1, index, {number})", "{a}.scatter_add(-1, index, {b})",
    "{a}.sum()", "{a}.mean()", "{a}.sum()", "{a}.sum(-1)", "{a}.softmax(-1)",
)  # fmt: skip
VIEWS = (
    "{a}.squeeze({dim})", "{a}.unsqueeze({dim})", "{a}.transpose({dim}, -1)", "{a}.movedim({dim}, 0)", "{a}.flatten()",
    "{a}.flatten(-2)", "{a}.flatten(0, 1)", "{a}.unflatten({dim}, ({parts}, -1))",
    "{a}.unflatten({dim}, (-1, {parts}))",
    "{a}.reshape({b}.shape)", "{a}.contiguous()", "{a}.expand_as({b})", "{a}.select({dim}, {place})", "{a}[..., 1:]",
    "{a}[:-1]", "{a}[:, {place}:3]", "{a}[..., {place}::2]", "{a}.chunk({parts}, {dim})[-1]", "{a}.split(2, {dim})[0]",
    "torch.mul(*{a}.chunk(2, {dim}))", "{a}.unbind({dim})[{place}]", "torch.cat([{a}, {b}], {dim})",
    "torch.cat([{b}, -{a}, {a}], {dim})", "torch.cat({a}.chunk({parts}, {dim})[::-1], {dim})",
    "torch.stack([{a}, {b}], {dim})", "torch.stack([-{a}[..., 1::2], {a}[..., ::2]], -1).flatten(-2)",
    "roll({a}, {place} + 1, {dim})", "roll({a}, (-1, 2), (0, -1))", "F.pad({a}, ({place}, 1), value=2)",
    "{a}.repeat(2, 1)", "{a} * torch.arange({a}.shape[-1], device={a}.device)", "{a}[..., None] - {a}[..., None, :]",
)  # fmt: skip
OTHERS = (
    "({a} * 2).add_({b})", "{a}.clone().mul_({b}).relu_()", "F.silu({a} + 1, inplace=True)", "written({a}, {b})",
    "dropout({a} * 1.0, 0.25)", "dropout({a} + {b}, 0.5)", "{a}.cumsum({dim})", "{a}.flip({dim})",
    "{a} @ {a}.new_ones({a}.shape[-1], {a}.shape[-1]).triu()", "linear({a}, {b})", "linear({a}, {b}) + {a}",
    "{a} * linear({a}.tanh(), {b})", "linear({a}, {a}) - linear({a}, {b})",
)  # fmt: skip
CONDITIONS = (
    "x.shape[0] > 2", "len(x) == 1", "x.shape[-1] % 2", "x.shape[-1] >= 7", "{a}.numel() < 10", "{a}.dim() > 1",
    "x.shape[-1] > x.shape[0]", "state.flag", "torch.is_grad_enabled()",
)  # fmt: skip
EFFECTS = (
    "state.log.append({a}.detach())",
    "state.count += x.shape[-1]",
    "state.flag = not state.flag",
    "state.last = {a}",
)
OF_SIZES = ("x.shape[-1]", "len(x)", "x.shape[-1] ** -0.5", "x.numel() - 3", "state.count")
NUMBERS = (0, 1, -1, 2, 3, 0.5, -2.5, 0.1, 300, 2**40, math.inf)
POWERS = (0, 1, 2, 3, 5, 17, -1, -2, 0.5, -0.5, 1.5, -1.5, 0.3, math.inf)
SPECIAL_VALUES = (0.0, 0.0, 1.0, -1.0, 2.0, 8.0, math.inf, -math.inf, math.nan)
FLOATS = (torch.float32, torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool)


def by_channel(x):
    """The CPU's batch norm misreads a strided weight in its backward pass."""
    return x.transpose(0, 1).flatten(1)[:, 0].contiguous()


def elu(x):
    """The CPU's vector code and its scalar code disagree on the gradient of a NaN."""
    return functional.elu(x.masked_fill(x.isnan(), 0), 0.5)


def instance_norm(x, bias):
    """The CPU's backward pass misreads some permuted gradients. That of a view hands it a contiguous one."""
    return functional.instance_norm(x, bias=bias).flatten().view(x.shape)


def linear(x, bias):
    weight = x.new_ones(x.shape[-1], x.shape[-1]).triu()
    row = bias.flatten(0, -2)[0] if bias.dim() > 1 else bias
    return functional.linear(x, weight, row.to(x.dtype))


def roll(x, shifts, dims):
    """Contiguous, as CUDA's is. The CPU's may be channels_last."""
    return x.roll(shifts, dims).contiguous()


def classes(x):
    return torch.arange(1, x.shape[-1] + 1, dtype=x.dtype, device=x.device)


def written(x, y):
    """Through views."""
    z = x.clone()
    z[..., 1:] = y[..., :-1]
    z[0].neg_()
    return z


NAMES = {"torch": torch, "F": functional, "inf": math.inf, "dropout": cpu_dropout.cuda_like}
NAMES |= {each.__name__: each for each in (by_channel, elu, instance_norm, linear, roll, classes, written)}
MOST_ELEMENTS = 4000


class Case(NamedTuple):
    source: str  # of `function`
    arguments: dict
    used: list  # the results that get a gradient


@dataclass
class State:
    """What a function's side effects change."""

    log: list = field(default_factory=list)
    count: int = 2
    flag: bool = True
    last: object = None


def _values(draw, shape, dtype, has_specials):
    def one():
        return draw.choice(SPECIAL_VALUES) if has_specials and draw.random() < 0.15 else draw.gauss(0, 2)

    values = torch.tensor([one() for _ in range(math.prod(shape))], dtype=torch.float64).view(shape)
    return values.to(dtype) if dtype.is_floating_point else values.nan_to_num(0, 100, -100).long().to(dtype)


def _arguments(draw):
    leading = [draw.choice((1, 2, 3, 4, 4, 6)) for _ in range(draw.choice((0, 1, 1, 1, 2, 2, 2, 3, 3)))]
    length = draw.choice((1, 2, 4, 7, 16, 24))
    if draw.random() < 0.2:
        length = draw.choice(
            [each for each in (40, 130, 264, 1027) if each * math.prod(leading) <= MOST_ELEMENTS] or [length]
        )
    elif leading and draw.random() < 0.2:
        leading[draw.randrange(len(leading))] = min(
            draw.choice((8, 37, 96)), max(2, MOST_ELEMENTS // length // math.prod(leading))
        )
    shapes = {"y": (*leading, length), "weight": (length,), "per_row": (*leading, 1), "scalar": ()}
    shapes["broadcast"] = tuple(draw.choice((1, extent)) for extent in shapes["y"])
    if len(leading) > 1:
        shapes["per_sample"] = leading[0], *[1] * (len(leading) - 1), length
    shapes = {"x": shapes["y"]} | dict(draw.sample(sorted(shapes.items()), draw.randint(0, 2)))
    usual, has_specials = draw.choice((*FLOATS, *FLOATS, *DTYPES)), draw.random() < 0.5
    dtypes = {name: usual if draw.random() < 0.8 else draw.choice(DTYPES) for name in shapes}
    arguments = {name: _values(draw, shape, dtypes[name], has_specials) for name, shape in shapes.items()}
    order = draw.sample(range(len(leading) + 1), len(leading) + 1)
    for name in ("x", "y"):
        if name in arguments and draw.random() < 0.3:
            arguments[name] = torch.empty_permuted(shapes[name], order, dtype=dtypes[name]).copy_(arguments[name])
    arguments["index"] = torch.tensor([draw.randrange(length) for _ in range(math.prod(leading))]).view(*leading, 1)
    return arguments


def _is_undefined(step, before, after):
    """Whether torch's own kernels disagree on what the step gives."""
    if "rms_norm" in step:
        return bool(before.isinf().any())
    if str(2**40) in step:
        return before.dtype == torch.float16
    if step.endswith(("** 0.5", "** -0.5")):  # in float16 the CPU's is a power, and every other a square root
        return before.dtype == torch.float16 and bool((before == -math.inf).any())
    if "hardtanh" in step:  # its slope at NaN
        return bool(before.isnan().any())
    if "logsumexp" in step and (after.abs() < 1e-4).any():  # of a log-softmax, which leaves only rounding errors
        return True
    if "_norm(" in step and not (before.isfinite().all() and after.isfinite().all()):
        return True
    if "relu" in step and before[before == 0].signbit().any():  # only the CPU's keeps the sign
        return True
    if "max" in step or "min" in step:  # the sign of tied zeros
        return len(before[before == 0].signbit().unique()) > 1
    if not before.is_floating_point() or after.is_floating_point() or after.dtype == torch.bool:
        return False
    return not bool(((before >= torch.iinfo(after.dtype).min) & (before < 100)).all())


def _draw_step(draw, first, operands, rank):
    dims = draw.sample(range(-rank, 0), draw.randint(1, rank)) if rank else [-1]
    return draw.choice(draw.choices((UNARY, BINARY, REDUCTIONS, VIEWS, OTHERS), (3, 3, 4, 4, 1))[0]).format(
        dim=dims[0],
        dims=dims,
        parts=draw.choice((2, 2, 3)),
        place=draw.choice((0, 1)),
        reduction=repr(draw.choice(("none", "mean", "sum"))),
        a=first,
        b=draw.choice(operands),
        number=f"({draw.choice(NUMBERS if draw.random() < 0.7 else OF_SIZES)})",
        power=draw.choice(POWERS),
        dtype=draw.choice(DTYPES),
        keep=draw.random() < 0.7,
    )


def draw_case(seed):
    """Each step is tried as it is drawn, and kept if torch takes it."""
    draw = random.Random(seed)
    arguments = _arguments(draw)
    known, lines = dict(arguments, state=State()), []
    operands, unused, count = [name for name in arguments if name != "index"], ["x"], draw.randint(1, 6)
    while len(lines) < count:
        first = unused[-1] if draw.random() < 0.7 else draw.choice(operands)
        step = _draw_step(draw, first, operands, known[first].dim())
        taken = step
        if draw.random() < 0.2:
            condition = draw.choice(CONDITIONS).format(a=first)
            other = _draw_step(draw, first, operands, known[first].dim())
            taken = step if eval(condition, NAMES, known) else other
            step = f"{step} if {condition} else {other}"
        try:
            value = eval(taken, NAMES, known)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if not 0 < value.numel() <= MOST_ELEMENTS or _is_undefined(taken, known[first], value):
            continue
        name = f"v{len(lines)}"
        known[name] = value
        lines.append(f"    {name} = {step}")
        if draw.random() < 0.2:
            effect = draw.choice(EFFECTS).format(a=name)
            exec(effect, NAMES, known)
            lines[-1] += f"\n    {effect}"
        operands.append(name)
        unused = [each for each in unused if each not in taken] + [name]
    results = [name for name in unused if name not in arguments][-3:]
    if len(lines) > 1 and draw.random() < 0.3:
        results = list(dict.fromkeys([f"v{draw.randrange(len(lines))}", *results]))
    source = "\n".join([f"def function(state, {', '.join(arguments)}):", *lines, f"    return {', '.join(results)}"])
    return Case(source, arguments, [draw.random() < 0.7 for _ in results])


def outcome(function, case, device):
    """The results, each argument's gradient or None, and what the side effects have left."""
    arguments = [x.to(device).detach().requires_grad_(x.is_floating_point()) for x in case.arguments.values()]
    state = State()
    results = function(state, *arguments)
    results = results if isinstance(results, tuple) else (results,)
    outputs = [y for y, is_used in zip(results, case.used, strict=True) if is_used and y.requires_grad]
    generator = torch.Generator().manual_seed(0)
    tangents = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    leaves = [x for x in arguments if x.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, tangents, allow_unused=True) if outputs else ()
    effects = [*state.log, None if state.last is None else state.last.detach(), torch.tensor([state.count, state.flag])]
    return [y.detach() for y in results] + list(gradients) + effects


def _strides(results):
    return [[stride for stride, extent in zip(y.stride(), y.shape, strict=True) if extent > 1] for y in results]


def _fused_outcome(function, case, device):
    """With the warnings of what is not fused. Strict mode would leave the values of those functions unchecked."""
    lenient = mock.patch.dict(os.environ, TORCH_NATIVE_STRICT="0")
    with warnings.catch_warnings(record=True, action="always") as caught, cpu_dropout.seeded_draws(device), lenient:
        actual = outcome(torch_native.fuse(function), case, device)
    return actual, [str(each.message) for each in caught if "fused because" in str(each.message)]


def check(seed, device):
    """Returns what became of the function, unless it was wrong."""
    # oneDNN's GELU of infinity is NaN.
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        case = draw_case(seed)
        exec(case.source, names := dict(NAMES))
        function = names["function"]

        def reference():
            with cpu_dropout.seeded_draws(device), cpu_dropout.as_reference(device):
                return outcome(function, case, device)

        try:
            expected = reference()
        except RuntimeError:
            return "refused by torch"
        try:
            actual, complaints = _fused_outcome(function, case, device)
            if device == "cpu" and "dropout" in case.source and complaints:
                return "drawn by the CPU"
            assert_within_rounding(actual, reference)
            ours, theirs = (_strides(each[: len(case.used)]) for each in (actual, expected))
            assert ours == theirs, f"the strides {ours} are not {theirs}"
        except Exception as error:
            layouts = {name: (tuple(x.shape), x.stride(), x.dtype) for name, x in case.arguments.items()}
            error.add_note(f"seed {seed}, with gradients for {case.used}, on {layouts}\n{case.source}")
            raise
    return (
        re.sub(
            r".*?(`\w+`|runs unfused).*?(because (?:it could not[^\n]{0,150}|Dynamo[^\n]{0,150}|[^:]*)).*",
            r"\1 \2",
            complaints[0],
            flags=re.S,
        )
        if complaints
        else "fused"
    )


def _check_and_report(seed):
    torch.set_num_threads(1)
    try:
        with torch_native.interpret(), planning_with(TINY_CARD, NOTHING_IS_SMALL) if seed % 2 else nullcontext():
            return check(seed, "cuda" if HAS_GPU else "cpu")
    except Exception as error:
        print(*traceback.format_exception(error, limit=-1), sep="", flush=True)
        return "failed"


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    with ProcessPoolExecutor(cpu_count(), get_context("spawn")) as pool:
        counts = Counter(pool.map(_check_and_report, range(first_seed, first_seed + count)))
    print(*[f"{count:>6}  {outcome}" for outcome, count in counts.most_common()], sep="\n")
    sys.exit(counts["failed"] > 0)
