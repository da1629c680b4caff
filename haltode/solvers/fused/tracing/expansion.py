"""Applying a call of torch's to symbolic tensors, by way of the core operators that it expands to.

The call really runs, on stand-ins. So it is torch that reads its keywords, promotes its types,
makes its views, and breaks it up if it is made of others. Only the operators left need a rule.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode import _dispatch, _torch
from haltode.core.nested import map_tensors, shares_memory, tensors_in
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing import (  # noqa: F401
    elementwise,
    factorisations,
    fourier,
    ordering,
    products,
    resampling,
)
from haltode.solvers.fused.tracing.complex_numbers import in_parts, is_complex
from haltode.solvers.fused.tracing.memory import Memory
from haltode.solvers.fused.tracing.number_types import NumberTypes, check_type, is_integer
from haltode.solvers.fused.tracing.rearranging import stack
from haltode.solvers.fused.tracing.rewritten import DECOMPOSITIONS, REWRITTEN, select_by_tensors
from haltode.solvers.fused.tracing.rules import RULES, Rule, RuleKind
from haltode.solvers.fused.tracing.symbolic import Symbolic

# Views that their schemas do not declare, and changes of a tensor's shape in place.
_OTHER_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "as_strided_"}
_OTHER_VIEWS |= {"squeeze_", "unsqueeze_", "transpose_", "t_"}
# These take only the shape or the type of their first argument.
_NEW = {"zeros_like", "ones_like", "full_like", "empty_like"}
_NEW |= {"new_zeros", "new_ones", "new_full", "new_empty", "_new_zeros_with_same_feature_meta"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
# These refuse the zeros or the NaNs that stand-ins hold.
_GIVEN_ONES = {"div", "floor_divide", "remainder", "fmod", "binary_cross_entropy"}
_GIVEN_ONES |= {"linalg_lu_solve", "cholesky_inverse"}
# torch's decompositions of these take seconds to load, and end in functions that the kernel lacks.
_SPECIAL = {"lgamma", "digamma", "mvlgamma", "igamma", "igammac", "erfinv", "i0", "i1"}
_SPECIAL |= {"special_ndtri", "special_log_ndtr", "special_erfcx", "special_i0e", "special_i1e"}
_STEPS = _COMPARISONS | {"floor", "ceil", "trunc", "round", "frac", "sign", "sgn", "heaviside"}
_STEPS |= {"floor_divide", "remainder", "fmod"}
# A placeholder is a whole number that every type of 32 bits holds, and that no function means.
_FIRST_PLACEHOLDER = 7_340_033
_WORK_OF_A_CALL, _WORK_OF_A_COPY = 3, 0.0005  # as in `Graph.spend`


class NoRuleError(Exception):
    """A call expands to an operator that has no rule, and that torch does not decompose."""


class Expansion(_dispatch.DispatchMode):
    def __init__(self, memory: Memory, types: NumberTypes) -> None:
        super().__init__()
        self._memory, self._types = memory, types
        self._passes_numbers_on = False

    def placeholder(self, value: Symbolic, is_whole: bool) -> float:
        """The Python number to give the next call in the place of an input of the program."""
        number = _FIRST_PLACEHOLDER + len(self._memory.placeholders)
        self._memory.placeholders[number] = value
        return number if is_whole else float(number)

    def call(self, function: Any, args: Any, kwargs: Any, passes_numbers_on: bool) -> list[Tensor]:
        """The tensors that the function returns."""
        self._passes_numbers_on = passes_numbers_on
        with self:
            results = tensors_in(self._rewritten(function, args, kwargs))
        for result in filter(self._memory.is_constant, results):  # From here on none is.
            self._memory.elements(result)
        self._memory.placeholders.clear()
        return results

    def _rewritten(self, function: Any, args: Any, kwargs: Any) -> Any:
        def is_computed(item: Any) -> bool:
            is_scalar = isinstance(item, Tensor) and not item.ndim and is_integer(item.dtype)
            return is_scalar and not self._memory.is_constant(item)

        items: tuple[Any, ...] = ()
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
        lists = [item for item in items if isinstance(item, list | tuple)]
        if any(not x.ndim and not self._memory.is_constant(x) for x in tensors_in(lists)):
            raise UntraceableError("indexes by a list of values that depend on the sample")
        if function is not Tensor.__getitem__ or not any(map(is_computed, items)):
            return REWRITTEN.get(function, function)(*args, **kwargs)
        out = select_by_tensors(args[0], list(items), is_computed)
        for tensor in (args[0], out):  # In torch the one is a view of the other.
            self._memory.forbid_writes(tensor)
        return out

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        memory, kwargs = self._memory, kwargs or {}
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        name = operator.overloadpacket.__name__
        if operator.namespace != "aten":
            raise NoRuleError
        if _dispatch.is_composite(operator):  # Within a decomposition, torch leaves those whole.
            with self:
                return _dispatch.run_composite(operator, args, kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags and name not in RULES:
            return self._decomposed(operator, args, kwargs)
        if operator.is_view or name in _OTHER_VIEWS:
            return self._view(operator, name, args, kwargs)
        if name in _NEW or all(map(memory.is_constant, tensors_in([args, kwargs]))):
            out = operator(*args, **kwargs)
            return out.zero_() if "empty" in name else out
        if name == "_local_scalar_dense":
            return self._as_number(args[0])
        if name == "_linalg_check_errors":
            return memory.read(args[0]).eq(0).require()
        if any(argument.is_out for argument in _dispatch.signature_of(operator).values()):
            raise UntraceableError(f"uses `{name}` with an `out`")
        if name in ("index", "index_put", "index_put_"):
            if (out := self._put_by_mask(name, *args)) is not None:
                return out
            args = args[0], self._without_masks(args[1]), *args[2:]
        has_complex = any(map(is_complex, _torch.tree_leaves((args, kwargs))))
        has_complex = has_complex or name in ("complex", "polar")
        if name.removesuffix("_") in RULES and (not has_complex or name.startswith("_fft")):
            return self._by_rule(operator, name, args, kwargs)
        if _dispatch.writes_in_place(operator):
            return self._by_way_of_a_copy(operator, name, args, kwargs)
        return (self._by_parts if has_complex else self._decomposed)(operator, args, kwargs)

    def _view(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        out = operator(*args, **kwargs)
        detaches = name == "detach" or not torch.is_grad_enabled()
        for view in tensors_in(out):
            if view.dtype.to_real() != args[0].dtype.to_real() or not shares_memory(view, args[0]):
                raise NoRuleError
            if detaches or self._memory.is_detached(args[0]):
                self._memory.detach(view)
        return out

    def _as_number(self, tensor: Tensor) -> float:
        """A tensor that was passed in the place of a Python number, which has no gradient."""
        value = self._memory.read(tensor).reshape(())
        # An integer may be the end of a slice, where torch would clip a placeholder unseen.
        if not (self._passes_numbers_on and (value.is_shared or tensor.is_floating_point())):
            raise UntraceableError("passes a tensor where torch reads a number")
        return self.placeholder(value.detach(), not tensor.is_floating_point())

    def _put_by_mask(self, name: str, x: Tensor, indices: Any, *others: Any) -> Tensor | None:
        """`x[mask] = number`, which is all that a mask that depends on the sample can do."""
        mask = indices[0]
        if name == "index" or len(indices) > 1 or mask.dtype != torch.bool:
            return None
        value, *accumulate = others
        if self._memory.is_constant(mask) or value.numel() != 1 or any(accumulate):
            return None
        with self:
            mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
            out = torch.where(mask, value.reshape(()), x)
            return x.copy_(out) if name.endswith("_") else out

    def _without_masks(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                found.append(index)
            elif self._memory.is_constant(index):
                found += index.nonzero(as_tuple=True)
            else:
                raise UntraceableError("selects by a mask that depends on the sample")
        return found

    def _by_way_of_a_copy(self, operator: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        """An operator that works in place, as the one that makes a new tensor."""
        packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
        overload = getattr(packet, operator.__name__.partition(".")[2], None)
        if overload is None or not name.endswith("_"):
            raise NoRuleError
        self._memory.write(
            args[0], self._memory.read(self.__torch_dispatch__(overload, (), args, kwargs))
        )
        return args[0]

    def _by_parts(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        out = operator(*args, **kwargs)
        memory, dtype = self._memory, out.dtype.to_real()

        def operand(x: Any) -> Any:
            """Arithmetic in Python would make another number of a placeholder."""
            if not (isinstance(x, int | float) and x in memory.placeholders):
                return x
            return memory.new(
                self._types.convert(memory.placeholders[x], torch.float64, dtype), dtype
            )

        args, kwargs = _torch.tree_map(operand, (args, kwargs))
        with self:
            parts = in_parts(operator, operator.overloadpacket.__name__, args, kwargs)
            if parts is NotImplemented:
                raise NoRuleError
            parts = [torch.as_tensor(part, dtype=dtype).expand(out.shape) for part in parts]
        real, imag = map(memory.read, parts)
        value = stack([real, imag]) if out.is_complex() else real
        return memory.fill(out, value if torch.is_grad_enabled() else value.detach())

    def _decomposed(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch has many of its rarer operators written in terms of the others."""
        name = operator.overloadpacket.__name__
        decomposition = DECOMPOSITIONS.get(operator) or _dispatch.decomposition_of(operator)
        if decomposition is None or name in _SPECIAL:
            if torch.Tag.nondeterministic_seeded in operator.tags:
                raise UntraceableError("draws random numbers")
            raise NoRuleError
        with self:
            parts = _torch.tree_leaves(decomposition(*args, **kwargs))
        # They may be views, or have other strides than the operator's own results.
        out = self._run(operator, name, args, kwargs)
        values = [
            # In the place of a result that only torch's backward pass reads, there may be anything.
            None if part is None or part.numel() != own.numel() else self._memory.read(part)
            for part, own in zip(parts, _torch.tree_leaves(out), strict=False)
            if own is not None
        ]
        return self._filled(out, values)

    def _by_rule(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        in_place, name = name.endswith("_"), name.removesuffix("_")
        out = args[0] if in_place else self._run(operator, name, args, kwargs)
        dtypes = [result.dtype.to_real() for result in tensors_in(out)]
        check_type(dtypes[0], self._types.state_type)
        self._memory.graph.spend(_WORK_OF_A_CALL + tensors_in(out)[0].numel() * _WORK_OF_A_COPY)
        args, kwargs = _with_defaults(operator, args, kwargs)
        rule = RULES.get(f"{name}.{operator.__name__.partition('.')[2]}", RULES[name])
        if rule.kind is RuleKind.ELEMENTWISE:
            values = self._elementwise(rule, name, args, kwargs, dtypes[0])
        elif rule.kind is RuleKind.PROBING:
            kernel = partial(_first_result, operator, dtypes[0], args[1:], kwargs)
            values = self._other(rule, name, [args[0], kernel], {}, dtypes)
        else:
            values = self._other(rule, name, args, kwargs, dtypes)
        if not torch.is_grad_enabled():
            values = [None if value is None else value.detach() for value in values]
        if not in_place:
            return self._filled(out, values)
        self._memory.write(out, values[0])
        return out

    def _run(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """For the shapes, the strides and the types of the results."""
        if name in _GIVEN_ONES:
            args = [torch.ones_like(x) if isinstance(x, Tensor) else x for x in args]
        if "check_errors" in kwargs:
            kwargs = kwargs | {"check_errors": False}
        return operator(*args, **kwargs)

    def _filled(self, out: Any, values: Sequence[Symbolic | None]) -> Any:
        """A rule leaves out the further results that are only for torch's backward pass."""
        for i, fresh in enumerate(tensors_in(out)):
            self._memory.fill(fresh, values[i] if i < len(values) else None)
        return out

    def _elementwise(
        self, rule: Rule, name: str, args: list[Any], kwargs: dict[str, Any], result: torch.dtype
    ) -> list[Symbolic]:
        types, dtype = self._types, result
        if name in _COMPARISONS:
            dtype = torch.result_type(*args[:2])
        elif name.startswith(("logical", "is")):
            dtype = types.state_type
        elif name.startswith("bitwise") and dtype != torch.bool:
            raise UntraceableError(f"uses `{name}` on integers")
        elif name == "nan_to_num":
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.finfo()
            ends = zip(args[2:], (limits.max, limits.min), strict=True)
            args[2:] = [limit if given is None else given for given, limit in ends]
        check_type(dtype, types.state_type)
        if name in _STEPS:
            types.check_exact(dtype)

        def operand(x: Any) -> Any:
            if isinstance(x, Tensor):
                value = self._memory.read(x)
                if is_integer(dtype) and is_integer(x.dtype):
                    types.require_small(value, dtype)
                    return value
                return types.convert(value, x.dtype, dtype)
            if isinstance(x, int | float) and x in self._memory.placeholders:
                return types.convert(self._memory.placeholders[x], torch.float64, dtype)
            return types.convert_number(x, dtype)

        value = rule.function(*map(operand, args), **{k: operand(x) for k, x in kwargs.items()})
        if name == "pow" and is_integer(dtype):
            value = value.trunc()
        return [
            types.as_result(x, result) for x in (value if isinstance(value, tuple) else [value])
        ]

    def _other(
        self,
        rule: Rule,
        name: str,
        args: list[Any],
        kwargs: dict[str, Any],
        results: list[torch.dtype],
    ) -> list[Symbolic]:
        types, given, result = self._types, {x.dtype for x in tensors_in(args)}, results[0]
        is_conversion = name in ("_to_copy", "copy")
        for dtype in () if is_conversion else given:
            check_type(dtype, types.state_type)
        for dtype in () if result.is_floating_point or result.is_complex else given:
            types.check_exact(dtype)
        if rule.kind in (RuleKind.OTHER, RuleKind.PROBING) and not result.is_floating_point:
            raise UntraceableError(f"uses `{name}` on integers")
        first_type = tensors_in(args)[0].dtype
        source = args[1].dtype if name == "copy" else first_type
        operands = map_tensors(self._memory.read, args)
        if kwargs.pop("dtype", None) is not None or is_conversion:
            place = name == "copy"
            operands[place] = types.convert(operands[place], source, result)
        if rule.kind is RuleKind.SUMMING and is_integer(result) and source != torch.bool:
            types.require_small(
                operands[0], result, terms=args[0].numel() // self._memory.graph.rows
            )
        out = rule.function(*operands, **kwargs)
        first, *others = out if isinstance(out, list | tuple) else [out]
        # What only moves numbers of its own type about changes none.
        if rule.kind is not RuleKind.SELECTING or not (is_conversion or given == {result}):
            first = types.as_result(first, result)
        values = [first]
        for x, own in zip(others, results[1:], strict=False):
            values.append(types.as_result(x, own) if x is not None and own.is_floating_point else x)
        return values


def _first_result(operator: Any, dtype: torch.dtype, args: Any, kwargs: Any, x: Tensor) -> Tensor:
    return tensors_in(operator(x.to(dtype), *args, **kwargs))[0]


def _with_defaults(operator: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = list(args), dict(kwargs)
    for name, argument in list(_dispatch.signature_of(operator).items())[len(args) :]:
        if argument.by_name:
            kwargs.setdefault(name, argument.default)
        else:
            args.append(argument.default)
    return args, kwargs
