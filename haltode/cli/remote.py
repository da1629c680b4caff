"""The commands that talk to a server. They load neither torch nor the config schema."""

from argparse import Namespace
from typing import Any

from haltode.cli import display, listings
from haltode.client.api import Client
from haltode.errors import ConfigError, HaltodeError
from haltode.training.records import encode


def submit(options: Namespace) -> bool:
    from haltode.training.config.documents import read

    client = Client(options.server)
    job = client.status(client.submit(read(options.config, options.set)))
    print(encode(job) if options.json else job["id"])
    _say_if_stranded(job)
    return True


def sweep(options: Namespace) -> bool:
    from haltode.training.config.documents import read, setting

    client, grid = Client(options.server), {}
    for given in options.grid:
        key, values = setting(given, "--grid", "loss.ponder_weight=0.01,0.1", listed=True)
        if key in grid:
            raise ConfigError([("", f"--grid has {key} twice. Give its values once, with commas.")])
        grid[key] = values
    ranges = dict(map(_range, options.range))
    if len(ranges) < len(options.range):
        raise ConfigError([("", "--range has a key twice. Give each key one range.")])
    sweep_id = client.sweep(
        read(options.config, options.set),
        grid,
        options.seeds,
        name=options.name,
        ranges=ranges or None,
        trials=options.trials,
        objectives=options.objective,
        prune=not options.no_prune,
    )
    print(encode(client.status(sweep_id)) if options.json else sweep_id)
    for job in client.jobs(1, sweep=sweep_id):
        _say_if_stranded(job)
    return True


def _range(text: str) -> tuple[str, dict[str, Any]]:
    key, _, span = text.partition("=")
    ends = span.removesuffix(":log").split(":")
    try:
        low, high = (
            int(end) if end.strip().lstrip("-").isdecimal() else float(end) for end in ends
        )
    except ValueError:
        problem = f"--range {text} should look like model.dim=8:64 or optimizer.lr=1e-4:0.1:log."
        raise ConfigError([("", problem)]) from None
    return key, {"low": low, "high": high, "log": span.endswith(":log")}


def upload(options: Namespace) -> bool:
    path = Client(options.server).upload(options.file)
    print(encode({"path": path}) if options.json else path)
    return True


def watch(options: Namespace) -> bool:
    client = Client(options.server)
    if "jobs" in (now := client.status(options.id)):
        display.follow_sweep(lambda: client._status_with_retries(options.id), options.json)
        listings.sweep_table(client.table(options.id), options.json)
        return bool(client.wait(options.id))
    _say_if_stranded(now)
    succeeded = display.follow(client.stream(options.id), options.json)
    if succeeded:
        address = client._connection.address("jobs", options.id, "model")
        display.say(f"Model: {address}", options.json)
    return succeeded


def jobs(options: Namespace) -> bool:
    keys = ("state", "sweep", "search", "since", "until", "min_accuracy", "max_rmse")
    wanted = {key: getattr(options, key) for key in (*keys, "sort", "reverse")}
    found = Client(options.server).jobs(options.limit, **wanted)
    listings.jobs(found, options.json)
    return True


def table(options: Namespace) -> bool:
    client = Client(options.server)
    if options.csv:
        reply = client._request("GET", "sweeps", options.id, "table", params={"format": "csv"})
        print(reply.text, end="")
    else:
        listings.sweep_table(client.table(options.id), options.json)
    return True


def cancel(options: Namespace) -> bool:
    now = Client(options.server).cancel(options.id)
    if now["state"] != "cancelled":
        raise HaltodeError(f"{_title(now)} had already {now['state']}.")
    return _say_state(now, options.json)


def resume(options: Namespace) -> bool:
    return _say_state(Client(options.server).resume(options.id), options.json)


def delete(options: Namespace) -> bool:
    Client(options.server).delete(options.id)
    display.say(encode({"deleted": options.id}) if options.json else f"Deleted {options.id}.")
    return True


def _title(status: dict[str, Any]) -> str:
    return f"{'Sweep' if 'jobs' in status else 'Job'} {status['id']}"


def _say_state(status: dict[str, Any], as_json: bool) -> bool:
    display.say(encode(status) if as_json else f"{_title(status)} is {status['state']}.")
    return True


def _say_if_stranded(job: dict[str, Any]) -> None:
    if listings.is_stranded(job):
        display.say(f"Notice: the job is waiting for {job['waiting_for']}.", aside=True)
