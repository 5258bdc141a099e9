"""The way out for rare arguments: the C library, lane by lane, out of line."""

from autodiff.backends.cpu.assembly import I64, PTR, VOID, Kind, Module, Reg, Variable


def patch(usual: Reg, rare: Reg, function: str, *arguments: Reg) -> Reg:
    """`usual`, with the C library's `function(*arguments)` in the lanes where `rare` holds.

    The branch comes after all of the usual path, so that LLVM can still share that path's
    instructions between calls.
    """
    code, kind = usual.code, usual.kind
    result = Variable(usual)
    with code.when(rare.any(), rarely=True):
        slots = [Variable(argument) for argument in arguments]
        mapper = _define_mapper(code.module, function, Kind(kind.element), len(slots))
        code.call(VOID, mapper, code.constant(I64, kind.lanes), *(slot.address for slot in slots))
        result.set(rare.select(slots[0].get(), usual))
    return result.get()


def _define_mapper(module: Module, function: str, scalar: Kind, arity: int) -> str:
    """Define `name(count, *arrays)`, which leaves its results in the first array."""
    name = f"lanewise_{function}_{scalar.element}"
    if name not in module.definitions:
        parameters = [I64, *[PTR] * arity]
        with module.function(name, VOID, parameters, "cold noinline optnone") as code:
            count, *arrays = code.parameters
            with code.loop(0, count) as lane:
                cells = [code.assign(PTR, f"getelementptr {scalar}, {at}, {lane}") for at in arrays]
                values = [code.assign(scalar, f"load {scalar}, {cell}") for cell in cells]
                if scalar.element == "float":  # Windows's functions of floats are less exact.
                    wide = [value.convert("fpext", "double") for value in values]
                    result = code.call(Kind("double"), function, *wide).convert("fptrunc", "float")
                else:
                    result = code.call(scalar, function, *values)
                code.do(f"store {result}, {cells[0]}")
            code.ret()
    return name
