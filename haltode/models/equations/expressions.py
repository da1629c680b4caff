"""Reading an expression into a tree. Its text may come over the network, so it is never run."""

import ast
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from haltode.spelling import suggest

MOST_CHARACTERS, MOST_DEPTH = 2000, 100

# Each has torch's name, apart from `ln`. `min` and `max` take two arguments or more.
FUNCTIONS = (
    *("exp", "log", "ln", "log10", "log2", "log1p", "expm1", "sqrt", "abs", "min", "max"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf", "sigmoid"),
)
INEQUALITIES = ("lt", "le", "gt", "ge")
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_AS_IN_PYTHON = str.maketrans(
    {"^": "**", "−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "≤": "<=", "≥": ">=", "≠": "!="}
)
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_FOREIGN = re.compile(r"[^\w .,+*/()<>=!-]")
_SUPERSCRIPT = re.compile(r"[¹²³\u2070-\u207f]")  # Normalising would read x² as the name x2.
_NUMBER = r"(?<![\w.])(?>\d*\.?\d+\.?(?:[eE][-+]?\d+)?)"
_SIDE_BY_SIDE = re.compile(rf"{_NUMBER} ?[^\W\d]|{_NUMBER} ?\(|\) ?[\w(]|\w \w")
_SYNTAX = "An expression has numbers, names, + - * / **, comparisons and functions such as exp(x)."
_TOO_DEEP = (
    f"It is nested more than {MOST_DEPTH} deep, counting each term of a sum. Name its parts in "
    "model.definitions."
)
_IN_BRACES = "Within {…} a comma ends a value, so there put an expression with commas in quotes."


class ExpressionError(ValueError):
    """Its message is for the user."""


class Node(NamedTuple):
    operation: str  # "number", "name", "net", or the name of a function or an operator
    operands: tuple["Node", ...] = ()
    number: float = 0.0
    name: str = ""  # of a net, what tells it from all the others

    def walk(self) -> Iterator["Node"]:
        """Every node, each after its operands."""
        for operand in self.operands:
            yield from operand.walk()
        yield self

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(x.name for x in self.walk() if x.operation == "name"))


class NetCall(NamedTuple):
    """A call of `net`, in the words of the expression at the config key `place`."""

    place: str
    arguments: tuple[str, ...]

    def __str__(self) -> str:
        return f"net({', '.join(self.arguments)})"


def is_name(text: str) -> bool:
    return text.isidentifier() and _NAME.fullmatch(text) is not None


def as_name(heading: str) -> str:
    """What an expression calls a column: `Body weight (kg)` is `Body_weight_kg`."""
    heading = unicodedata.normalize("NFKC", heading)
    name = heading if is_name(heading) else "_".join(re.findall(r"[^\W_]+", heading))
    return name if is_name(name) else f"_{name}"


def parse(given: str | float, place: str) -> tuple[Node, dict[str, NetCall]]:
    """The expression at the config key `place`, and its nets by the names of their nodes."""
    text = _checked(str(given))
    try:
        # Each name gets a prefix, since Python reserves some that equations use, such as lambda.
        tree = ast.parse(_NAME.sub(r"_\g<0>", text), mode="eval")
    except (RecursionError, MemoryError):
        raise ExpressionError(_TOO_DEEP) from None
    except SyntaxError as error:
        raise ExpressionError(_TOO_DEEP if "nested" in error.msg else _slip_in(text)) from None
    reader = _Reader(place)
    return reader.read(tree.body, 1), reader.nets


def _checked(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise ExpressionError(
            f"It has {len(text):,} characters, and may have {MOST_CHARACTERS:,}. Name its parts in "
            "model.definitions."
        )
    if _SUPERSCRIPT.search(text):
        raise ExpressionError("It has a superscript. Write a power as x**2.")
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_AS_IN_PYTHON).split())
    if foreign := _FOREIGN.search(text):
        raise ExpressionError(f"It has the sign {foreign[0]!r}. {_SYNTAX}")
    if pair := _SIDE_BY_SIDE.search(text):
        around = text[max(0, pair.start() - 10) : pair.end() + 10]
        raise ExpressionError(f"An operator is missing in {around!r}. Write a product with *.")
    return text


