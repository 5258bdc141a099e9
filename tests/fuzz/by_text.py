"""A program by way of the graph API: traced, printed, parsed, then differentiated or compiled."""

import torch

import autodiff
from autodiff.capture.control.branches import took_missing_arm
from autodiff.ir.errors import RunError

# A graph has only values, and its types say which require a gradient on any path.
UNSEEN = ("strides", "aliases", "effect", "effects", "requires_grad")


class Refused(Exception):
    """The graph API said clearly that it cannot do this."""


def through_text(function, compiles):
    """A function that traces `function` anew in each call."""

    def call(*arguments):
        try:
            traced = autodiff.trace(function, *arguments)
        except autodiff.CompileError as error:
            raise Refused from error
        text = str(traced)
        graph, (inputs, outputs, captured) = autodiff.parse(text), traced.signature
        assert str(graph) == text, f"the text reads back as\n{graph}"
        has_two_types = any(role == "result" and "is_first" in name for role, name in outputs)
        if "function=<" in text or has_two_types:
            raise Refused
        given = [x.clone() for x in arguments] + list(captured)  # The arguments are written below.
        try:
            results = autodiff.jit(graph)(*given) if compiles else _differentiable(graph, given)
        except RunError as error:
            is_foreseen = error.guess is not None or took_missing_arm(error)
            if not is_foreseen and not _stops_too(function, arguments):
                raise
            raise Refused from error
        results = results if isinstance(results, tuple) else (results,)
        targets = dict(zip((port.name for port in inputs), arguments, strict=False))
        for port, result in zip(outputs, results, strict=True):
            if port.role == "mutated" and port.name in targets:
                is_leaf = targets[port.name].requires_grad and targets[port.name].is_leaf
                with torch.set_grad_enabled(not is_leaf):
                    targets[port.name].copy_(result)
        return [x for port, x in zip(outputs, results, strict=True) if port.role == "result"]

    return call


def _stops_too(function, arguments):
    """Whether a check of the graph's fails under `jit` as well, which then runs eagerly."""
    try:
        autodiff.jit(function, strict=True)(*arguments)
    except autodiff.CompileError:
        return True
    return False


def _differentiable(graph, inputs):
    gradient = autodiff.differentiate(graph)
    gradient.f, gradient.df = autodiff.parse(str(gradient.f)), autodiff.parse(str(gradient.df))
    return _Interpreted.apply(gradient, *inputs)[: gradient.f_real_outputs]


class _Interpreted(torch.autograd.Function):
    """`f` and `df` in the interpreter. The backward is one of these too, for the next order."""

    @staticmethod
    def forward(ctx, gradient, *inputs):
        outputs = autodiff.run(gradient.f, *inputs)
        outputs = [y.clone() if torch.is_tensor(y) else y for y in outputs]
        captured = [inputs[at] for at in gradient.df_input_captured_inputs]
        captured += [outputs[at] for at in gradient.df_input_captured_outputs]
        ctx.gradient, ctx.count = gradient, len(inputs)
        ctx.others = {at: x for at, x in enumerate(captured) if not torch.is_tensor(x)}
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in captured))
        ctx.set_materialize_grads(False)
        constant = (y for at, y in enumerate(outputs) if at not in gradient.df_input_vjps)
        ctx.mark_non_differentiable(*filter(torch.is_tensor, constant))
        return tuple(outputs)

    @staticmethod
    def backward(ctx, *vjps):
        gradient = ctx.gradient
        inputs = [vjps[at] for at in gradient.df_input_vjps]
        inputs += [ctx.others.get(at, x) for at, x in enumerate(ctx.saved_tensors)]
        grads = _differentiable(gradient.df, inputs) if gradient.df_output_vjps else ()
        found = dict(zip(gradient.df_output_vjps, grads, strict=True))
        return None, *(
            found.get(at) if ctx.needs_input_grad[at + 1] else None for at in range(ctx.count)
        )
