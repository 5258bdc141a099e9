"""Build an environment for each platform and version that we claim, and run the tests in it.

    python tools/platforms.py                         # All of them: about two hours, and 15 GB.
    python tools/platforms.py windows -- -m autodiff doctor    # Any command of Python's, in one.

It runs on x86-64 Linux, and needs micromamba, Wine, qemu-user-static and the AArch64 C library.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# Triton is left to torch's own build, which pins the release that goes with it.
REQUIRED = [
    *PROJECT["dependencies"],
    *(name for name in PROJECT["optional-dependencies"]["test"] if "triton" not in name),
]

WHOLE_SUITE = ["-m", "pytest", "-q"]
NATIVE_TESTS = [*WHOLE_SUITE, "tests/backends/cpu", "tests/kernels", "tests/api/test_self_check.py"]
DOCTOR = ["-m", "autodiff", "doctor"]
MAIN_JOB = ["examples/language_model.py", "--steps", "10"]


@dataclass(frozen=True)
class Platform:
    """This machine's own system, with other versions."""

    python: str
    packages: list[str]
    commands: list[list[str]] = field(default_factory=lambda: [DOCTOR, WHOLE_SUITE])
    settings: dict[str, str] = field(default_factory=dict)
    conda_packages: list[str] = field(default_factory=list)

    conda_platform = "linux-64"
    wheel_platform = "x86_64-manylinux_2_28"
    tools = ("micromamba",)

    def site_packages(self, home: Path) -> Path:
        return home / f"lib/python{self.python}/site-packages"

    def interpreter(self, home: Path) -> list[str]:
        return [str(home / "bin/python")]

    def environment(self, home: Path) -> dict[str, str]:
        return {**os.environ, "PYTHONPATH": str(ROOT), **self.settings}

    def build(self, home: Path) -> None:
        create = ["micromamba", "create", "-qy", "--no-pyc", "-c", "conda-forge", "-p", str(home)]
        wanted = [f"python={self.python}", *self.conda_packages]
        subprocess.run([*create, "--platform", self.conda_platform, *wanted], check=True)
        has_torch = any(name.startswith("pytorch") for name in self.conda_packages)
        required = [name for name in REQUIRED if not (has_torch and name.startswith("torch"))]
        install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--only-binary", ":all:"]
        install += ["--target", str(self.site_packages(home)), "--python-version", self.python]
        install += ["--python-platform", self.wheel_platform]
        overrides = home / "overrides.txt"
        overrides.write_text("\n".join(self.packages), encoding="utf-8")
        subprocess.run([*install, "--overrides", str(overrides), *required], check=True)


class Windows(Platform):
    conda_platform = "win-64"
    wheel_platform = "x86_64-pc-windows-msvc"
    tools = "micromamba", "wine"

    def site_packages(self, home: Path) -> Path:
        return home / "Lib/site-packages"

    def interpreter(self, home: Path) -> list[str]:
        return ["wine", str(home / "python.exe")]

    def environment(self, home: Path) -> dict[str, str]:
        # Torch needs Microsoft's C runtime, not Wine's, and OpenMP's affinity calls are missing.
        microsofts = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1"
        return super().environment(home) | {
            "PYTHONPATH": f"Z:{ROOT}",
            "WINEPREFIX": str(home / "wine"),
            "WINEPATH": f"Z:{home}/Library/bin",
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": f"{microsofts}=native,builtin;mscoree,mshtml,winedbg.exe=",
            "KMP_AFFINITY": "disabled",
        }

    def build(self, home: Path) -> None:
        super().build(home)
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=self.environment(home), check=True)


class AArch64(Platform):
    conda_platform = "linux-aarch64"
    wheel_platform = "aarch64-manylinux_2_28"
    tools = "micromamba", "qemu-aarch64-static"

    def interpreter(self, home: Path) -> list[str]:
        """A script, so that Python can start itself again with no help from the kernel."""
        script = home / "bin/emulated"
        emulator = ["qemu-aarch64-static", "-cpu", "max,sve=off,pauth=off"]  # As Apple's have.
        emulator += ["-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={home}/lib"]
        emulator += ["-E", f"PYTHONEXECUTABLE={script}", *super().interpreter(home)]
        script.write_text(f'#!/bin/sh\nexec {shlex.join(emulator)} "$@"\n')
        script.chmod(0o755)
        return [str(script)]


PLATFORMS = {
    "windows": Windows("3.11", ["torch==2.13.0"], [DOCTOR, MAIN_JOB, WHOLE_SUITE]),
    # Later wheels for AArch64 bring CUDA with them. QEMU reports this machine's processor.
    "aarch64": AArch64(
        "3.12",
        ["torch==2.10.0"],
        [DOCTOR, NATIVE_TESTS],
        {"AUTODIFF_CPU": "apple-m1"},
        ["libstdcxx"],
    ),
    "no-fma": Platform(
        "3.11",
        [],
        [DOCTOR, NATIVE_TESTS],
        {"AUTODIFF_CPU": "sse4", "ATEN_CPU_CAPABILITY": "default"},
        ["pytorch=2.13.0=cpu_mkl*"],  # On LLVM's OpenMP, as torch is on macOS.
    ),
    "oldest": Platform("3.11", ["torch==2.11.0", "llvmlite==0.45.0", "numpy==1.26.4"]),
    "2.11-py3.14": Platform("3.14", ["torch==2.11.0"]),
    "2.13-py3.14": Platform("3.14", ["torch==2.13.0"]),
    "2.14-py3.11": Platform("3.11", ["torch==2.14.1"]),
    "2.14-py3.14": Platform("3.14", ["torch==2.14.1"]),
}


def passes(name: str, homes: Path, command: list[str]) -> bool:
    platform, home = PLATFORMS[name], homes / name
    if missing := [tool for tool in platform.tools if shutil.which(tool) is None]:
        sys.exit(f"{name} needs {' and '.join(missing)}")
    if not (home / "built").exists():
        shutil.rmtree(home, ignore_errors=True)  # What an interrupted build left.
        platform.build(home)
        (home / "built").touch()
    python, environment = platform.interpreter(home), platform.environment(home)
    commands = [command] if command else platform.commands
    statuses = [run(python + words, environment) for words in commands]
    return not any(statuses)


def run(command: list[str], environment: dict[str, str]) -> int:
    """Through a pipe, since under Wine Python cannot write to a redirected file."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as process:
        while output := process.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    return process.returncode


def main() -> int:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(PLATFORMS))
    parser.add_argument("--homes", type=Path, default=Path.home() / ".cache/autodiff-platforms")
    options = parser.parse_args(words[:split])
    if unknown := set(options.names) - set(PLATFORMS):
        parser.error(f"no platform is called {', '.join(sorted(unknown))}")
    homes, command = options.homes.resolve(), words[split + 1 :]
    results = {name: passes(name, homes, command) for name in options.names or PLATFORMS}
    for name, passed in results.items():
        print(f"{name}: {'passed' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
