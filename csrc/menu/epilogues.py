"""The table of epilogues: what each reads and writes. docs/adding_a_kernel.md shows a new one."""

from dataclasses import dataclass, field

# Inputs.
ELEMENT = "element"
"""A value for each element of the result, in the operands' dtype. It is a kind of output too."""
COLUMN = "column"
"""One for each column, in the operands' dtype."""
ROW = "row"
"""A float32 for each row."""
INDEX = "index"
"""An int64 for each row."""

# Outputs.
SAVED = "saved"
"""As ELEMENT, but stored only for a call that has a backward pass."""
ROW_SUM = "row_sum"
"""Added up along each row, in float32 and in one order whatever the plan."""
TILE = "tile"
"""A float32 for each row of each tile, which the functor finds itself and the caller merges."""

_ACTIVATIONS = "relu", "gelu", "gelu_tanh", "silu"


@dataclass(frozen=True, eq=False)
class Epilogue:
    """Its functor is in csrc/kernels/sm90/epilogues, and its reference in csrc/binding/ops."""

    name: str
    outputs: dict[str, str]
    """The first is the result, and is an ELEMENT."""
    inputs: dict[str, str] = field(default_factory=dict)
    scalars: tuple[str, ...] = ()
    bias: bool = False
    """Whether a call may give one, which is added to the accumulator first."""
    accumulators: int = 1
    """With more, each is the product with one of as many equal segments of b."""
    activations: tuple[str, ...] = ("none",)
    """With several, the functor is a template of them."""
    takes_groups: bool = False
    takes_low_rank: bool = False
    """Whether the rows that are there for it have the descriptors of a low-rank term."""
    pads_rows: bool = False
    """Whether the caller pads the bias and the result's rows to whole vectors, so any N fuses."""
    unfused_passes: int | None = None
    """For the cost model: how often the reference reads and writes as much as the result. By
    default, once for each further accumulator and for each field that is as large."""

    @property
    def type_name(self) -> str:
        return self.name.title().replace("_", "")

    @property
    def passes(self) -> int:
        large = self.staged_inputs + sum(own in (ELEMENT, ROW_SUM) for own in self.outputs.values())
        by_default = large + self.accumulators - 1
        return by_default if self.unfused_passes is None else self.unfused_passes

    @property
    def staged_inputs(self) -> int:
        """How many pass through shared memory."""
        return sum(own == ELEMENT for own in self.inputs.values())

    @property
    def staged_outputs(self) -> int:
        return sum(own in (ELEMENT, SAVED) for own in self.outputs.values())


# fmt: off
_TABLE = (
    Epilogue("linear", bias=True, outputs=dict(result=ELEMENT), takes_groups=True, unfused_passes=0),
    Epilogue("activate", bias=True, outputs=dict(result=ELEMENT, preactivation=SAVED), activations=_ACTIVATIONS),
    Epilogue("dactivate", inputs=dict(preactivation=ELEMENT), outputs=dict(dpreactivation=ELEMENT), activations=_ACTIVATIONS, unfused_passes=1),
    Epilogue("gate", accumulators=2, outputs=dict(hidden=ELEMENT, gate=SAVED, up=SAVED), activations=_ACTIVATIONS, takes_groups=True, takes_low_rank=True),
    Epilogue("dgate", inputs=dict(gate=ELEMENT, up=ELEMENT), outputs=dict(dgate=ELEMENT, dup=ELEMENT), activations=_ACTIVATIONS, takes_groups=True, takes_low_rank=True),
    Epilogue("exp", bias=True, inputs=dict(target=INDEX, target_accumulator=ROW), scalars=("scale", "cap"), outputs=dict(terms=ELEMENT, shift=TILE, sum=TILE), activations=("none", "tanh"), pads_rows=True, unfused_passes=16),
    Epilogue("add_norm", bias=True, inputs=dict(residual=ELEMENT, gain=COLUMN), outputs=dict(stream=ELEMENT, scaled=ELEMENT, squares=ROW_SUM)),
    Epilogue("exp_statistics", bias=True, inputs=dict(target=INDEX, target_accumulator=ROW), scalars=("scale", "cap"), outputs=dict(terms=ELEMENT, shift=TILE, sum=TILE, rival=TILE, moment=TILE, total=TILE), activations=("none", "tanh"), pads_rows=True, unfused_passes=32),
    Epilogue("dentropy", bias=True, inputs=dict(log_total=ROW, weight=ROW, log_weight=ROW), scalars=("scale", "cap"), outputs=dict(terms=ELEMENT), activations=("none", "tanh"), pads_rows=True, unfused_passes=16),
    Epilogue("add_dactivate", inputs=dict(preactivation=ELEMENT, addend=ELEMENT), outputs=dict(dpreactivation=ELEMENT), activations=_ACTIVATIONS),
    Epilogue("add_dgate", inputs=dict(gate=ELEMENT, up=ELEMENT, addend=ELEMENT), outputs=dict(dgate=ELEMENT, dup=ELEMENT), activations=_ACTIVATIONS),
)
# fmt: on
EPILOGUES = {own.name: own for own in _TABLE}
"""The first is the plain product's, which every kernel has."""
