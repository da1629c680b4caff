"""Recording what the user's functions ask of torch, while they run on a few rows.

This happens at every call, so a changed attribute, branch, weight or hook is always seen. It is
cheap because an operation really runs only the first time that it comes at its place in a
recording. After that the same result is handed back, whose values nothing reads.

Work that no sample touches is left to torch, which also carries its gradient. Its results become
inputs of the program, as Python numbers do. A tensor that may have been made for the batch, such as
`zeros(len(y))`, is both: it is recorded, and it is real until a sample is written into it.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode import _dispatch, _torch
from haltode.core.functions import refuse_varying_layer
from haltode.core.interpolant import Interpolant
from haltode.core.nested import map_tensors, numbers_in, shares_memory, tensors_in
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.branches import Path, is_branch
from haltode.solvers.fused.tracing.call_log import SEQUENCES, CallLog
from haltode.solvers.fused.tracing.custom_functions import Context, run_both_passes
from haltode.solvers.fused.tracing.record import ROWS, Memo, Reference
from haltode.solvers.fused.tracing.traits import Traits, traits_of
from haltode.source import Line, current_line


class StopTracing(BaseException):
    """Stops a user's function at once. It is no `Exception`, so their `except` lets it pass."""


class RecordAgain(BaseException):
    """Stops it too, after `Habits` has learnt something."""


@dataclass
class Habits:
    """What some functions have been seen to do, which would cost others time to look out for."""

    # They have calls that no `TorchFunctionMode` sees as they are: an autograd Function,
    # TorchScript, or a transform of `torch.func`. Every new recording is searched for those.
    hide_calls: bool = True
    write_into_new_tensors: bool = False


