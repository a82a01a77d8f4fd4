"""Dataclasses of settings, whose fields carry a description and their allowed values."""

import difflib
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypeVar

from xfeat_ros.utils.errors import InputError

Value = TypeVar("Value", bool, int, float, str)
SettingsT = TypeVar("SettingsT", bound="Settings")
ACCEPTED_TYPES = {
    bool: (bool, "true or false"),
    int: (Integral, "an integer"),
    float: (Real, "a number"),
    str: (str, "a string"),
}


def setting(
    default: Value, description: str, limits: tuple[float, float] | None = None, choices: tuple[str, ...] = ()
) -> Value:
    """Return a dataclass field with `default`, and with `description`, `limits` and `choices` as its metadata."""
    return field(default=default, metadata={"description": description, "limits": limits, "choices": choices})


@dataclass(frozen=True)
class Settings:
    """A base class for dataclasses of `setting` fields, which are validated and converted on construction."""

    def __post_init__(self) -> None:
        for setting_field in fields(self):
            value = getattr(self, setting_field.name)
            limits = setting_field.metadata["limits"]
            choices = setting_field.metadata["choices"]
            value_type: Any = type(setting_field.default)
            if isinstance(value, bool) and "true" in choices:  # YAML reads these two choices as booleans.
                value = str(value).lower()
            accepted_type, type_description = ACCEPTED_TYPES[value_type]
            if not isinstance(value, accepted_type) or isinstance(value, bool) != (value_type is bool):
                raise InputError(f"{setting_field.name} must be {type_description}, not {value!r}")
            if limits and not limits[0] <= value <= limits[1]:
                raise InputError(f"{setting_field.name} must be from {limits[0]} to {limits[1]}, not {value}")
            if choices and value not in choices:
                raise InputError(f"{setting_field.name} must be {' or '.join(choices)}, not {value!r}")
            object.__setattr__(self, setting_field.name, value_type(value))

    @classmethod
    def from_mapping(cls: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
        """Return an instance built from `values`. Raise `InputError` for an unknown key or an invalid value."""
        names = [setting_field.name for setting_field in fields(cls)]
        for name in values:
            if name not in names:
                suggestions = difflib.get_close_matches(str(name), names, 1)
                raise InputError(
                    f"there is no setting {name!r}" + (f"; did you mean {suggestions[0]}?" if suggestions else "")
                )
        return cls(**values)


def format_allowed_values(setting_field: Field[Any]) -> str:
    """Return the range or the choices of `setting_field` as text; empty if it has neither."""
    limits = setting_field.metadata["limits"]
    return f"{limits[0]} to {limits[1]}" if limits else ", ".join(setting_field.metadata["choices"])
