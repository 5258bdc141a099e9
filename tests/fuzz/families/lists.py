"""Long lists that are filled, passed through loops and branches, and used only in part."""

from tests.fuzz.families import family
from tests.fuzz.generator import choices, named

# L is the list, S its source, U an item, J an index, and N a new tensor.
# `&` starts a line, and `;` an indented one.
FILLS = """
    L = [S[J].sin() * x.sum() for J in range(len(S))] | L = [x.mean() * U for U in S] * 2
    L = [S[0] @ w] & for U in S:; L.append((L[-1] @ w + U).tanh())
    L = [] & for U in S:; L += [U @ w, U * x.mean()] | L = [] & for U in S:; L.insert(0, U.cos())
    L = [U * (J + x.sum()) for J in range(5) for U in S]
    L = [None] * (2 * len(S)) & for J in range(2 * len(S)):; L[(J + 3) % len(L)] = S[J // 2] @ w
"""
MOVES = """
    L = L[1:] | L = L[::-1] | L = L[::2] | L = [S[-1] * 2] + L | L = L + L
    L = [U.tanh() for U in L] | L = [U * V for U, V in zip(L, L[1:])]
    if y.sum() > c:; L = [U + 1 for U in L] | for J in range(5):; L = [U * 0.9 + J for U in L]
    for J in range(5):; L = L[1:] + L[:1] | for J in range(5):; L[J * 3 % 2] = S[J % 2] * y.mean()
    L = [[U * J for U in L] for J in range(5)][-2]
    L = [R[-1] for R in [[U * J for J in range(5)] for U in L]]
"""
USES = """
    N = L[-1] * 1 | N = L[k] * L[-1] | N = torch.stack(L[1:]) | N = L[int(i.sum()) % len(L)] * 1
    N = sum(L) if y.sum() > c else L[0] * 1 | N = sum(U for J, U in enumerate(L) if J % 3)
"""
# The items of a long list share their strides, and whether they require a gradient.
SOURCE = "S = s.contiguous() * w.mean()"


@family(weight=1, deepest=0)
def partly_used_list(writer, depth):
    chance = writer.chance
    for _ in range(3):
        tables = FILLS, *[MOVES] * chance.randrange(3), USES
        text = " & ".join([SOURCE, *(chance.choice(choices(table)) for table in tables)])
        names = {hole: writer.fresh(stem) for hole, stem in zip("LSJN", "rrtv", strict=True)}
        text = named(writer.fill(text), **names).replace(" & ", "\n").replace("; ", "\n    ")
        if writer.add(text.splitlines(), [names["N"]]):
            return