def _slip_in(text: str) -> str:
    if not text:
        return "It is empty. Write an expression, or 0."
    if (unclosed := text.count("(") - text.count(")")) > 0:
        return f"A parenthesis is not closed. {_IN_BRACES}"
    if unclosed < 0:
        return "A parenthesis is closed that was not opened."
    if re.search(r"(?<![<>=!])=(?!=)", text):
        return "It has a lone =. Write only the right-hand side, or == to compare."
    return f"It cannot be read. {_SYNTAX}"


class _Reader:
    """Accepts the few kinds of Python's nodes that an expression has, and no others."""

    def __init__(self, place: str) -> None:
        self._place = place
        self.nets: dict[str, NetCall] = {}

    def read(self, tree: ast.expr, depth: int) -> Node:
        if depth > MOST_DEPTH:
            raise ExpressionError(_TOO_DEEP)

        def each(*trees: ast.expr) -> tuple[Node, ...]:
            return tuple(self.read(inner, depth + 1) for inner in trees)

        match tree:
            case ast.Constant(value=int() | float() as value):
                if not math.isfinite(number := float(str(value))):
                    raise ExpressionError("It has a number that is too large. Change the units.")
                return Node("number", number=number)
            case ast.Name(id=name):
                return Node("name", name=name[1:])
            case ast.UnaryOp(op=ast.UAdd()):
                return each(tree.operand)[0]
            case ast.UnaryOp(op=ast.USub()):
                return Node("neg", each(tree.operand))
            case ast.BinOp() if type(tree.op) in _OPERATORS:
                return Node(_OPERATORS[type(tree.op)], each(tree.left, tree.right))
            case ast.Compare() if len(tree.ops) <= 2:
                sides = each(tree.left, *tree.comparators)
                names = [_OPERATORS[type(op)] for op in tree.ops]
                tests = tuple(Node(name, sides[i : i + 2]) for i, name in enumerate(names))
                if len(tests) == 1:
                    return tests[0]
                # The middle is used twice, so nesting there would double the work at each level.
                if not any(isinstance(x, ast.Compare) for x in ast.walk(tree.comparators[0])):
                    return Node("mul", tests)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return self._call(name[1:], each(*tree.args), tree)
            case ast.Tuple():
                raise ExpressionError("It has a stray comma. Write decimals with a point.")
        raise ExpressionError(f"{_text_of(tree)[:60]!r} is not allowed. {_SYNTAX}")

    def _call(self, function: str, operands: tuple[Node, ...], tree: ast.Call) -> Node:
        if function == "net":
            if not operands:
                raise ExpressionError("Give net what it may depend on, as in net(x, y).")
            name = f"{self._place} {len(self.nets) + 1}"
            self.nets[name] = NetCall(self._place, tuple(map(_text_of, tree.args)))
            return Node("net", operands, name=name)
        if function not in FUNCTIONS:
            raise ExpressionError(
                f"Unknown function {function!r}. For a product, write {function} * (…). "
                + suggest(function, [*FUNCTIONS, "net"])
            )
        if function in ("min", "max"):
            if len(operands) < 2:
                raise ExpressionError(f"{function} takes two arguments or more. {_IN_BRACES}")
        elif len(operands) != 1:
            raise ExpressionError(f"{function} takes one argument, and has {len(operands)}.")
        return Node("log" if function == "ln" else function, operands)


def _text_of(tree: ast.expr) -> str:
    if sum(1 for _ in ast.walk(tree)) > MOST_DEPTH:  # `unparse` has no limit on its recursion.
        return "…"
    return _NAME.sub(lambda name: name[0].removeprefix("_"), ast.unparse(tree))
