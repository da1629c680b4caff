"""A whole config: checking one, and its JSON Schema for editors and for OpenAPI."""

from typing import Any, Self

from pydantic import ValidationError

from haltode.errors import ConfigError
from haltode.registry import BUILT_IN
from haltode.training.config.defaults import SectionKeys, implied_by
from haltode.training.config.documents import dump
from haltode.training.config.equation_names import find_columns
from haltode.training.config.equations import specify
from haltode.training.config.named_series import NAMED_SERIES, with_columns
from haltode.training.config.rules import conflicts_in
from haltode.training.config.sections import (
    DataConfig,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
    ScheduleConfig,
    SolverConfig,
    TrainConfig,
)
from haltode.training.config.values import ConfigSection, Title, explain

Schema = dict[str, Any]


class Config(ConfigSection):
    name: Title | None = None
    """A label for lists of jobs."""
    data: DataConfig
    """What to train on. It needs `name` or `path`."""
    model: ModelConfig = ModelConfig()
    """What to train."""
    solver: SolverConfig = SolverConfig()
    """How each sample is integrated and differentiated."""
    loss: LossConfig = LossConfig()
    """What training lowers."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """How the weights are updated."""
    train: TrainConfig = TrainConfig()
    """How long to train, in what batches, and where."""

    @classmethod
    def check(cls, given: object, *, here: bool = True, kind_defaults: bool = True) -> Self:
        """Validate parsed JSON or YAML. Raises `ConfigError` with every problem found.

        With `here=False`, the names of plugins need not be registered in this process. With
        `kind_defaults=False`, a trajectory has the defaults of other kinds, as in stored runs and
        searches that began before it had its own.
        """
        try:
            config = cls.model_validate(given, context={"here": here})
        except ValidationError as error:
            raise ConfigError([explain(cls, details) for details in error.errors()]) from None
        if kind_defaults or config.model.kind != "trajectory":
            config = config._with_defaults(implied_by(config))
        if problems := conflicts_in(
            config.data, config.model, config.solver, config.loss, config.optimizer, config.train
        ):
            raise ConfigError(problems)
        if config.model.kind == "equations":
            data = with_columns(config.data)
            specification = specify(config.model, data.targets or ["y"])
            if named := NAMED_SERIES.get(data.name):
                find_columns(specification, config.model, data, named.columns)
        return config

    @property
    def data_seed(self) -> int:
        """The seed of the splits and of generated data, unless a fine-tune takes its source's."""
        return self.train.seed if self.data.seed is None else self.data.seed

    def _with_defaults(self, defaults: SectionKeys) -> Self:
        """The keys stay unset, so that they follow again when a search changes another."""
        sections = dict(self)
        for name, keys in defaults.items():
            section = sections[name]
            unset = {key: x for key, x in keys.items() if key not in section.model_fields_set}
            values = dict(section) | unset
            sections[name] = section.model_construct(section.model_fields_set, **values)
        return self.model_construct(self.model_fields_set, **sections)

    def as_yaml(self) -> str:
        """A short document that gives this config.

        A key at its section's default is left out, unless the model implies another. Equations
        leave out what they imply as well, so that adding a net brings the defaults of one.
        """
        keys = self.model_dump(mode="json", exclude_defaults=True)
        if self.data.name == "file":
            del keys["data"]["name"]
        # A trajectory's document always has `epochs`, from which other defaults follow.
        for name, implied in implied_by(self.with_keys("train", epochs=self.train.epochs)).items():
            section, own = getattr(self, name), keys.setdefault(name, {})
            for key, default in implied.items():
                if (value := getattr(section, key)) != default:
                    own.setdefault(key, value.name if isinstance(value, ScheduleConfig) else value)
                elif self.model.kind == "equations":
                    own.pop(key, None)
        for name, given in (parameters := keys.get("model", {}).get("parameters", {})).items():
            parameters[name] = given if len(given) > 1 else given["start"]
        return dump({name: keys[name] for name, _ in self if keys.get(name) not in (None, {})})

    def with_keys(self, section: str, **keys: object) -> Self:
        """A copy with these keys of one section changed, and not checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})


def json_schema() -> Schema:
    """The schema has the short forms of keys, but no other spellings, and no rules between keys."""
    generated = Config.model_json_schema()
    schema = _written_out(generated, generated.pop("$defs"))
    keys = {name: part.get("properties", {}) for name, part in schema["properties"].items()}
    data = schema["properties"]["data"]
    data["anyOf"] = [{"required": data.pop("required")}, {"required": ["path"]}]
    for key, kind in (
        (keys["data"]["name"], "dataset"),
        (keys["model"]["kind"], "model"),
        (keys["model"]["stem"], "stem"),
        (keys["model"]["field"], "field"),
        (keys["model"]["halting"], "halting"),
        (keys["loss"]["task"], "loss"),
    ):
        key["examples"] = list(BUILT_IN[kind])  # type: ignore[index]
    for name in ("targets", "features", "ignore", "categorical", "inputs"):
        keys["data"][name] |= {
            "type": ["array", "string", "integer"],
            "items": {"type": ["string", "integer"]},
        }
    parameters = keys["model"]["parameters"]
    parameters["additionalProperties"] = {
        "anyOf": [{"type": "number"}, parameters["additionalProperties"]]
    }
    of_loss = keys["loss"]["ponder_schedule"], keys["loss"]["work_schedule"]
    for schedule in (keys["optimizer"]["schedule"], *of_loss):
        whole = {key: schedule.pop(key) for key in ("type", "properties", "additionalProperties")}
        schedule["default"] = whole["properties"]["name"]["default"]
        schedule["anyOf"] = [{"enum": whole["properties"]["name"]["enum"]}, whole]
    return schema | {"title": "A haltode experiment"}


def _written_out(node: Any, parts: dict[str, Schema]) -> Any:
    """Inline each `$ref`, which OpenAPI would resolve wrongly, and drop pydantic's titles."""
    if isinstance(node, list):
        return [_written_out(value, parts) for value in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = parts[node["$ref"].rpartition("/")[2]] | node
    if "properties" in node:  # A section needs no default, since each of its keys has one.
        node = {key: value for key, value in node.items() if key != "default"}
    return {
        _KEYWORDS.get(key, key): _written_out(value, parts)
        for key, value in node.items()
        if key not in ("$ref", "title")
    }


_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
