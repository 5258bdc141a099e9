"""Long lists that are filled, passed through loops and branches, and used only in part."""

from tests.fuzz.families import family
from tests.fuzz.generator import choices, named

# L is the list, U an item, J an index, and N a new tensor. `&` starts a line, `;` indents one.
FILLS = """
    L = [s[J].sin() * x.sum() for J in range(len(s))] | L = [x.mean() * U for U in s] * 2
    L = [s[0] @ w] & for U in s:; L.append((L[-1] @ w + U).tanh())
    L = [] & for U in s:; L += [U @ w, U * x.mean()] | L = [] & for U in s:; L.insert(0, U.cos())
    L = [U * (J + x.sum()) for J in range(5) for U in s]
    L = [None] * (2 * len(s)) & for J in range(2 * len(s)):; L[(J + 3) % len(L)] = s[J // 2] @ w
"""
MOVES = """
    L = L[1:] | L = L[::-1] | L = L[::2] | L = [s[-1] * 2] + L | L = L + L
    L = [U.tanh() for U in L] | L = [U * V for U, V in zip(L, L[1:])]
    if y.sum() > c:; L = [U + 1 for U in L] | for J in range(5):; L = [U * 0.9 + J for U in L]
    for J in range(5):; L = L[1:] + L[:1] | for J in range(5):; L[J * 3 % 2] = s[J % 2] * y.mean()
    L = [[U * J for U in L] for J in range(5)][-2]
    L = [R[-1] for R in [[U * J for J in range(5)] for U in L]]
"""
USES = """
    N = L[-1] * 1 | N = L[k] * L[-1] | N = torch.stack(L[1:]) | N = L[int(i.sum()) % len(L)] * 1
    N = sum(L) if y.sum() > c else L[0] * 1 | N = sum(U for J, U in enumerate(L) if J % 3)
"""


@family(weight=1, deepest=0)
def partly_used_list(writer, depth):
    chance = writer.chance
    for _ in range(3):
        parts = [chance.choice(choices(table)) for table in (FILLS, MOVES, MOVES, USES)]
        text = " & ".join(parts[:1] + parts[1 : chance.randint(1, 3)] + parts[-1:])
        names = {hole: writer.fresh(stem) for hole, stem in zip("LJN", "rtv", strict=True)}
        text = named(writer.fill(text), **names).replace(" & ", "\n").replace("; ", "\n    ")
        if writer.add(text.splitlines(), [names["N"]]):
            return
