"""Fit an oscillator's parameters to the yearly sunspot numbers, by differentiating through RK4.

The data are the National Geophysical Data Center's, as the statsmodels package ships them.
"""

import argparse

import torch
from torch import Tensor
from tqdm import trange

import autodiff

try:
    from statsmodels.datasets import sunspots
except ImportError:
    raise SystemExit("The sunspot numbers come from a package: pip install statsmodels") from None

STEPS_A_YEAR, YEARS = 12, 22


def slope(state: Tensor, period: Tensor, damping: Tensor, level: Tensor) -> Tensor:
    """Van der Pol's oscillator, about a mean level."""
    height, speed = state[0] - level, state[1]
    pull = (2 * torch.pi / period) ** 2 * height
    return torch.stack([speed, damping.square() * (1 - height**2) * speed - pull])


@autodiff.jit(strict=True)
def misfit(observed: Tensor, state: Tensor, *parameters: Tensor) -> Tensor:
    """Each column of `observed` is a stretch of years, simulated from its own starting state."""
    dt, error = 1 / STEPS_A_YEAR, torch.zeros(())
    for year in observed:
        error = error + (state[0] - year).square().mean()
        for _ in range(STEPS_A_YEAR):
            k1 = slope(state, *parameters)
            k2 = slope(state + dt / 2 * k1, *parameters)
            k3 = slope(state + dt / 2 * k2, *parameters)
            k4 = slope(state + dt * k3, *parameters)
            state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return error / len(observed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="default: %(default)s")
    steps = parser.parse_args().steps
    activity = torch.tensor(sunspots.load().data["SUNACTIVITY"].to_numpy()).float().sqrt()
    observed = ((activity - activity.mean()) / activity.std()).unfold(0, YEARS, YEARS).t()

    starts = torch.stack([observed[0], observed[1] - observed[0]]).requires_grad_()
    period, damping, level = (torch.tensor(guess, requires_grad=True) for guess in (8.5, 0.5, 0.0))
    optimizer = torch.optim.Adam([starts, period, damping, level], lr=0.02)
    for _ in (progress := trange(steps, unit="step")):
        optimizer.zero_grad()
        loss = misfit(observed, starts, period, damping, level)
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    print(f"The solar cycle takes {period.item():.1f} years (the first guess was 8.5).")
    unexplained = misfit(observed, starts, period, damping, level).item()
    print(f"The fit explains {1 - unexplained:.0%} of the variance.")


if __name__ == "__main__":
    main()
