"""The names in `eulerdb.__all__`: their docstrings, and the functions that need no collection."""

import ast
import dataclasses
import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psycopg
import pytest
from PIL import Image
from skimage import data

import eulerdb


def iter_public_callables():
    for name in eulerdb.__all__:
        value = getattr(eulerdb, name)
        if callable(value):
            yield name, value
        if inspect.isclass(value):
            for attribute in vars(value):
                if attribute[0] != "_" and inspect.isroutine(method := getattr(value, attribute)):
                    yield f"{name}.{attribute}", method


def list_parameters(value):
    """For a class, return its fields: users do not construct the other classes."""
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if inspect.isclass(value):
        return getattr(value, "_fields", ())
    return inspect.signature(value).parameters


def assert_documented(docstring, parameters):
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n)+)", docstring, re.MULTILINE)
    entries = re.findall(r"^    \**(\w+(?:, \w+)*): \S", "".join(sections), re.MULTILINE)
    assert set(parameters) - {"self"} <= set(", ".join(entries).split(", "))
    examples = doctest.DocTestParser().get_examples(docstring.partition("\nExample:\n")[2])
    assert examples
    for example in examples:
        ast.parse(example.source)


def test_public_callables_document_their_parameters_and_have_an_example(subtests):
    for name, value in iter_public_callables():
        with subtests.test(name):
            assert_documented(inspect.cleandoc(value.__doc__ or ""), list_parameters(value))


def test_dinov2_is_documented():
    """The source is parsed, because importing it needs PyTorch."""
    module = ast.parse(Path(eulerdb.__file__).with_name("dinov2.py").read_text())
    (definition,) = (node for node in module.body if isinstance(node, ast.ClassDef))
    (constructor,) = (node for node in definition.body if getattr(node, "name", "") == "__init__")
    assert_documented(ast.get_docstring(definition), [arg.arg for arg in constructor.args.args])


@pytest.mark.parametrize(
    ("statement", "forbidden_modules"),
    [
        ("eulerdb.cli.app(['--help'], standalone_mode=False)", {"numpy", "numba", "psycopg"}),
        ("eulerdb.prestart_server('postgresql://').__enter__()", {"numpy", "numba", "sqlalchemy"}),
    ],
)
def test_start_up_defers_slow_imports(statement, forbidden_modules):
    script = f"import sys, eulerdb.cli; {statement}; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not forbidden_modules & set(output.splitlines()[-1].split())


def test_image_functions_agree_with_stored_values(db, collection_name):
    image, photos = Image.fromarray(data.coffee()), db.collection(collection_name)
    key = photos.add(image)
    stored_vectors, features = photos.get(key).vectors, eulerdb.extract_features(image)
    assert tuple(features) == eulerdb.BUILT_IN_FEATURES
    frames, codes = features.pop("sift")
    assert sorted(map(bytes, codes)) == sorted(map(bytes, stored_vectors["sift"][:, :16]))
    assert frames.max(axis=0)[[0, 1, 3]] == pytest.approx([*image.size, 360], rel=0.05)
    for name, vector in features.items():
        np.testing.assert_array_equal(vector, stored_vectors[name])
    planes = eulerdb.compute_bit_planes(image)
    assert [plane.euler_number for plane in planes] == stored_vectors["euler"].tolist()
    assert eulerdb.create_thumbnail(image) == photos.thumbnail(key)
    assert list(eulerdb.extract_features(image, "colour")) == ["colour"]
    for invalid_feature in ("color", eulerdb.Vector("v", 2)):
        with pytest.raises(eulerdb.InputError):
            eulerdb.extract_features(image, [invalid_feature])


def test_resolve_key_prefers_a_stored_key_to_its_path(db, collection_name, tmp_path, monkeypatch):
    points = db.collection(collection_name, [eulerdb.Vector("v", 1)])
    points.add_vectors(["a", tmp_path / "a", tmp_path / "b"], np.zeros((3, 1)))
    monkeypatch.chdir(tmp_path)
    assert [points.resolve_key(key) for key in "abc"] == ["a", str(tmp_path / "b"), "c"]


def test_started_server_runs_until_stopped_by_the_same_process(tmp_path):
    url = eulerdb.start_server(tmp_path)
    try:
        with psycopg.connect(url) as connection:
            assert connection.execute("SELECT count(*) FROM eulerdb.items").fetchone() == (0,)
    finally:
        assert eulerdb.stop_server(tmp_path)
    with pytest.raises(eulerdb.InputError, match="needs a directory"):
        eulerdb.start_server(url)
