"""A job with every setting decided."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from pydantic import PrivateAttr

from slotgraph.jobs.settings.schema import PLACEMENT_KEYS, SECTIONS, Settings
from slotgraph.jobs.settings.values import AUTO, STRONG
from slotgraph.jobs.source import Source

MOST_EPOCHS = 100  # where validation says when to stop
# What a later command may change and still resume. An interrupted pass checks its own files.
CHANGEABLE = {"out", "train", "valid", "epochs", "patience", "refit", "threads", "max_bad_lines"}
CHANGEABLE |= {
    "checkpoint_every",
    "checkpoint_seconds",
    "keep_checkpoints",
    "tensorboard",
    "mlflow",
    *PLACEMENT_KEYS,
}
# These name the user's files, commands and raw values, so a model does not carry them.
_PRIVATE = {"out", "train", "valid", "init_from", "table_dir", "pipe_command", "join", "pretrained"}
_PRIVATE |= {"features", "overrides", "label", "format"}


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each option of a section a key of its own, as in `model.dim`. A model loses its file's path."""
    found = {key: value for key, value in values.items() if not (key in SECTIONS and value)}
    for key in values.keys() - found.keys():
        found |= {f"{key}.{option}": value for option, value in values[key].items()}
    if "model.name" in found:
        found["model.name"] = found["model.name"].rpartition(":")[2]
    return dict(sorted(found.items()))


def changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values with these changes, whose keys may be dotted."""
    found = dict(values)
    for key, value in changes.items():
        section, dot, option = key.partition(".")
        found[section] = found.get(section, {}) | {option: value} if dot else value
    return found


def shown(key: str, value: Any) -> str:
    """A command may hold secrets, so it is never printed."""
    return "a command" if key == "pipe_command" and value else repr(value)


class Plan(Settings):
    """Every setting of a run, with those that the user had `given` and the `reasons` for those we chose."""

    _given: dict[str, Any] = PrivateAttr(default_factory=dict)
    _reasons: dict[str, str] = PrivateAttr(default_factory=dict)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        plan = cls.of(document["values"])
        plan._given, plan._reasons = document["given"], document["reasons"]
        return plan

    def to_json(self) -> dict[str, Any]:
        return {"values": self.written, "given": self._given, "reasons": self._reasons}

    def deriving(self, changes: Mapping[str, Any], reason: str | None = None) -> Self:
        """Returns another plan, with these changes. Without a reason, they are the user's."""
        reasons = {key: each for key, each in self._reasons.items() if key not in changes}
        reasons |= dict.fromkeys(changes, reason) if reason else {}
        return self.from_json(self.to_json() | {"values": changed(self.written, changes), "reasons": reasons})

    @property
    def source(self) -> Source:
        """Unless the user named a format, each set of files shows its own."""
        source = super().source
        return replace(source, reading=source.reading | {"format": self._given.get("format")})

    @property
    def reasons(self) -> dict[str, str]:
        return dict(self._reasons)

    @property
    def given_keys(self) -> set[str]:
        """The keys that the user gave a value, with those of their sections' options."""
        return {*self._given, *flattened(self._given)} - self._reasons.keys()

    @property
    def chosen(self) -> dict[str, Any]:
        """The values that the user left open, by their keys."""
        values = self.written | flattened(self.written)
        return {key: values[key] for key in self._reasons}

    def explained(self) -> dict[str, list[Any]]:
        """Returns the value and the reason for each key that was given or chosen, but for private ones."""
        values = flattened(self.written)
        every = {key: [values.get(key) or given, "given"] for key, given in flattened(self._given).items()}
        every |= {key: [value, self._reasons[key]] for key, value in self.chosen.items()}
        return {key: each for key, each in every.items() if key.partition(".")[0] not in _PRIVATE}

    def differences(self, settings: Settings) -> list[str]:
        """Describes where the settings ask for another run. They may repeat its command, or its plan."""
        defaults = {key: each.default for key, each in Settings.model_fields.items()}
        now, then, values = (
            flattened({key: value for key, value in each.items() if key not in CHANGEABLE})
            for each in (settings.written, self._given, self.model_dump(mode="json"))
        )
        lines = []
        for key, value in now.items():
            before = then.get(key, values.get(key))
            # A plan has emptied the keys for inference, so only a job that lists features may do the same.
            is_planned = value == values.get(key) and bool(value or settings.features)
            if not (value == before or is_planned or (value in (AUTO, STRONG) and key in self._reasons)):
                lines.append(f"{key} was {shown(key, before)}, and is {shown(key, value)}")
        taken_in = {key for key in then if settings.features and values.get(key) is None}
        return lines + [
            f"{key} was {shown(key, value)}, and is not given"
            for key, value in then.items()
            if key not in now.keys() | taken_in and value != defaults.get(key)
        ]
