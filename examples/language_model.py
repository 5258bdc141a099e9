"""Train a character-level language model with a hand-written LSTM, eagerly and compiled.

Both copies start from the same weights and see the same batches, so their losses should agree.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import autodiff

State = tuple[Tensor, Tensor]


class CharacterModel(nn.Module):
    def __init__(self, alphabet: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.embed = nn.Embedding(alphabet, 32)
        self.gates = nn.Linear(32 + width, 4 * width)
        self.predict = nn.Linear(width, alphabet)

    def cell(self, x: Tensor, state: State) -> State:
        h, c = state
        admit, retain, candidate, reveal = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        c = retain.sigmoid() * c + admit.sigmoid() * candidate.tanh()
        return reveal.sigmoid() * c.tanh(), c

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each character of `text` (time, batch) from those before."""
        state = (torch.zeros(text.size(1), self.width),) * 2
        outputs = []
        for x in self.embed(text[:-1]):
            state = self.cell(x, state)
            outputs.append(state[0])
        scores = self.predict(torch.stack(outputs))
        return F.cross_entropy(scores.flatten(0, 1), text[1:].flatten())

    @torch.no_grad()
    def continue_text(self, start: list[int], length: int) -> list[int]:
        text, state = start[:1], (torch.zeros(1, self.width),) * 2
        for at in range(1, length):
            state = self.cell(self.embed(torch.tensor(text[-1:])), state)
            odds = (self.predict(state[0]) / 0.6).softmax(1)
            text.append(start[at] if at < len(start) else int(odds.multinomial(1)))
        return text


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), lr=8e-3, fused=True)
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> float:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.optimizer.step()
        self.seconds.append(time.perf_counter() - start)
        return loss.item()

    def milliseconds(self) -> float:
        """The median step, which leaves out the one that compiles."""
        return statistics.median_low(self.seconds) * 1e3


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's own documentation")
    for name, default in (("steps", 500), ("batch", 32), ("length", 64), ("width", 128)):
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    options = parser.parse_args()
    try:
        text = read_text(options.file)
    except OSError as error:
        parser.error(f"cannot read {options.file}: {error.strerror}")
    if len(text) <= options.length:
        parser.error(f"the text has {len(text)} characters; --length {options.length} needs more")

    alphabet = sorted(set(text))
    code_of = {character: code for code, character in enumerate(alphabet)}
    windows = torch.tensor([code_of[c] for c in text]).unfold(0, options.length + 1, 1)
    torch.manual_seed(0)
    model = CharacterModel(len(alphabet), options.width)
    eager, compiled = Trainer(copy.deepcopy(model)), Trainer(autodiff.jit(model, strict=True))

    print(f"{len(text):,} characters, {len(alphabet)} distinct\n\n step  autodiff     eager")
    for step in tqdm(range(1, options.steps + 1), unit="step", leave=False):
        batch = windows[torch.randint(len(windows), (options.batch,))].t()
        losses = compiled.step(batch), eager.step(batch)
        if step == 1 or step % max(options.steps // 10, 1) == 0:
            tqdm.write(f"{step:5} {losses[0]:9.4f} {losses[1]:9.4f}")

    ours, theirs = compiled.milliseconds(), eager.milliseconds()
    print(f"\nA step takes {ours:.2f} ms, against eager's {theirs:.2f} ms ({theirs / ours:.1f}x).")
    print(f"The first step, which compiles, took {compiled.seconds[0]:.1f} s.\n")
    print("".join(alphabet[code] for code in model.continue_text(windows[0, :16].tolist(), 240)))


if __name__ == "__main__":
    main()
