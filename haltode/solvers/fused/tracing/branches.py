"""Python's branches on a sample's values, as in `assert not y.isnan().any()` or `if t < 1`.

A branch that has only been seen to go one way is a guard: that side is traced, and the kernel gives
NaN where the condition fails. The other side is never run on speculation, since it may print or
exit. Only once another solver has taken it are both sides traced, for the kernel to choose between.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode.errors import TracingError
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.source import is_in_haltode

_MOST_BRANCHES = 64  # in one call
Site = tuple[CodeType, int]  # an instruction of the user's


def is_branch(func: Any, args: Any) -> bool:
    return func is Tensor.__bool__ or (func is Tensor.item and args[0].dtype == torch.bool)


def current_site() -> Site:
    frame = sys._getframe(1)
    while frame.f_back is not None and is_in_haltode(frame.f_code):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


class Branches:
    """Which way those of one problem's functions go."""

    def __init__(self) -> None:
        self.first_answers: dict[Site, bool] = {}
        self.forks: set[Site] = set()  # Both sides of these are traced.
        self._guards_for_good: set[Site] = set()

    def stop_forking(self, sites: Iterable[Site]) -> None:
        self._guards_for_good.update(sites)
        self.forks -= self._guards_for_good

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Put this around a solve that really calls the functions. If it raises, nothing counts."""
        with _Answers() as answers:
            yield
        for site, seen in answers.seen.items():
            seen.add(self.first_answers.setdefault(site, next(iter(seen))))
            if len(seen) > 1 and site not in self._guards_for_good:
                self.forks.add(site)


class Path:
    """The answers that one call of a function gets. At its first forks they are those `given`."""

    def __init__(self, branches: Branches, given: tuple[bool, ...] = ()) -> None:
        self._branches, self._given = branches, given
        self._at_forks: list[bool] = []
        self.sites: list[Site] = []

    def answer(self, real: Callable[[], bool]) -> bool:
        self.sites.append(site := current_site())
        if len(self.sites) > _MOST_BRANCHES:
            raise UntraceableError("loops for as long as a sample's values say")
        if site in self._branches.forks:
            count = len(self._at_forks)
            self._at_forks.append(count < len(self._given) and self._given[count])
            return self._at_forks[-1]
        if site not in self._branches.first_answers:
            self._branches.first_answers[site] = real()
        return self._branches.first_answers[site]

    def others(self) -> list["Path"]:
        """Those that part from this one after its given answers."""
        later = range(len(self._given), len(self._at_forks))
        return [Path(self._branches, (*self._at_forks[:i], True)) for i in later]


class GuardError(TracingError):
    """A row failed, perhaps because one of these branches went the other way."""

    def __init__(self, branches: Branches, sites: Sequence[Site]) -> None:
        code, instruction = sites[0]
        number = next(line for start, end, line in code.co_lines() if start <= instruction < end)
        message = "a branch on a sample's value may have gone the other way than when it was traced"
        super().__init__(message, (code.co_filename, number or code.co_firstlineno))
        self.branches = branches
        self.may_teach = not branches._guards_for_good.issuperset(sites)


class _Answers(TorchFunctionMode):
    def __init__(self) -> None:
        self.seen: dict[Site, set[bool]] = defaultdict(set)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if is_branch(func, args):
            self.seen[current_site()].add(out)
        return out
