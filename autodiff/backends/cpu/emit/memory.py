"""Vector loads and stores. A mask of None means all lanes; masked lanes never touch memory."""

from autodiff.backends.cpu.assembly import I32, PTR, VOID, Code, Kind, Reg, Variable


def element_at(pointer: Reg, element: str, offset: Reg | int) -> Reg:
    if not isinstance(offset, Reg):
        offset = pointer.code.constant(Kind("i64"), offset)
    if offset.name == "0":
        return pointer
    return pointer.code.assign(PTR, f"getelementptr {element}, {pointer}, {offset}")


def lane_numbers(code: Code, kind: Kind, step: int = 1) -> Reg:
    if kind.lanes == 1:
        return code.constant(kind, 0)
    numbers = ", ".join(f"{kind.element} {lane * step}" for lane in range(kind.lanes))
    return Reg(code, kind, f"<{numbers}>")


def first_lanes(count: Reg, lanes: int) -> Reg:
    """A mask of the first `count` lanes; `count` may be negative or above `lanes`."""
    if count.name.isdecimal():  # Without masked moves, any other mask costs a branch for each lane.
        bits = ", ".join(f"i1 {int(lane < int(count.name))}" for lane in range(lanes))
        return Reg(count.code, Kind("i1", lanes), f"<{bits}>")
    clamped = count.intrinsic("smin", lanes).intrinsic("smax", 0).convert("trunc", "i32")
    return lane_numbers(count.code, Kind("i32", lanes)) < clamped.splat(lanes)


def load(kind: Kind, address: Reg, mask: Reg | None = None) -> Reg:
    code = address.code
    if mask is None or kind.lanes == 1:
        return code.assign(kind, f"load {kind}, {address}, align {kind.bits // 8}")
    name = f"llvm.masked.load.{kind.suffix}.p0"
    operands = address, code.constant(I32, kind.bits // 8), mask, code.constant(kind, 0)
    if (partial := _lane_by_lane(mask)) is None:
        return code.call(kind, name, *operands)
    result = Variable(code.constant(kind, 0))
    with code.when(partial):
        result.set(code.call(kind, name, *operands))
    with code.when(~partial):
        result.set(load(kind, address))
    return result.get()


def store(value: Reg, address: Reg, mask: Reg | None = None) -> None:
    code, kind = value.code, value.kind
    if mask is None or kind.lanes == 1:
        code.do(f"store {value}, {address}, align {kind.bits // 8}")
        return
    name = f"llvm.masked.store.{kind.suffix}.p0"
    operands = value, address, code.constant(I32, kind.bits // 8), mask
    if (partial := _lane_by_lane(mask)) is None:
        code.call(VOID, name, *operands)
        return
    with code.when(partial):
        code.call(VOID, name, *operands)
    with code.when(~partial):
        store(value, address)


def _lane_by_lane(mask: Reg) -> Reg | None:
    """Whether the mask leaves a lane out, if that makes a difference: only AVX has masked moves."""
    is_variable = mask.name.startswith("%") and "avx" not in mask.code.module.features
    return (~mask).any() if is_variable else None


def load_strided(kind: Kind, first: Reg, step: int, count: Reg | None) -> Reg:
    """Every `step`th element, for a small step: a wide load and a shuffle beat a gather."""
    wide = Kind(kind.element, kind.lanes * step)
    code = first.code
    count = count or code.constant(Kind("i64"), kind.lanes)
    whole = load(wide, first, first_lanes((count - 1) * step + 1, wide.lanes))
    return whole.shuffle(range(0, wide.lanes, step))


def load_alternate(kind: Kind, first: Reg) -> Reg:
    """Every second element. The two loads overlap by one, so as to end at the last that is used."""
    lanes = kind.lanes
    low, high = load(kind, first), load(kind, element_at(first, kind.element, lanes - 1))
    return low.shuffle([at + (at >= lanes) for at in range(0, 2 * lanes, 2)], high)


def joined(parts: list[Reg]) -> Reg:
    """Equal vectors end to end, then as many more as make their number a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [low.shuffle(range(2 * low.kind.lanes), high) for low, high in pairs]
    return parts[0]


def load_interleaved(kind: Kind, first: Reg, ways: int) -> list[Reg]:
    starts = range(0, ways * kind.lanes, kind.lanes)
    whole = joined([load(kind, element_at(first, kind.element, start)) for start in starts])
    return [whole.shuffle(range(way, ways * kind.lanes, ways)) for way in range(ways)]


def store_interleaved(parts: list[Reg], first: Reg) -> None:
    whole, (element, lanes), ways = joined(parts), parts[0].kind, len(parts)
    for start in range(0, ways * lanes, lanes):
        picks = [at // ways + at % ways * lanes for at in range(start, start + lanes)]
        store(whole.shuffle(picks), element_at(first, element, start))


def load_lanes(kind: Kind, addresses: list[Reg]) -> Reg:
    """An element from each address, then zeros. This beats the gather instructions."""
    code, vector = addresses[0].code, addresses[0].code.constant(kind, 0)
    for lane, address in enumerate(addresses):
        part = load(Kind(kind.element), address)
        vector = code.assign(kind, f"insertelement {vector}, {part}, i32 {lane}")
    return vector


def load_first(kind: Kind, address: Reg, count: int) -> Reg:
    """The first `count` lanes, then zeros."""
    if count == 1:
        return load_lanes(kind, [address])
    part = load(Kind(kind.element, count), address)
    return part.shuffle([min(lane, count) for lane in range(kind.lanes)], part.like(0))


def store_first(value: Reg, address: Reg, count: int) -> None:
    """Plain stores of halves and quarters: AVX2's masked store is slow on many processors."""
    store(value.shuffle(range(count)) if count > 1 else value.lane(0), address)


def store_strided(value: Reg, first: Reg, step: int, count: Reg | None) -> None:
    code, lanes = value.code, value.kind.lanes * step
    on_step = ", ".join(f"i1 {'false' if lane % step else 'true'}" for lane in range(lanes))
    mask = Reg(code, Kind("i1", lanes), f"<{on_step}>")
    if count is not None:
        mask = mask & first_lanes(count * step, lanes)
    store(value.shuffle([lane // step for lane in range(lanes)]), first, mask)
