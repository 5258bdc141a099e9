"""Makes a failing program smaller for as long as it fails in the same way."""

import re
from dataclasses import replace

import torch


def shrink(program, still_fails):
    while True:
        smaller = next((p for p in _candidates(program) if _runs(p) and still_fails(p)), None)
        if smaller is None:
            return program
        program = smaller


def _runs(program):
    try:
        function = program.function(with_source=False)
        results = [x for sizes in program.sizes for x in function(*program.arguments(sizes))]
    except Exception:
        return False
    return all(isinstance(result, torch.Tensor) for result in results)


def _depth(line):
    return len(line) - len(line.lstrip())


def _candidates(program):
    lines, outputs, sizes = program.lines, program.outputs, program.sizes
    for at in range(len(outputs) if len(outputs) > 1 else 0):
        yield replace(program, outputs=outputs[:at] + outputs[at + 1 :])
    for at in range(len(sizes) if len(sizes) > 1 else 0):
        yield replace(program, sizes=sizes[:at] + sizes[at + 1 :])
    for at, line in reversed(list(enumerate(lines))):
        end = at + 1
        while end < len(lines) and _depth(lines[end]) > _depth(line):
            end += 1
        if "+= 1" not in line:  # Without it a `while` would never end.
            yield replace(program, lines=lines[:at] + lines[end:])
        if end > at + 1:
            inner = tuple(nested[4:] for nested in lines[at + 1 : end])
            yield replace(program, lines=lines[:at] + inner + lines[end:])
        if assignment := re.fullmatch(r" *([vh]\d+) = (.*)", line):
            for operand in dict.fromkeys(re.findall(r"\b(?:[avh]\d+|s|w)\b", assignment[2])):
                yield _renamed(
                    replace(program, lines=lines[:at] + lines[end:]), assignment[1], operand
                )
    used = tuple(x for x in program.inputs if len(re.findall(rf"\b{x.name}\b", program.source)) > 1)
    if len(used) < len(program.inputs):
        yield replace(program, inputs=used)


def _renamed(program, old, new):
    def rename(texts):
        return tuple(re.sub(rf"\b{old}\b", new, text) for text in texts)

    return replace(program, lines=rename(program.lines), outputs=rename(program.outputs))
