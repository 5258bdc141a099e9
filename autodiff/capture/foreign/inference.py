"""What a torch function that has no decomposition returns, inferred from probes."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import torch

from autodiff.aten.autocast import autocast_dtype
from autodiff.aten.casts import resolve_device
from autodiff.capture.faults import acts_for_user
from autodiff.capture.foreign import probes
from autodiff.capture.foreign.autocast import result_dtypes
from autodiff.capture.foreign.probes import FILLINGS, Probe, Specimen, evaluate
from autodiff.capture.memory.layouts import Layout
from autodiff.capture.tensors.arguments import fill, leaves_of, name_of, operands
from autodiff.capture.tensors.host import SizeVaries, Unsupported
from autodiff.capture.tensors.retained import pin
from autodiff.ir import torch_private
from autodiff.ir.builder import builder, facts
from autodiff.ir.errors import UndecidableError
from autodiff.ir.estimates import example_size
from autodiff.ir.foreign import BoundCall
from autodiff.ir.graph import Value
from autodiff.ir.sizes import Expr, Size, Symbol, symbols_of
from autodiff.ir.types import CPU, TensorType, Type, type_of

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer

acts_for_user(BoundCall.__call__)  # Torch refuses the user's arguments from there.

_SMALL = 1 << 16  # Elements. Below this, a real run is far quicker than loading the meta kernels.
_ON_PACKED_SEQUENCES = (
    *("_pack_padded_sequence", "_pad_packed_sequence"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
)
_NUMBERS = 2, 1, 0, 5  # What stands for a run-time number, in each of the fillings.


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Value) and isinstance(item.type, TensorType)


def _refuse_if_unchecked(name: str, leaves: list[Any], kwargs: dict[str, Any]) -> None:
    """Some kernels go where their lengths say, unchecked, so made-up ones could crash them."""
    if any(_is_tensor(x) and x.dtype in (torch.int32, torch.int64) for x in leaves):
        if name in _ON_PACKED_SEQUENCES:
            raise Unsupported("it uses a PackedSequence in a way that only torch can run")
        has_offsets = name == "segment_reduce" and kwargs.get("offsets") is not None
        if has_offsets or kwargs.get("unsafe") or name.startswith("_nested"):
            raise Unsupported(f"{name} does not check its lengths or indices")


def _gradients(probe: Probe) -> list[torch.Tensor | None]:
    """What each output sends to each argument that requires a gradient. It runs backward."""
    taped = [x for x in probe.arguments if getattr(x, "requires_grad", False)]
    outputs = [x for x in probe.outputs if getattr(x, "requires_grad", False)]
    found: list[torch.Tensor | None] = []
    with warnings.catch_warnings(action="ignore"):
        for output in outputs:
            with contextlib.suppress(RuntimeError):  # It may have no derivative.
                total = output.abs().sum()
                found += torch.autograd.grad(total, taped, retain_graph=True, allow_unused=True)
    return found


class ProbedCall:
    """A call's arguments, and what runs on made-up tensors say of its results.

    `call` takes the `inputs`, which stand for the `given` arguments. `bound` has a symbol for each
    size that depends on data. That other sizes follow the symbols as in the probes is a `guess`.
    """

    def __init__(self, tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.tracer, self.name = tracer, name_of(function)
        self.is_builtin = torch_private.is_aten_function(function)
        given = leaves_of((args, kwargs))
        leaves = operands(tracer, self.name, given)
        _refuse_if_unchecked(self.name, leaves, kwargs)
        slots = tuple(at for at, leaf in enumerate(leaves) if isinstance(leaf, (Value, Expr)))
        constants = [None if at in slots else leaf for at, leaf in enumerate(leaves)]
        self.call = BoundCall(function, fill((args, kwargs), constants), slots)
        self.given, self.inputs = [given[at] for at in slots], [leaves[at] for at in slots]
        self.generators = [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
        for leaf in constants:
            if isinstance(leaf, torch.Generator) or (callable(leaf) and not isinstance(leaf, type)):
                pin(tracer, leaf)
        self.specimens = {
            at: Specimen(item.type, self._layout(at))
            for at, item in enumerate(self.inputs)
            if _is_tensor(item)
        }
        devices = [s.kind.device for s in self.specimens.values() if s.kind.device != CPU]
        self.device = next(iter(devices), CPU)
        if kwargs.get("device") is not None:
            self.device = resolve_device(kwargs["device"], self.device)
        self.lower = autocast_dtype(self.device.type)
        # Probes run on the CPU or with no data, so only the CPU's autocast can see them.
        self.probes_autocast = self.lower is not None and self.device == CPU
        self.bound: dict[tuple[int, ...], Expr] = {}  # By the lengths that the probes gave.
        self.guess: int | None = None

    def _layout(self, at: int) -> Layout:
        if isinstance(self.given[at], torch.Tensor):
            sizes, strides, _ = self.tracer.view_of(self.given[at]).layout
        else:
            sizes, strides, _ = Layout.dense(self.inputs[at].sizes)
        return Layout(tuple(map(facts().resolve, sizes)), tuple(map(facts().resolve, strides)))

    def _known_sizes(self) -> list[Size]:
        """The sizes that an output's might be copied from."""
        sizes = [size for s in self.specimens.values() for size in s.layout.sizes]
        sizes += [item for item in self.inputs if isinstance(item, Expr)]
        return sizes + [specimen.kind.numel for specimen in self.specimens.values()]

    def _assignment(self, shifted: bool = False) -> dict[Symbol, int]:
        """A value for each symbol. When `shifted`, each moves by an amount of its own."""
        strides = [stride for s in self.specimens.values() for stride in s.layout.strides]
        symbols = sorted(symbols_of(*self._known_sizes(), *strides), key=lambda s: s.order)
        return {s: example_size(s.size) + shifted * 2 * (at + 1) for at, s in enumerate(symbols)}

    def _probe(self, values: dict[Symbol, int], filling: str) -> Probe:
        def argument(at: int, item: Any) -> Any:
            if at in self.specimens:
                return probes.make_tensor(self.specimens[at], values, filling)
            if isinstance(item, Expr):
                return evaluate(item, values)
            number, turn = self.given[at], FILLINGS.index(filling) if filling in FILLINGS else 0
            if number.is_backed:
                return number.present * (1 + turn / 2)
            return number.python_type(_NUMBERS[turn])

        def stand_in(leaf: Any) -> Any:
            return torch.Generator() if isinstance(leaf, torch.Generator) else leaf

        args, kwargs = fill(self.call.tree, list(map(stand_in, leaves_of(self.call.tree))))
        if kwargs.get("device") is not None or (filling == "meta" and not self.specimens):
            kwargs["device"] = "meta" if filling == "meta" else "cpu"
        call = BoundCall(self.call.function, (args, kwargs), self.call.slots)
        casts = (
            contextlib.nullcontext() if self.probes_autocast else torch_private.autocast_disabled()
        )
        with self.tracer.outside(), casts, torch.inference_mode(False):
            return probes.run(call, [argument(at, item) for at, item in enumerate(self.inputs)])

    def first_probes(self) -> tuple[str, list[Probe]]:
        """A filling that works, and its probe; then others, if sizes may depend on data."""
        values = self._assignment()
        elements = sum(example_size(specimen.kind.numel) for specimen in self.specimens.values())
        cheap = self.is_builtin and elements < _SMALL and (self.specimens or self.device == CPU)
        varies = any(isinstance(x, Value) and not _is_tensor(x) for x in self.inputs)
        found: dict[str, Probe] = {}
        errors = []
        real_first = cheap or self.probes_autocast
        for filling in (*FILLINGS, "meta") if real_first else ("meta", *FILLINGS):
            if filling == "meta" and found:
                continue
            try:
                found[filling] = self._probe(values, filling)
            except Exception as error:
                errors.append(error)
                continue
            if not (found[filling].reads_data or varies):
                break
        if not found and any(symbol.hint is None for symbol in values):
            what = f"{self.name} is given sizes that are only known at run time"
            raise UndecidableError(f"{what}, and refuses made-up ones: {errors[0]}")
        if not found:
            raise errors[0]
        return next(iter(found)), list(found.values())

    def _shifted_probe(self, filling: str) -> Probe | None:
        try:
            return self._probe(self._assignment(shifted=True), filling)
        except Exception:
            return None

    def output_types(self, filling: str, runs: list[Probe]) -> list[Type | None]:
        """None for an output that is a constant."""
        ranks = {tuple(getattr(x, "ndim", None) for x in run.outputs) for run in runs}
        if len(ranks) > 1:
            raise Unsupported(f"the form of what {self.name} returns depends on data")
        shifted: Probe | None = runs[0]
        if self._assignment():
            self.guess = self.tracer.host.guess_for_line(f"the sizes that {self.name} gives")
            shifted = None if self.guess is None else self._shifted_probe(filling)
        if shifted and tuple(getattr(x, "ndim", None) for x in shifted.outputs) not in ranks:
            shifted = None
        types: list[Type | None] = []
        dtypes = self._autocast_dtypes(runs[0])
        for at, output in enumerate(runs[0].outputs):
            if not isinstance(output, torch.Tensor):
                types.append(type_of(output) if isinstance(output, (int, float)) else None)
                continue
            if output.layout != torch.strided or output.is_quantized or output.is_nested:
                raise Unsupported(f"{self.name} makes a sparse, nested or quantized tensor")
            sizes = [
                self._size(
                    tuple(run.outputs[at].size(dim) for run in runs),
                    shifted.outputs[at].size(dim) if shifted else None,
                )
                for dim in range(output.ndim)
            ]
            dtype = dtypes.get(at, output.dtype)
            types.append(TensorType(tuple(sizes), dtype, self.device, output.requires_grad))
        return types

    def _autocast_dtypes(self, probe: Probe) -> dict[int, torch.dtype]:
        if self.lower is None or probe.is_random or probe.written or self.generators:
            return {}
        devices = [item.device if _is_tensor(item) else None for item in self.inputs]
        with self.tracer.outside():
            return result_dtypes(self.call, probe.arguments, devices)

    def _size(self, lengths: tuple[int, ...], shifted: int | None) -> Size:
        """One size of an output, from its length under each filling, and with shifted symbols."""
        if len(set(lengths)) == 1:
            if shifted == lengths[0]:
                return shifted
            here, there = self._assignment(), self._assignment(shifted=True)
            known = self._known_sizes()
            gaps = [(size, lengths[0] - evaluate(size, here)) for size in known]
            for size, gap in sorted(gaps, key=lambda pair: abs(pair[1])):
                if evaluate(size, there) + gap == shifted:
                    return size + gap
            if all(symbol.hint is not None for symbol in here):
                self.specialize()
                return lengths[0]
        if (body := self.tracer.body_round(builder().block)) in self.tracer.numbers.steady:
            raise SizeVaries(f"the size of what {self.name} returns may change by step", (), body)
        return self.bound.setdefault(lengths, facts().fresh_symbol("u").size)

    def specialize(self) -> None:
        for symbol in self._assignment():
            facts().specialize(symbol.size)

    def may_give_none(self, probe: Probe) -> bool:
        """In torch's own ops that does not depend on data, so the probe's backward tells.

        Flags for gradients that are always defined would slow the rest of the backward pass.
        """
        if not any(specimen.kind.requires_grad for specimen in self.specimens.values()):
            return False
        if probe.written or not self.is_builtin:
            return True
        with self.tracer.outside(), torch_private.autocast_disabled():
            gradients = _gradients(probe)
        if any(g is not None and g.layout != torch.strided for g in gradients):
            raise Unsupported(f"{self.name} has a sparse gradient")
        return any(gradient is None for gradient in gradients)
