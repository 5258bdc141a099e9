"""Where the command line starts. Under a torch that the compiler cannot load, it says why."""

import importlib
import sys
from collections.abc import Sequence

from autodiff import __version__


def main(argv: Sequence[str] | None = None) -> int:
    try:
        importlib.import_module("autodiff.ir.torch_private")
    except (AttributeError, ImportError, KeyError) as error:
        from autodiff.uncompiled import problem_of

        print(f"error: {problem_of(error)}", file=sys.stderr)
        print(f"autodiff {__version__}, Python {sys.version} on {sys.platform}", file=sys.stderr)
        return 1
    from autodiff.cli.main import run_command

    return run_command(argv)


if __name__ == "__main__":
    sys.exit(main())
