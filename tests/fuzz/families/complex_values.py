"""Complex values: made from the program's tensors, worked on, and turned real again."""

import re

from tests.fuzz.families import family
from tests.fuzz.generator import choices

# P and Q are complex, and `w` is a real matrix. Offsets keep clear of poles and branch cuts.
MAKERS = """
    torch.complex(x, y.expand_as(x)) | x + 1j * y | torch.polar(x.abs() + 1, y) | x * (c - 2j)
    torch.fft.fft(x, dim=d) | torch.fft.rfft(x, dim=d) | torch.fft.ifft2(x) | torch.fft.ihfft(x, 5)
    torch.view_as_complex(torch.stack([x, x.cos()], -1)) | x.to(x.dtype.to_complex())
"""
STEPS = """
    P * Q | P - Q | P + x | P * x | P / (Q.abs() + 1) | x / (P.sgn() + 2j) | P.conj() * Q | P * 0.5j
    (P.sgn() + 2).log() | (P.sgn() - 2j).sqrt() | (1j * P.real).exp() * Q | (P / 9).tanh() | -P
    (P / 9).sin() | P**2 / 4 | (P.sgn() + 2) ** x.cos() | torch.where(m, P, Q) | P.flip(d) | P.mH
    P @ (w + 1j * w.mT) / 3 | P @ Q.mH / 3 | P.sum(d) | P.mean(d, keepdim=True) * Q | P.cumsum(d)
    P[k] | P[..., ::2] | P[i] | torch.cat([P, Q], d) | P.roll(1, d) | P.sgn().prod(d)
    P.detach() + Q
    torch.fft.fft(P, dim=d, norm="ortho") | torch.fft.ifft(P, k + 2) | torch.fft.fftshift(P)
    P @ torch.matrix_exp((w + w.mT) * 0.2j) | P @ torch.linalg.qr(w + 2j * w.mT.cos()).Q
"""
WRITES = """
    P[k] = c | P[k] = 1j | P.real.mul_(c) | P.imag[k] = c | P.mul_(1j) | P.conj().add_(Q.detach())
    torch.view_as_real(P)[..., 1] += 1 | P[..., 1:] += x.mean()
"""
READERS = """
    P.real | P.imag * 1 | (P + 0.1).abs() | (P.sgn() + 2).angle() | torch.view_as_real(P * 1)
    torch.fft.irfft(P, k + 3, d) | (P * Q.conj()).real | P.norm() | torch.fft.hfft(P, 4)
"""


@family(weight=3)
def complex_values(writer, depth):
    pick, result = writer.chance.choice, writer.fresh()
    names = [writer.fresh("u"), writer.fresh("u")]

    def expression(table):
        # The sign of what should be zero, such as a constant's spectrum, is up to rounding alone.
        text = writer.fill(pick(choices(table))).replace("P.sgn()", "(P + 0.03j).sgn()")
        return re.sub(r"(?<!\.)\bQ", pick(names), text.replace("P", names[-1]))

    def try_to_add(make):
        return any(writer.add(make()) for _ in range(5))

    for name in names:
        if not try_to_add(lambda name=name: [f"{name} = {expression(MAKERS)}"]):
            return

    def block():
        """The step runs once before it too, which tries it even if the arm is not taken."""
        step = f"{state} = ({expression(STEPS)}).expand_as({state}) * 0.9"
        condition = f"if {names[0]}.real.sum() > 0.1:"
        return [step, pick(["for _ in range(len(s)):", "for _ in s:", condition]), f"    {step}"]

    state = names[-1]
    forms = [lambda: [expression(WRITES)], lambda: [f"{state} = {expression(STEPS)}"], block]
    for form in writer.chance.choices(forms, [1, 2, 2], k=writer.chance.randint(1, 4)):
        try_to_add(form)
    any(writer.add([f"{result} = {expression(READERS)}"], [result]) for _ in range(5))
