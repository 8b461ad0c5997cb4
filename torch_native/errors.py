"""The exceptions that the package raises itself. Invalid arguments get torch's own."""


class StrictError(RuntimeError):
    """Under TORCH_NATIVE_STRICT=1, a valid call went to torch."""


class ReductionError(TypeError):
    """A `Reduction` subclass is malformed."""


class KernelFault(RuntimeError):
    """The interpreter caught a kernel at fault, or met PTX that it does not know."""


class Declined(Exception):
    """A deliberate refusal, with its reason. The call goes to torch, which serves it or raises its own error."""

    @property
    def reported(self) -> str:
        """What strict mode and `report` say of it, if anything."""
        return "" if isinstance(self, Unfused) else str(self)


class Unfused(Declined):
    """Torch makes the call of other ops, which may still be ours. It is not reported, and no error in strict mode."""


class NotOurs(Unfused):
    """A call that only passes through. It is not recorded, so the next one like it is decided anew."""


class PutOff(NotOurs):
    """Its kernel is being compiled. For a moment, calls like it pass through too, without the cost of a plan each."""


class Overlapping(Declined):
    """A refusal that rests on addresses, so that it does not hold for the next call with the same layouts."""
