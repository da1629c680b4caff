"""The commands that plot or export a run's records, from its folder or from a server."""

from argparse import Namespace
from pathlib import Path

from haltode.cli import display
from haltode.client.api import Client
from haltode.errors import HaltodeError
from haltode.training.artifacts import exports
from haltode.training.artifacts.history import History, read_history
from haltode.training.files import write_atomically
from haltode.training.records import ID, encode

_FORMATS = (".png", ".svg")


def plot(options: Namespace) -> bool:
    out: Path = options.out
    one_file = out.suffix.lower() in _FORMATS
    if options.format and one_file and out.suffix.lower() != f".{options.format}":
        raise HaltodeError(f"--out {out} is not {options.format}. Leave out --format.")
    found = [_find(target, options.server) for target in options.targets]
    runs = [run for run in found if isinstance(run, History)]
    if len(runs) < len(found) > 1:
        raise HaltodeError("A sweep is plotted alone. To overlay its runs, name their jobs.")
    from haltode.figures import panels

    chosen = panels.of_runs(runs) if isinstance(found[0], History) else panels.of_sweep(found[0])
    files = {out / f"{panel.name}.{options.format or 'png'}": [panel] for panel in chosen}
    for path, own in ({out: chosen} if one_file else files).items():
        panels.save(own, path)
        display.say(encode({"path": str(path)}) if options.json else str(path))
    return True


def export(options: Namespace) -> bool:
    run, out = _find(options.target, options.server), options.out
    if not isinstance(run, History):
        raise HaltodeError(f"That is a sweep. Use `haltode table {options.target} --csv`.")
    if options.to == "mlflow":
        made = {"mlflow_run": exports.to_mlflow(run.records, run.config, run.name, out)}
    elif options.to == "tensorboard":
        folder = Path(out or Path("tensorboard", Path(options.target).resolve().name))
        exports.to_tensorboard(run.records, run.config, folder)
        made = {"path": str(folder)}
    elif out is None:
        print("".join(exports.as_csv(lambda: run.records)), end="", flush=True)
        return True
    elif Path(out).exists():
        raise HaltodeError(f"{out} exists already. Choose another --out, or remove it.")
    else:
        text = "".join(exports.as_csv(lambda: run.records))
        write_atomically(Path(out), text.encode(errors="backslashreplace"))
        made = {"path": out}
    display.say(encode(made) if options.json else next(iter(made.values())))
    return True


def _find(target: str, server: str | None) -> History | list[dict[str, object]]:
    """Fetch a run's history, or a sweep's table, by its folder or its id."""
    if (path := Path(target).expanduser()).exists():
        run = read_history(path)
    elif not ID.fullmatch(target):
        raise HaltodeError(
            f"{target} is neither the folder of a run nor the id of a job or a sweep."
        )
    elif "jobs" in (status := (client := Client(server)).status(target)):
        if not status["jobs"]["succeeded"]:
            raise HaltodeError(f"No job of sweep {target} has succeeded yet.")
        return client.table(target)
    else:
        name = f"{status['name']} ({target[:6]})"
        halting, fit = client._snapshot(target, "halting"), client._snapshot(target, "fit")
        run = History(name, status["config"], client.metrics(target), halting, fit)
    if not any(record["type"] == "step" for record in run.records):
        raise HaltodeError(f"{target} has no steps yet.")
    return run
