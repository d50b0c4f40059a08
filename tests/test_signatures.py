"""``help()`` shows every option of the public names, and a mistyped one gets the right name."""

import inspect
import re
import typing

import pytest

import trainmap as tm

# trainmap builds these itself, so users pass them no options.
NOT_BUILT_BY_HAND = {
    *("tm.About", "tm.Batch", "tm.Field", "tm.Functor", "tm.Plan", "tm.Report", "tm.Result"),
    *("tm.Step", "tm.Stream", "kernels.BadPixel", "testing.Truth"),
}
# These take any keyword, as in ``rename(old="new")``.
FREE_KEYWORDS = {"tm.Functor.rename", "tm.Stream.rename"}
# Sentences that leave the explaining to another function.
POINTER = re.compile(
    r"(^|\. +)(See|As for|As in|Otherwise as|The (other )?parameters are those of) `", re.MULTILINE
)


def methods_of(cls):
    """The methods that users call. Those of steps, reducers and groupings are the engine's."""
    if issubclass(cls, tm.Step | tm.Reducer | tm.Steps):
        return {}
    return {
        name: member
        for name, member in inspect.getmembers(cls, inspect.isroutine)
        if not name.startswith("_") and "trainmap." in str(getattr(member, "__module__", ""))
    }


def public_callables():
    found = {}
    for prefix, module in (("tm", tm), ("kernels", tm.kernels), ("testing", tm.testing)):
        for name in module.__all__:
            found[f"{prefix}.{name}"] = public = getattr(module, name)
            if inspect.isclass(public):
                found |= {f"{prefix}.{name}.{k}": v for k, v in methods_of(public).items()}
    # It leaves the check to the constructor, so it needs an object to run on.
    found["kernels.Constants.replace"] = tm.kernels.Constants([[[100, 200]]]).replace
    return {
        name: public
        for name, public in found.items()
        if name not in NOT_BUILT_BY_HAND
        and not typing.is_typeddict(public)
        and not (inspect.isclass(public) and issubclass(public, Exception))
    }


CALLABLES = public_callables()


def parameters_of(public):
    parameters = inspect.signature(public).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


def options_of(public):
    """The names of the parameters that have a default."""
    return [each.name for each in parameters_of(public) if each.default is not each.empty]


def passed_on_by(public):
    """The names in the TypedDict of ``**options: Unpack[...]``."""
    for parameter in parameters_of(public):
        if parameter.kind is parameter.VAR_KEYWORD:
            unpacked = eval(parameter.annotation, inspect.unwrap(public).__globals__)
            assert typing.get_origin(unpacked) is typing.Unpack
            return list(typing.get_args(unpacked)[0].__annotations__)
    return []


def test_every_parameter_has_a_type():
    untyped = [
        f"{name}: {parameter.name}"
        for name, public in CALLABLES.items()
        for parameter in parameters_of(public)
        if parameter.annotation is parameter.empty
    ]
    assert untyped == []


def test_every_option_is_described():
    undescribed = [
        f"{name}: {option}"
        for name, public in CALLABLES.items()
        for option in options_of(public)
        # In the list of parameters, or quoted in a sentence.
        if not re.search(rf"^(\w+, )*{option}(, \w+)*$|`{option}[`=]", inspect.getdoc(public), re.M)
    ]
    assert undescribed == []


def test_no_description_only_points_elsewhere():
    texts = {name: inspect.getdoc(public) for name, public in CALLABLES.items()}
    unindented = {name: re.sub(r"(?m)^ +", "", text) for name, text in texts.items()}
    assert [name for name, text in unindented.items() if POINTER.search(text)] == []


def test_a_mistyped_option_gets_the_right_name():
    unhelpful = []
    for name, public in CALLABLES.items():
        if name in FREE_KEYWORDS:
            continue
        for option in options_of(public) + passed_on_by(public):
            with pytest.raises(TypeError) as refusal:
                public(**{option + option[-1]: None})
            if f"Did you mean {option!r}" not in str(refusal.value):
                unhelpful.append(f"{name}: {option}")
    assert unhelpful == []


def test_a_warning_points_to_the_users_line():
    def fail_on_two(index, train_id, data):
        assert data != 2

    with pytest.warns(RuntimeWarning) as caught:
        tm.map(fail_on_two, [1, 2], backend="serial", on_error="skip")
    assert [warning.filename for warning in caught] == [__file__]
