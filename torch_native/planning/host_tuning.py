"""The bounds of the host's work: its caches, its rules, its foresight and its captures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class HostTuning:
    """These trade the host's time against memory or the device's time. They change no plan."""

    # About 7,000 usual plans, which is more than a model has distinct calls.
    plan_cache_bytes: int = 32 << 20
    # The same for the records and rules of C++.
    record_bytes: int = 32 << 20
    # A rule takes about seven times as long as a plan. A family gets so many, and one for each shape that they serve.
    free_rules: int = 16
    # But no more than these, which C++ may all have to try.
    most_rules: int = 512
    # A call with more sizes, such as a list of a model's gradients, gets one only once its family has seen two shapes.
    few_sizes: int = 128
    # The override plans so many copies of a family at once. It leaves later ones that no rule covers to ATen at first.
    free_plans: int = 6
    # Such a copy has earned a plan once its repeats have moved this much, which saves about the time that a rule takes.
    plan_bytes: int = 2 << 30
    # A smaller one counts as so many bytes, for the host time that it saves.
    least_call_bytes: int = 16 << 20
    # For so many seconds the override leaves a copy to ATen while idle cores compile its kernel. Then it waits.
    put_off_seconds: float = 20
    # Meanwhile Python is asked about a family of copies only so often. Asking each time halved BERT's speed.
    put_off_pause_milliseconds: int = 200
    # Idle cores take it before the kernels of problems that are more than so many octaves from one that has run.
    copy_rank: float = 1.5
    # The most kernels that one wait foretells for each pass.
    foretold_kernels: int = 64
    # Those of problems with up to so many octaves more or fewer rows, and longer or shorter ones.
    foretold_octaves: int = 8
    # A length that changes from batch to batch is tried over so many octaves each way.
    foretold_length_octaves: int = 3
    # And so many times in each.
    foretold_steps: int = 8
    # A fused function is captured so many times for calls of one kind. After that, such a call runs as written.
    captures_of_a_kind: int = 16
    # And so many times in all.
    most_captures: int = 256
    # `linear_cross_entropy` holds about so much of logits, and as much of their gradient. Each chunk reads and writes
    # the weight's gradient, which its matrix product hides only if it has a thousand rows or more.
    logit_chunk_bytes: int = 512 << 20
    # Its rows fill the tiles of a matrix product.
    logit_chunk_multiple: int = 256
    # A linear layer with an odd width is padded if both its widths are at least this. Otherwise copying costs more.
    least_padded_width: int = 128
    # And only in a call with so many rows, which pay for the copy of its weight.
    least_padded_rows: int = 512
    # And with so many multiplications, which pay for the host's further calls.
    least_padded_products: int = 1 << 32
    # A thread of a fused function takes all parts of a dim that is cut into up to so many equal ones.
    unrolled_parts: int = 8
    # An island adds up the gradients of so many further users of one tensor. Each takes registers in its kernel.
    most_aliases: int = 3
    # It sums the gradient of a bias of up to this length. A block holds such a row, with its sums.
    widest_summed_bias: int = 16384
    # A step whose result would have more pieces, each with a formula of its own, is left to torch.
    most_pieces: int = 32
    # A snapshot of a weight of up to this size is a real copy, which costs little more than its launch.
    copied_snapshot_bytes: int = 1 << 20


HOST = HostTuning()