class Recorder(CallLog, TorchFunctionMode):
    """After the first thing that cannot be traced, it notes the `reason` and only passes calls on.

    Args:
        one_system: The functions get the whole of their real state. They are then stopped at once,
            and may draw random numbers, which the caller has to see that they do only once.
    """

    def __init__(
        self,
        memo: Memo,
        traced: dict[int, Reference],
        dtype: torch.dtype,
        habits: Habits,
        one_system: bool,
    ) -> None:
        super().__init__(memo, traced, dtype)
        self.reason: str | None = None
        self.line: Line | None = None  # of the reason
        self.branching: Path
        self.before_a_draw: Callable[[], None] | None = None
        # Whether `item()` gives a tensor of one number, which serves in arithmetic and comparisons.
        self.keeps_items = False
        self.has_drawn = self.saw_hidden_calls = self.keeps_tensors = False
        self.row_tables: dict[int, int] = {}  # where each interpolant of `args` is in the data
        # Once the functions know the size of the batch, it may be in any Python number. These are
        # the ones that they then pass to calls which are not recorded.
        self.asked_size = False
        self.other_numbers: list[object] = []
        self._habits, self._one_system, self._dual_level = habits, one_system, _torch.dual_level()
        self._is_handling = False  # a call, whose operators are then no calls of the user's
        # The real tensors that are recorded too, by id; and the ids of those with no sample yet.
        self._real: dict[int, Tensor] = {}
        self._without_sample: set[int] = set()
        self._aliases: list[Tensor] = []

    def has_sample(self, tensor: Tensor) -> bool:
        return id(tensor) in self._traced and id(tensor) not in self._without_sample

    @contextmanager
    def seeing_hidden_calls(self) -> Iterator[None]:
        with _torch.showing_functions(), _dispatch.HandlingMode(self._handle_operator):
            yield

    def finish(self) -> None:
        """Sets `keeps_tensors`. Raises `UntraceableError` if they keep one to write into."""
        aliases = list(map(weakref.ref, self._aliases))
        for identity in map(id, self._aliases):
            del self._traced[identity]
        self._aliases.clear()
        wrote_and_kept = bool(self._real) and self._release_real_tensors()
        self.keeps_tensors = self.is_any_tensor_kept() or any(x() is not None for x in aliases)
        if wrote_and_kept:
            self.show_lost_gradients()
            raise UntraceableError("keep a tensor for later, and write into it")

    def _release_real_tensors(self) -> bool:
        """Returns whether one that a sample was written into lives on."""
        written = [weakref.ref(x) for x in self._real.values() if self.has_sample(x)]
        for identity in self._real:
            del self._traced[identity]
        self._real.clear()
        return any(tensor() is not None for tensor in written)

    def refuse(self, reason: str, line: Line | None) -> None:
        if self.reason is None:
            self.reason, self.line = reason, line

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        if traits.is_question or self.reason is not None:
            if traits.tells_size and args and id(args[0]) in self._traced:
                self.asked_size = not self._one_system
            return func(*args, **kwargs)
        if func is _torch.apply_function:
            return self._apply_function(*args, **kwargs)
        if _torch.are_transforms_active() or (self._aliases and _is_any_wrapped(args, kwargs)):
            self._note_hidden_call()
            return func(*args, **kwargs)
        self._is_handling = True
        try:
            return self._handle(func, traits, args, kwargs)
        finally:
            self._is_handling = False

    def _note_hidden_call(self) -> None:
        self.saw_hidden_calls = True
        # Its sizes may be the batch's, without a call that could show it.
        self.asked_size = not self._one_system
        if not self._habits.hide_calls:
            self._habits.hide_calls = True
            raise RecordAgain

    def _handle_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One of the core operators, on plain tensors."""
        if self._is_handling or self.reason is not None:
            return operator(*args, **kwargs)
        traits = traits_of(operator)
        if traits.is_question or str(kwargs.get("device")) == "meta":  # That has only a shape.
            return operator(*args, **kwargs)
        if not self._any_traced((args, tuple(kwargs.values()))):
            if traits.is_random:
                self.refuse(f"draws random numbers, by `{traits.name}`", current_line())
            return operator(*args, **kwargs)
        self._note_hidden_call()
        if (view := _dispatch.out_of_place_view(operator)) and any(
            x is args[0] for x in self._aliases
        ):
            reshaped = self._handle(view, traits_of(view), args, kwargs)
            self._traced[id(args[0])] = self._traced[id(reshaped)]
            return operator(*args, **kwargs)
        out = self._handle(operator, traits, args, kwargs)
        return out if traits.writes or self.reason is not None else map_tensors(self._alias, out)

    def _alias(self, x: Tensor) -> Tensor:
        """Autograd is about to give the result a graph, which the memo's tensor must not have."""
        if id(x) in self._real or id(x) not in self._traced:
            return x
        self._aliases.append(alias := x.detach())
        self._traced[id(alias)] = self._traced[id(x)]
        return alias

    def _handle(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if traits.may_vary or "out" in kwargs or "max_norm" in kwargs:
                _check_options(func, args, kwargs)
            if func is Interpolant._sample:
                if id(args[0]) in self.row_tables or self._any_traced(args):
                    return self._interpolate(*args)
            elif traits.is_random and self._may_draw(traits, args, kwargs):
                return func(*args, **kwargs)
            elif self._any_traced(args[traits.value_arguments]) or (
                kwargs and self._any_traced(kwargs.values())
            ):
                return self._trace(func, traits, args, kwargs)
            self._check_shared_work(traits, args, kwargs)
        except UntraceableError as error:
            self.refuse(str(error), current_line())
            if self._one_system:
                raise StopTracing from None
        out = func(*args, **kwargs)
        may_be_written = traits.is_fresh and self._habits.write_into_new_tensors
        if may_be_written and self.reason is None and out.numel() and not _is_variable(out):
            return self._record_real(func, traits, args, kwargs, out)
        if self.asked_size and self.reason is None:
            if traits.may_be_for_the_batch and out.numel() and out.numel() % ROWS == 0:
                return self._record_real(func, traits, args, kwargs, out)
            self.other_numbers += numbers_in((args, kwargs))
        return out

    def _may_draw(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> bool:
        """As a normalising flow does at the first call of a solve, for its estimate of a trace."""
        values = args[1:] if traits.name.endswith("_like") else args
        if self.before_a_draw is None or kwargs.get("generator") or self._any_traced(values):
            return False
        if not self.has_drawn:
            self.before_a_draw()
        self.has_drawn = True
        return True

    def _check_shared_work(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> None:
        if traits.is_random:
            raise UntraceableError(f"draws random numbers, by `{traits.name}`")
        if _torch.dual_level() != self._dual_level:
            raise UntraceableError("uses dual numbers, and not `torch.func.jvp`")
        if not (self.shared and (traits.writes or kwargs.get("inplace"))):
            return
        # The program reads each shared tensor once, after the functions have run.
        for target in tensors_in(args[:1] or kwargs):
            if traits.name == "requires_grad":
                wanted = args[1] if args[1:] else kwargs.get("requires_grad", True)
                changes = wanted != target.requires_grad and id(target) in self._shared
            else:
                changes = any(shares_memory(target, x) for x in self.shared)
            if changes:
                raise UntraceableError("changes a tensor that it also uses")

    def _trace(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (_torch.is_forward_mode_enabled() or _dispatch.is_aten(func)):
            self._note_hidden_call()
            raise UntraceableError("has an autograd Function use a tensor that it is not given")
        if _torch.is_any_autocast_enabled():
            raise UntraceableError("turns on autocast")
        if traits.is_outside_the_graph:
            return self._outside_the_graph(func, traits, args, kwargs)
        writes = traits.writes or (kwargs and kwargs.get("inplace"))
        if writes and not (args and id(args[0]) in self._traced):
            if self._one_system and not self._habits.write_into_new_tensors:
                self._habits.write_into_new_tensors = True
                raise RecordAgain
            raise StopTracing("writes into a tensor that is not its own")
        if self._without_sample:
            leaves = tensors_in((args[traits.value_arguments], kwargs))
            if not any(map(self.has_sample, leaves)):
                if is_branch(func, args):
                    return func(*args, **kwargs)
                key = self._key(func, traits, args, kwargs)
                return self._as_real(key, func(*args, **kwargs), args[0] if writes else None)
            if writes and id(args[0]) in self._without_sample:
                self._without_sample -= {
                    id(x) for x in self._real.values() if shares_memory(x, args[0])
                }
        if is_branch(func, args):
            answer = self.branching.answer(lambda: func(*args))
            self._remembered(("branch", (self._traced[id(args[0])], answer), (), False), tuple)
            return answer
        if func is Tensor.item and self.keeps_items and args[0].numel() == 1:
            single = self._trace(Tensor.squeeze, traits_of(Tensor.squeeze), args, {})
            return self._trace(Tensor.detach, traits_of(Tensor.detach), (single,), {})
        key = self._key(func, traits, args, kwargs)
        out = self._remembered(key, self._run, func, traits, args, kwargs)
        return out if not writes else None if traits.name == "setitem" else args[0]

    def _run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.name == "getitem" and any(
            x.dtype == torch.bool and self.has_sample(x) for x in tensors_in(args[1])
        ):
            raise UntraceableError("selects by a mask that depends on the sample")
        # Unlike a real tensor, its twin in the memo has had the samples written into it.
        args, kwargs = map_tensors(self._twin, (args, kwargs))
        writes = traits.writes or kwargs.get("inplace")
        layout = writes and (args[0].shape, args[0].stride())
        with torch.no_grad():
            out = func(*args, **kwargs)
        if writes and layout != (args[0].shape, args[0].stride()):
            raise StopTracing(f"changes the shape of a tensor in place, by `{traits.name}_`")
        # A float64 constant is often an accident, but a conversion asks for the digits.
        is_wider = self._dtype != torch.float64 and _is_any_float64(out)
        if is_wider and not _is_any_float64((args[traits.value_arguments], kwargs)):
            raise UntraceableError("computes in torch.float64, which is not the state's type")
        return args[0] if writes else _checked(out, traits)

    def _twin(self, x: Tensor) -> Tensor:
        return self._tensors[self._traced[id(x)].number] if id(x) in self._real else x

    def _record_real(self, func: Any, traits: Traits, args: Any, kwargs: Any, out: Tensor) -> Any:
        try:
            return self._as_real(self._key(func, traits, args, kwargs), out)
        except UntraceableError as error:
            self.refuse(str(error), current_line())
            return out

    def _as_real(self, key: tuple[Any, ...], out: Any, target: Tensor | None = None) -> Any:
        """Record a call with no sample in it, and hand back its real result.

        The result may not be for the batch after all, and the function may keep it.
        """
        results = _checked(out if target is None else target, traits_of(key[0]))
        results = [results] if isinstance(results, Tensor) else list(results)

        twins = self._remembered(key, lambda: list(map(self._twin, results)))
        for real, twin in zip(results, twins, strict=True):
            self._traced[id(real)], self._real[id(real)] = self._traced[id(twin)], real
            self._without_sample.add(id(real))
        return out

    def _apply_function(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Of an autograd Function. Its two passes are recorded, and then what joins them."""
        with self:
            if not self._any_traced(args):
                return _torch.apply_unseen(function, *args, **kwargs)
            self._note_hidden_call()
            if kwargs:
                raise StopTracing("passes an autograd Function an argument by name")
            context = Context(
                isinstance(x, Tensor) and x.is_floating_point() and x.requires_grad for x in args
            )
            out, outputs, cotangents, pairs = run_both_passes(
                function, args, context, self._cotangent
            )
        if self.reason is not None:
            raise StopTracing  # Its result would have no gradient.
        with self._unobserved():
            listed = self._encode(cotangents), self._encode(pairs)
            key = "slopes", listed, (), not torch.is_grad_enabled()
            results = self._remembered(key, lambda: [x.clone() for x in outputs])
        new = dict(zip(map(id, outputs), results, strict=True))
        with self:
            return map_tensors(lambda x: new[id(x)] if id(x) in new else x.detach(), out)

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        self._is_handling = True
        try:
            with _torch.without_function_modes():
                yield
        finally:
            self._is_handling = False

    def _cotangent(self, output: Tensor) -> Tensor:
        with self._unobserved():
            return self.add_input(("cotangent", self._encode(output)), torch.ones_like, output)

    def _outside_the_graph(self, func: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        """Traced tensors claim a graph that they lack, and the replay does the differentiating."""
        if traits.name == "requires_grad":
            if id(args[0]) in self._without_sample:
                return func(*args, **kwargs)
            return args[0] if traits.writes else True
        if func is torch.autograd.grad:
            key = self._key(func, traits, args, kwargs)
            return self._remembered(key, lambda: tuple(map(torch.zeros_like, args[1])))
        verb = "draws random numbers, by" if traits.is_random else "uses the operation"
        raise UntraceableError(f"{verb} `{traits.name}`")

    def _interpolate(self, signal: Interpolant, t: Tensor, derivative: bool) -> Tensor:
        times, values = signal.times, signal.values
        if times.ndim == 1 and not self._any_traced((times, values)):
            tables: Any = self._encode(times), self._encode(values)
        elif id(signal) in self.row_tables and t.shape == (ROWS,):
            tables = self.row_tables[id(signal)], self.row_tables[id(signal)] + 1
        else:
            raise UntraceableError("calls an interpolant of each sample that is not in `args`")
        args = signal.kind, *tables, self._encode(t), derivative
        key = Interpolant._sample, args, (), not torch.is_grad_enabled()
        return self._remembered(key, signal._sample, t, derivative)


def _is_variable(x: Tensor) -> bool:
    return x.requires_grad and x.is_leaf


def _is_any_wrapped(*values: Any) -> bool:
    return any(map(_torch.is_wrapped, tensors_in(values)))


def _is_any_float64(value: Any) -> bool:
    return any(x.dtype in (torch.float64, torch.complex128) for x in tensors_in(value))


def _checked(out: Any, traits: Traits) -> Any:
    is_several = isinstance(out, SEQUENCES) and all(isinstance(x, Tensor | None) for x in out)
    if not (is_several or isinstance(out, Tensor)):
        raise UntraceableError(f"reads a value into Python, by `{traits.name}`")
    return out


def _check_options(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse, before it can change anything, a call that updates statistics or fills a buffer."""
    refuse_varying_layer(func, args, kwargs)
    name = traits_of(func).name
    if name == "batch_norm" and kwargs.get("training") and args[1] is not None:
        raise StopTracing("uses `batch_norm` in training mode")
    if name == "instance_norm" and kwargs.get("running_mean") is not None:
        raise StopTracing("uses `instance_norm` with running statistics")
    if kwargs.get("out") is not None or kwargs.get("max_norm") is not None:
        raise StopTracing(f"has `{name}` write into a tensor that it is given")
