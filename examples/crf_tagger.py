"""Put the spaces back into text with a linear-chain CRF. Its two recurrences are plain loops.

The text is Python's own documentation; each letter is tagged by its place in its word.
"""

import argparse
import re
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from tqdm import trange

import autodiff

FIRST, MIDDLE, LAST, ALONE = range(4)
LENGTH = 64


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(26, 24)
        self.context = nn.Sequential(
            nn.Conv1d(24, 96, 7, padding=3), nn.ReLU(), nn.Conv1d(96, 4, 1)
        )
        self.moves = nn.Parameter(torch.zeros(4, 4))

    def scores(self, letters: Tensor) -> Tensor:
        """From (batch, time) to (time, batch, tag)."""
        return self.context(self.embed(letters).transpose(1, 2)).permute(2, 0, 1)

    def forward(self, letters: Tensor, tags: Tensor) -> Tensor:
        """The negative log-likelihood of the tags, for each letter."""
        scores = self.scores(letters)
        all_paths = scores[0]
        for score in scores[1:]:
            all_paths = (all_paths[:, :, None] + self.moves).logsumexp(1) + score
        true_moves = self.moves[tags[:, :-1], tags[:, 1:]]
        true_path = scores.gather(2, tags.t()[:, :, None]).sum() + true_moves.sum()
        return (all_paths.logsumexp(1).sum() - true_path) / tags.numel()

    @autodiff.jit
    @torch.no_grad()
    def best_tags(self, letters: Tensor) -> Tensor:
        """Viterbi's algorithm."""
        scores = self.scores(letters)
        best, origins = scores[0], []
        for score in scores[1:]:
            best, origin = (best[:, :, None] + self.moves).max(1)
            best = best + score
            origins.append(origin)
        path = [best.argmax(1, keepdim=True)]
        for origin in reversed(origins):
            path.append(origin.gather(1, path[-1]))
        return torch.cat(path[::-1], 1)


def tagged_letters() -> tuple[Tensor, Tensor]:
    """The letters and their tags, in rows of `LENGTH`."""
    words = re.findall("[a-z]+", " ".join(topics.values()).lower())
    letters = [ord(letter) - ord("a") for word in words for letter in word]
    places = [[FIRST, *[MIDDLE] * (len(w) - 2), LAST] if len(w) > 1 else [ALONE] for w in words]
    tags = [tag for word in places for tag in word]
    rows = torch.tensor([letters, tags]).unfold(1, LENGTH, LENGTH)
    return rows[0], rows[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    letters, tags = tagged_letters()
    held_out = len(letters) // 10
    tagger = Tagger()
    loss_of = autodiff.jit(tagger, strict=True)
    optimizer = torch.optim.Adam(tagger.parameters(), lr=5e-3)
    for _ in (progress := trange(steps, unit="step")):
        rows = torch.randint(held_out, len(letters), (32,))
        optimizer.zero_grad()
        loss = loss_of(letters[rows], tags[rows])
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    guessed = tagger.best_tags(letters[:held_out])
    print(f"Tags right on held-out text: {(guessed == tags[:held_out]).float().mean():.1%}")
    for row in range(3):
        pairs = zip(letters[row].tolist(), guessed[row].tolist(), strict=True)
        print("".join(chr(ord("a") + code) + " " * (tag in (LAST, ALONE)) for code, tag in pairs))


if __name__ == "__main__":
    main()
