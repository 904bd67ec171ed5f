"""Every public callable has real types, a complete docstring and an example."""

import importlib
import inspect
import re
import typing

import pytest

import costheta as ct

# Their attributes are documented, but only the library constructs them.
RESULT_TYPES = {"Calibration", "Explanation", "Hits", "Matches", "Vocabulary"}
# These raise nothing themselves.
INFALLIBLE = {
    "Calibration.to_frame",
    "Collection.info",
    "Collection.to_frame",
    "FaceModel",
    "FieldPlan",
    "Files",
    "LinkagePlan",
    "Matches.to_frame",
    "Matches.to_sparse",
    "Recommender.info",
    "sklearn.NeighborsTransformer",
    "thread_count",
}


def iter_public_objects():
    yield from ((name, getattr(ct, name)) for name in ct.__all__)
    for module_name, dependency in (("plot", "matplotlib"), ("sklearn", "sklearn")):
        if importlib.util.find_spec(dependency):
            module = importlib.import_module(f"costheta.{module_name}")
            for name, value in vars(module).items():
                if getattr(value, "__module__", None) == module.__name__ and name[0] != "_":
                    yield f"{module_name}.{name}", value


def iter_public_callables():
    for name, value in iter_public_objects():
        if inspect.isclass(value) and issubclass(value, BaseException):
            continue
        if name not in RESULT_TYPES and (inspect.isclass(value) or inspect.isfunction(value)):
            yield name, value
        for member_name in vars(value) if inspect.isclass(value) else ():
            member = getattr(value, member_name)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            if is_method and member_name[0] != "_" and member.__module__.startswith("costheta"):
                yield f"{name}.{member_name}", member


PUBLIC_CALLABLES = dict(iter_public_callables())


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_docstring_has_every_section(name):
    function = PUBLIC_CALLABLES[name]
    docstring, signature = inspect.getdoc(function), inspect.signature(function)
    documented_names = re.findall(r"^    \*{0,2}(\w+):", docstring, re.MULTILINE)
    assert set(signature.parameters) - {"self"} <= set(documented_names)
    returns_value = not inspect.isclass(function) and signature.return_annotation is not None
    assert "\nReturns:" in docstring or "\nYields:" in docstring or not returns_value
    assert "\nRaises:" in docstring or name in INFALLIBLE
    assert "\n    >>> " in docstring.partition("\nExamples:")[2]


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_signature_has_no_bare_any(name):
    function = PUBLIC_CALLABLES[name]
    signature = inspect.signature(function)
    annotations = [
        parameter.annotation
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    if not inspect.isclass(function):
        annotations.append(signature.return_annotation)
    assert typing.Any not in annotations
    assert inspect.Signature.empty not in annotations
