"""The base class of a feature spec's parts."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, model_validator

from slotgraph.executor.data.formats.format import Format
from slotgraph.graph.errors import suggestion

AnyFormat: TypeAlias = Annotated[Format, PlainValidator(Format.of), PlainSerializer(Format.to_json)]


class Strict(BaseModel):
    """A part of the spec that refuses keys it doesn't know."""

    # Slots are often named by numbers, which YAML doesn't quote.
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"{key!r} is not an option{suggestion(str(key), cls.model_fields)}")
        return data

    def _refuse_set(self, options: list[str], because: str) -> None:
        for option in options:
            if getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"{option!r} has no effect {because}")
