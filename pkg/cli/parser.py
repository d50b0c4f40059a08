"""From the words on the command line to a command."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import inspect
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from .._version import VERSION
from ..functors.errors import near_matches
from .commands import azimuthal, bench, credentials, dark, demo, hits, info, reduce, run, scan
from .errors import UsageError
from .flags import Command, spelt

COMMANDS: dict[str, type[Command]] = {
    "info": info.Info,
    "reduce": reduce.Reduce,
    "dark": dark.Dark,
    "hits": hits.Hits,
    "azimuthal": azimuthal.AzimuthalCommand,
    "scan": scan.Scan,
    "run": run.RunCommand,
    "bench": bench.BenchCommand,
    "demo": demo.Demo,
    "credentials": credentials.Credentials,
}
_EXAMPLES = [
    "demo",
    "info r0042",
    "reduce r0042 --mean --by cellId -o mean.h5 --plot",
    "hits r0042 --constants dark.h5 --plot",
    "hits --help",
]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        options |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See '{self.prog} --help'.")


def parse(words: Sequence[str]) -> Command:
    if words and words[0] not in COMMANDS and not words[0].startswith("-"):
        raise UsageError(f"There is no command {words[0]!r}. {near_matches(words[0], COMMANDS)}")
    parser = _Parser(
        prog="trainmap",
        description="Parallel map-reduce over X-ray detector data.",
        epilog=_examples(_EXAMPLES),
    )
    parser.add_argument("--version", action="version", version=f"trainmap {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    spellings = {}
    for name, kind in COMMANDS.items():
        summary = str(kind.__doc__)
        own = commands.add_parser(
            name,
            help=summary,
            description=textwrap.fill(summary, 78),
            epilog=_examples(f"{name} {example}".strip() for example in kind.examples),
        )
        spellings[name] = _add_flags(own, kind)
    namespace, unknown = parser.parse_known_args(words)
    given = vars(namespace)
    name = given.pop("command")
    if unknown:
        raise UsageError(_not_understood(name, unknown, spellings[name]))
    return COMMANDS[name](**given).with_default_names()


def _examples(lines: Iterable[str]) -> str:
    return "examples:\n" + "\n".join(f"  trainmap {line}" for line in lines)


def _add_flags(parser: argparse.ArgumentParser, kind: type[Command]) -> list[str]:
    """Add each flag under the heading of the class that declares it, and give all spellings."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    groups = {"input": parser.add_argument_group("input")}
    spellings, operands = [], []
    for part in (each for each in kind.__mro__ if issubclass(each, Command)):
        for name in [each for each in inspect.get_annotations(part) if each in fields]:
            if part.heading not in groups:
                groups[part.heading] = parser.add_argument_group(part.heading)
            for argument in map(dict, fields.pop(name).metadata["arguments"]):
                names = argument.pop("names", [spelt(name)])
                groups[part.heading].add_argument(*names, dest=name, **argument)
                spellings += names
                if not names:
                    operands.append(argument["metavar"] + "..." * ("nargs" in argument))
    parser.usage = " ".join([parser.prog, *operands, "[options]"])
    return spellings


def _not_understood(command: str, unknown: list[str], spellings: list[str]) -> str:
    word = next((word for word in unknown if word.startswith("-")), None)
    if word is None:
        return f"{unknown[0]} belongs to no option. Give all paths together, before the options."
    word = word.partition("=")[0]
    bare = {spelling.lstrip("-"): spelling for spelling in spellings}
    typed = word.lstrip("-").lower()
    close = [name for name in bare if len(typed) > 2 and name.startswith(typed)]
    close = close or difflib.get_close_matches(typed, bare, n=2, cutoff=0.7)
    advice = f"See 'trainmap {command} --help'."
    if close:
        advice = f"Did you mean {' or '.join(bare[name] for name in close)}?"
    return f"{command} has no option {word}. {advice}"
