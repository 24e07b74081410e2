"""The API server fills in a CRD's defaults, so a new one would reach an operator that does not know it."""

from pathlib import Path

from glowplug_operator.api import crd


def defaulted(schema, path=""):
    if "default" in schema:
        yield path
    for name, field in schema.get("properties", {}).items():
        yield from defaulted(field, f"{path}.{name}")
    if "items" in schema:
        yield from defaulted(schema["items"], f"{path}[]")


def test_only_the_fields_of_the_first_release_have_defaults():
    schema = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    released = Path(__file__).with_name("cec6b2f_crd_defaults.paths").read_text().split()
    assert sorted(defaulted(schema)) == released
