"""Records whose annotations say how flags, manifests and tables spell their fields, and what each may hold."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, NamedTuple, Self, dataclass_transform

import torch

from aiter_lite.core import arguments, names

Names = Mapping[str, str]  # what the caller calls each field or argument, where that is not its own name


class Option(NamedTuple):
    """Marks a field that people set, as in `Annotated[int, Option("routed experts", most=65536)]`."""

    help: str = ""
    name: str = ""  # of the flag, and in files. The default is the field's
    least: int = 1  # of an int
    most: int = 2**31 - 1  # of an int; or 1, for a float that is a share
    choices: tuple[str, ...] = ()  # all that a str may be, or the words that may stand for a dtype
    always: bool = False  # written even where it has its default
    sweep: tuple[object, ...] = ()  # what `prebuild` takes if the flag is left out


class Field(NamedTuple):
    name: str
    types: tuple[object, ...]  # the members of its annotation, with its marks
    default: object
    option: Option | None

    @property
    def kind(self) -> type | None:
        """Of a field that can be an option."""
        return next((kind for kind in (torch.dtype, bool, int, float, str) if kind in self.types), None)

    def parse(self, name: str, value: object) -> Any:
        """From any usual spelling. `name` is the one to blame."""
        if torch.dtype in self.types:
            word = names.dtype_word(name, value, (self.option or Option()).choices)
            return names.DTYPES.get(word, word)
        if bool in self.types:
            return names.switch(name, value)
        return names.word(value) if isinstance(value, str) else value

    def checked(self, name: str, value: Any) -> Any:
        """Values go into C++, so each is a number or one of a few words."""
        option = self.option or Option()
        if bool in self.types:
            return arguments.flag(name, value)
        if int in self.types:
            return arguments.integer(name, value, option.least, option.most)
        if self.kind is not torch.dtype:
            return arguments.one_of(name, value, option.choices) if self.kind is str else arguments.finite(name, value)
        if value not in (*arguments.FLOAT_DTYPES, *option.choices, self.default):
            raise TypeError(f"{name} must have dtype {arguments.either(arguments.FLOAT_DTYPES)}, got {value}")
        return value


@dataclass_transform(frozen_default=True)
class Record:
    """A subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    @classmethod
    @functools.cache
    def fields(cls) -> dict[str, Field]:
        hints, found = typing.get_type_hints(cls, include_extras=True), {}
        for field in dataclasses.fields(typing.cast(Any, cls)):
            types = _members(hints[field.name])
            option = next((each for each in types if isinstance(each, Option)), None)
            found[field.name] = Field(field.name, types, field.default, option)
        return found

    @classmethod
    @functools.cache
    def option_fields(cls) -> dict[str, Field]:
        """By the names of their flags."""
        return {field.option.name or name: field for name, field in cls.fields().items() if field.option}

    @classmethod
    def spelt(cls, spell: Callable[[str], str]) -> Names:
        """What errors call each option, such as its flag."""
        return {field.name: spell(name) for name, field in cls.option_fields().items()}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From options by their names, and other fields by theirs."""
        fields = cls.fields() | cls.option_fields()
        return cls(**{fields[name].name: value for name, value in values.items()})

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def checked(self, names: Names) -> Self:
        """In its one normal form. Raises TypeError or ValueError for the first option that cannot be."""
        fields = self.option_fields().values()
        return self.replace(**{f.name: f.checked(names.get(f.name, f.name), getattr(self, f.name)) for f in fields})

    def options(self) -> dict[str, Any]:
        """Without those at their defaults, so that a new field outdates no file."""
        given = {name: (field, getattr(self, field.name)) for name, field in self.option_fields().items()}
        return {
            name: names.SHORT_NAMES.get(value, value)
            for name, (field, value) in given.items()
            if value != field.default or (field.option and field.option.always)
        }


def _members(hint: object) -> tuple[object, ...]:
    if typing.get_origin(hint) in (Annotated, typing.Union, UnionType):
        return tuple(member for part in typing.get_args(hint) for member in _members(part))
    return (hint,)


Dtype = Annotated[torch.dtype, Option("fp32, fp16 or bf16")]
