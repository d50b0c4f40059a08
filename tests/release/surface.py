"""The public names, signatures and flags as plain data, and what would break a program of them."""

import argparse
import dataclasses
import enum
import importlib.metadata
import inspect
import json
import typing
from unittest import mock

import numpy as np

import trainmap as tm
from trainmap import kernels, testing

MODULES = {"tm": tm, "kernels": kernels, "testing": testing}
SPECIAL = ("__call__", "__len__", "__iter__", "__getitem__", "__enter__", "__exit__")
REQUIRED = "required"
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")

# docs/api.md gives these no signature, since users do not build them.
NOT_BUILT = ("Functor", "Stream", "Plan", "Truth")


def parameters(function):
    """Each parameter's name, kind and default."""
    return [
        [each.name, each.kind.name, REQUIRED if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def signature_breaks(old, new):
    """The ways in which a call that suits `old` may fail or mean something else with `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    kinds = {kind for _, kind, _ in new}
    known = {name for name, _, _ in old}
    breaks = []
    for place, (name, kind, default) in enumerate(old):
        if kind == "VAR_KEYWORD":
            continue  # It may be spelled out. `PASSED_ON` lists what it must still take.
        if kind == "VAR_POSITIONAL":
            if kind not in kinds or new[place][1] != kind:
                breaks.append(f"*{name} is gone or has moved")
            continue
        if kind == "POSITIONAL_ONLY" and place < len(new):
            name = new[place][0]  # No caller can have used its name.
            known.add(name)
        if name not in now:
            breaks.append(f"{name} is gone")
            continue
        new_place, new_kind, new_default = now[name]
        if kind in BY_POSITION and (new_kind not in BY_POSITION or new_place != place):
            breaks.append(f"{name} is no longer argument {place + 1}")
        if kind in BY_KEYWORD and new_kind not in BY_KEYWORD:
            breaks.append(f"{name} is no longer a keyword")
        if default not in (REQUIRED, new_default):
            breaks.append(f"the default of {name} changed from {default} to {new_default}")
    for name, kind, default in new:
        if name not in known and default == REQUIRED and not kind.startswith("VAR_"):
            breaks.append(f"{name} is new and required")
    return breaks


_RUNNING = "workers backend progress on_error timeout retries seed"
_REDUCING = f"{_RUNNING} memory checkpoint checkpoint_every version"
_MASKS = "field mask mask_bits"
_STEPS = "Azimuthal CentreOfMass CommonMode Correct Digitizer LitPixels Photons RoiSums"
# The keywords that the release took through ``**options`` and ``**masks``.
PASSED_ON = {
    **{f"tm.{name}": _REDUCING for name in ("reduce", "plan", "watch")},
    **{f"kernels.{name}": _REDUCING for name in ("darks", "find_hits", "integrate", "scan")},
    **{f"kernels.{name}": _MASKS for name in (*_STEPS.split(), "Mask", "photon_list")},
    "kernels.xpcs": _REDUCING,
}


def members(kind):
    """A class's public methods with their parameters, and its attributes with None."""
    found = {}
    names = {name for name in dir(kind) if not name.startswith("_") or name in SPECIAL}
    for name in sorted(names):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        if _is_ours(owner) and not _is_internal(kind, name):
            value = getattr(kind, name)
            found[name] = parameters(value) if callable(value) else None
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
        found |= {name: None for name in fields if not name.startswith("_")}
    return found


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "trainmap"


def _is_internal(kind, name):
    """Some built-in classes have helpers with plain names, which no document mentions."""
    for base in (tm.Step, tm.Reducer):
        if issubclass(kind, base) and kind is not base:
            return name == "__call__" or not hasattr(base, name)
    return name in ("labels", "decodes")


def describe(value):
    if typing.is_typeddict(value):
        return {"values": dict.fromkeys(value.__annotations__)}
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    if issubclass(value, enum.Enum):
        return {"values": {name: int(member) for name, member in value.__members__.items()}}
    public = [getattr(module, name) for module in MODULES.values() for name in module.__all__]
    bases = [b for b in value.__mro__[1:-1] if b in public or not _is_ours(b)]
    about = {"bases": [base.__name__ for base in bases], "members": members(value)}
    if not issubclass(value, Exception) and value.__name__ not in NOT_BUILT:
        about["parameters"] = parameters(value)
    return about


def names():
    return {
        f"{prefix}.{name}": describe(getattr(module, name))
        for prefix, module in MODULES.items()
        for name in sorted(module.__all__)
    }


def hook_defaults():
    """What a subclass of Step or Reducer gets unless it says otherwise."""
    return {
        f"{kind.__name__}.{name}": repr(getattr(kind, name))
        for kind in (tm.Step, tm.Reducer)
        for name, signature in members(kind).items()
        if signature is None
    }


def attributes():
    """The documented attributes that objects get only when they are built."""
    found = {
        "Result": (tm.reduce({"n": tm.Count()}, [1], backend="serial"), "report"),
        "Reducer": (tm.Reducer(), "field by where weights"),
        "Rows": (tm.Rows(np.ones(1)), "array"),
        "Stream": (tm.trains([1]).stream(), "epoch"),
        "Chunk": (tm.Chunk(), "capacity"),
        "Constants": (
            kernels.Constants(np.ones((1, 1, 2))),
            "offset gain noise mask thresholds cells modules layout units report",
        ),
    }
    return sorted(
        f"{kind}.{name}"
        for kind, (value, names) in found.items()
        for name in names.split()
        if hasattr(value, name)
    )


class _ParserFound(BaseException):
    pass


def commands():
    """The flags and operands of each command, from the parser that the program itself uses."""

    def found(parser, *arguments, **keywords):
        raise _ParserFound(parser)

    [program] = importlib.metadata.entry_points(group="console_scripts", name="trainmap")
    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", found):
            program.load()(["--help"])
    except _ParserFound as error:
        [parser] = error.args
    [choice] = [action for action in parser._actions if isinstance(action.choices, dict)]
    return {"": _flags(parser, {})} | {
        name: _flags(each, _defaults(name)) for name, each in choice.choices.items()
    }


def _defaults(command):
    """Since 452db06, a command's dataclass holds the defaults, and its parser has none."""
    kind = getattr(importlib.import_module("trainmap.cli.parser"), "COMMANDS", {}).get(command)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    return {field.name: field.default for field in fields} | made


def _flags(parser, defaults):
    flags = {}
    operands = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for flag in action.option_strings or [f"operand {operands.index(action) + 1}"]:
            flags[flag] = {
                "values": action.nargs,
                "default": repr(defaults.get(action.dest, action.default)),
                "repeats": isinstance(action, argparse._AppendAction),
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    return flags


def _typed(default):
    """A default's repr as it would be typed, so that it is no matter whether it is parsed."""
    return default.removesuffix(".0").replace("', '", ",").strip("[']")


def flag_breaks(old, new):
    breaks = [f"{f} is new and required" for f in new.keys() - old.keys() if new[f]["required"]]
    for flag, before in old.items():
        if (now := new.get(flag)) is None:
            breaks.append(f"{flag} is gone")
            continue
        allowed = {
            "values": now["values"] == before["values"]
            or (before["values"], now["values"]) in [(None, "?"), ("+", "*")],
            "default": _typed(now["default"]) == _typed(before["default"]) or before["required"],
            "repeats": now["repeats"] >= before["repeats"],
            "required": now["required"] <= before["required"],
            "choices": not now["choices"] or set(before["choices"] or [None]) <= {*now["choices"]},
        }
        breaks += [f"{flag}: {k} was {before[k]}, is {now[k]}" for k in allowed if not allowed[k]]
    return breaks


def write(path):
    """One line for each name and each command, so that the file can be searched."""
    sections = {"names": names(), "hook defaults": hook_defaults(), "commands": commands()}
    sections["attributes"] = dict.fromkeys(attributes())
    texts = []
    for title, section in sections.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items()]
        texts.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    path.write_text("{\n" + ",\n".join(texts) + "\n}\n")
