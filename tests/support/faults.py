"""A plugin whose losses misbehave, for servers and for the processes that they start."""

import os
import signal
import sys
from itertools import count

import haltode

calls = count(1)


@haltode.register("loss", "aborting")
def aborting(outputs, targets, after):
    if next(calls) > after:
        print("going down", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return outputs.square().mean()


@haltode.register("loss", "greedy")
def greedy(outputs, targets):
    return outputs.new_zeros(2**58).sum()


@haltode.register("loss", "telling")
def telling(outputs, targets):
    print(dict(os.environ))
    raise ValueError("a null \0 and half a pair \ud800")


@haltode.register("loss", "unlucky")
def unlucky(outputs, targets, rows):
    """Fails only for the process whose share of a batch has so many rows."""
    if len(outputs) == rows:
        raise ValueError(f"not {rows} rows")
    return outputs.square().mean()


@haltode.register("loss", "hanging")
def hanging(outputs, targets):
    signal.pause()
