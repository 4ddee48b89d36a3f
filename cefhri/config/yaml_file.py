"""Reading a YAML file into a pydantic model, with errors that name the file, the key and the fix."""

import difflib
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError, ValidationInfo
from pydantic_core import ErrorDetails

from edge_models.errors import ConfigError

MAX_FILE_BYTES = 256 * 1024
MAX_NESTING_DEPTH = 20
_MAX_QUOTED_LENGTH = 40
_NULLS = ("~", "null", "Null", "NULL")
# Replacements for the pydantic messages that name Python types, by pydantic's error type.
_RULES_BY_ERROR_TYPE = {
    "missing": "must be given",
    "dict_type": "must be a set of `name: value` lines",
    "model_type": "must be a set of `key: value` lines",
    "tuple_type": "must be a list of `- item` lines",
}

_ModelT = TypeVar("_ModelT", bound=BaseModel)


class _StringLoader(yaml.BaseLoader):
    """A loader that keeps every scalar as a string, so that an action named `no` or `01` is not converted."""

    def fetch_more_tokens(self) -> None:
        """Scan the next tokens, unless the document is nested deeper than `MAX_NESTING_DEPTH`."""
        if self.flow_level + len(self.indents) > MAX_NESTING_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"it is nested over {MAX_NESTING_DEPTH} deep", problem_mark=self.get_mark()
            )
        super().fetch_more_tokens()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Construct a dict, rejecting duplicate keys. A blank value is omitted, and `null` is None."""
        seen_keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen_keys.add(key.value)
        # A key with no value, or with all of its lines commented out, keeps its default.
        node.value = [(key, value) for key, value in node.value if _get_plain_text(value) != ""]
        mapping = super().construct_mapping(node, deep)
        return mapping | {key.value: None for key, value in node.value if _get_plain_text(value) in _NULLS}


def _get_plain_text(node: yaml.Node) -> str | None:
    """Return the text of `node` if it is an unquoted scalar, and otherwise None."""
    return node.value if isinstance(node, yaml.ScalarNode) and node.style is None else None


def read_yaml(path: Path) -> Any:
    """Parse the config file at `path` into dicts, lists, strings and None.

    Raises:
        ConfigError: The file is missing, empty, larger than `MAX_FILE_BYTES`, or not valid YAML.
    """
    if not path.is_file():
        raise ConfigError(f"There is no config file at {path}.", hint="Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(
            f"{path} is over {MAX_FILE_BYTES // 1024} KB, too large for a config.", hint="Check the path."
        )
    try:
        settings = yaml.load(path.read_bytes(), _StringLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"{path}, line {line_number}: {error.problem}.", hint="Fix the YAML at that line."
        ) from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not UTF-8 text.", hint="Save it as UTF-8.") from error
    if settings is None:
        raise ConfigError(
            f"{path} has no settings.", hint="Restore it, or give no config to use the defaults."
        )
    return settings


def validate_settings(
    model_type: type[_ModelT], settings: Any, origin: str, base_directory: Path | None = None
) -> _ModelT:
    """Validate `settings` as an instance of `model_type`.

    Args:
        model_type: The pydantic model to construct.
        settings: The raw values, as nested dicts and lists.
        origin: The prefix of an error message, such as the file's path.
        base_directory: Where relative paths start. None is the working directory.

    Raises:
        ConfigError: A setting is unknown or invalid. Only one is reported.
    """
    try:
        return model_type.model_validate(_omit_invalid_nulls(model_type, settings), context=base_directory)
    except ValidationError as error:
        # An unknown key is reported first, because a misspelt key also causes a "missing" error.
        for details in error.errors():
            if details["type"] == "extra_forbidden":
                raise _create_unknown_key_error(model_type, details["loc"], origin) from error
        raise _create_invalid_value_error(error.errors()[0], origin) from error


def expand_home_directory(path: Path) -> Path:
    """Expand a leading `~`, which no shell does in a config file or a launch argument.

    Raises:
        ConfigError: `path` starts with `~user`, and that user has no home directory.
    """
    try:
        return path.expanduser()
    except RuntimeError as error:
        raise ConfigError(
            f"{path} names a home directory that does not exist.", hint="Write ~/ for your own."
        ) from error


def resolve_checkpoint_source(source: str, info: ValidationInfo) -> str:
    """Return the absolute path of a local checkpoint, or a Hugging Face name unchanged."""
    return str(resolve_config_path(Path(source), info)) if source.startswith(("/", ".", "~")) else source


def resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    """Make `path` absolute inside a validator, relative to the `base_directory` of `validate_settings`.

    That is the config file's directory, so all processes agree whatever their working directory.
    """
    return Path(info.context or ".", expand_home_directory(path)).resolve()


def _omit_invalid_nulls(model_type: Any, settings: Any) -> Any:
    """Return `settings` without None for the fields that cannot be None, so they keep their defaults."""
    fields = getattr(model_type, "model_fields", None)
    if fields is None or not isinstance(settings, dict):
        return settings
    # An unknown key stays, so that it is reported.
    annotations = {key: fields[key].annotation if key in fields else Any | None for key in settings}
    return {
        key: _omit_invalid_nulls(annotations[key], value)
        for key, value in settings.items()
        if value is not None or type(None) in typing.get_args(annotations[key])
    }


def _create_unknown_key_error(
    model_type: type[BaseModel], location: Sequence[int | str], origin: str
) -> ConfigError:
    """Create the error for the unknown key at `location`, with the most similar valid key as its hint."""
    valid_keys = _list_valid_keys(model_type, location[:-1])
    matches = difflib.get_close_matches(str(location[-1]).lower(), valid_keys, n=1)
    hint = f"Did you mean `{matches[0]}`?" if matches else f"Use one of: {', '.join(valid_keys)}."
    return ConfigError(f"{origin}: `{_format_location(location)}` is not a setting.", hint=hint)


def _create_invalid_value_error(details: ErrorDetails, origin: str) -> ConfigError:
    """Create the error for an invalid value, naming its key, the violated rule and the value."""
    if details["type"] == "value_error":
        rule = str(details["ctx"]["error"])
    else:
        # Pydantic's messages start with their subject, as in "Input should be ...".
        rule = _RULES_BY_ERROR_TYPE.get(details["type"], details["msg"].split(" ", 1)[-1])
    key = _format_location(details["loc"])
    subject = f"`{key}`" if key else "the file"
    value = details["input"]
    value_clause = f", not {value[:_MAX_QUOTED_LENGTH]!r}" if isinstance(value, str) else ""
    return ConfigError(f"{origin}: {subject} {rule}{value_clause}.")


def _format_location(location: Sequence[int | str]) -> str:
    """Format a pydantic error location as a dotted key, with list indices counted from 1."""
    return ".".join(str(part + 1) if isinstance(part, int) else part for part in location)


def _list_valid_keys(model_type: Any, location: Sequence[int | str]) -> list[str]:
    """Return the field names of the model that is nested at `location` in `model_type`."""
    for part in location:
        if isinstance(part, int):
            model_type = typing.get_args(model_type)[0]
        else:
            model_type = model_type.model_fields[part].annotation
    return list(model_type.model_fields)
