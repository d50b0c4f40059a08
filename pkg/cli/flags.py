"""A command is a dataclass, and each of its fields is a flag."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

if TYPE_CHECKING:
    from .display import Answer
    from .invocation import Invocation

Role = Literal["input", "output"]


def flag(
    metavar: str,
    text: str,
    parse: Callable[[str], Any] = str,
    *,
    default: Any = None,
    role: Role | None = None,
    makes: Callable[[Any], object] | None = None,
    **argument: Any,
) -> Any:
    """A flag that takes a value.

    Parameters
    ----------
    default
        As it would be typed.
    role
        Whether it names a file that is read or one that is written. Both are checked before work.
    makes
        For ``reduce``: from the command, the class of the reducer that this flag asks for.
    **argument
        More for argparse's ``add_argument``. ``names`` are the spellings, if the field's name
        does not tell them.
    """
    argument["default"] = default
    if default is not None:
        text, default = f"{text} (default: {default})", parse(str(default))
    argument |= {"metavar": metavar, "help": text, "type": parse}
    metadata = {"arguments": [argument], "role": role, "makes": makes}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def switch(text: str, *, makes: Callable[[Any], object] | None = None, **argument: Any) -> Any:
    """A flag that takes no value."""
    argument |= {"help": text, "action": "store_true"}
    return dataclasses.field(default=False, metadata={"arguments": [argument], "makes": makes})


def in_order(*flags: tuple[str, str, str, Callable[[str], Any]]) -> Any:
    """Flags that share a list of ``(flag, value)``. Each is its name, then as for `flag`."""

    def argument(name: str, metavar: str, text: str, parse: Callable[[str], Any]) -> object:
        spelling = {"names": [name], "metavar": metavar, "help": text}
        return spelling | {"action": "append", "type": lambda word: (name, parse(word))}

    return dataclasses.field(default=None, metadata={"arguments": [argument(*f) for f in flags]})


def spelt(name: str) -> str:
    """The flag of a field."""
    return f"--{name.replace('_', '-')}"


@dataclasses.dataclass(frozen=True)
class Command:
    """What all commands share. A command's docstring is its summary in the help.

    A class's flags are listed under its `heading`, and its ``__post_init__`` refuses those that
    make no sense together.
    """

    heading: ClassVar[str] = "output"
    examples: ClassVar[tuple[str, ...]]

    json: bool = switch("print one JSON document instead of text")
    log_file: str | None = flag("FILE", "append log records, warnings and tracebacks here")
    verbose: bool = switch(
        "show log records, and the traceback of an error", names=["-v", "--verbose"]
    )

    def __post_init__(self) -> None:
        pass

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Command").lower()

    def run(self, call: Invocation) -> Answer | None:
        """Do the work. The MPI ranks other than 0 have no answer."""
        raise NotImplementedError

    def with_default_names(self) -> Self:
        """The command with a name for each output that is wanted, but was given none."""
        return self

    def files(self, role: Role) -> list[tuple[str, str]]:
        """The flag and the path of each file that is read, or of each that is written."""
        found = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata.get("role") == role and value is not None:
                paths = [value] if isinstance(value, str) else value
                found += [(spelt(field.name), path) for path in paths]
        return found

    def forces(self) -> bool:
        """Whether files that exist may be replaced."""
        return False

    def script_path(self) -> str | None:
        """The user's Python file, whose lines an error names."""
        return None
