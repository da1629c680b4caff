"""The `haltode` command: it runs the function that the arguments name, and picks the exit code."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib import import_module

from haltode.cli.arguments import parser
from haltode.errors import ConfigError, HaltodeError, UnreachableError
from haltode.imports import explaining_missing_packages, lasting_imports

FAILED, BAD_INPUT, UNREACHABLE, INTERRUPTED = 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    # Stop httpx from importing its own command line, which takes a third of a client command's
    # time.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        with explaining_missing_packages("This command"):
            return 0 if _load_command(options)(options) else FAILED
    except ConfigError as error:
        print(f"haltode: invalid input\n{error}", file=sys.stderr)
        return BAD_INPUT
    # The reader left, as `head` does. Python would fail again on flushing at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (HaltodeError, OSError) as error:
        print(f"haltode: {error}", file=sys.stderr)
        return UNREACHABLE if isinstance(error, UnreachableError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _load_command(options: Namespace) -> Callable[[Namespace], object]:
    with lasting_imports():
        if hasattr(options, "plugin"):
            from haltode.registry import use_plugins

            use_plugins(options.plugin)
        return getattr(import_module(f"haltode.cli.{options.module}"), options.command)
