"""Puts the wheel, the packaged chart and the built image in dist/, if they are all of one version."""

import argparse
import email
import hashlib
import json
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

import yaml

from glowplug_plugin import __version__
from tests.rigs.paths import REPO, RIGS

CHART = REPO / "charts/glowplug"
DIST = REPO / "dist"


def chart_versions(text: bytes, where: str) -> dict[str, str]:
    chart = yaml.safe_load(text)
    return {f"{key} in {where}": str(chart[key]) for key in ("version", "appVersion")}


def disagreement(versions: Mapping[str, str]) -> str | None:
    if wrong := [f"{what} is {version}" for what, version in versions.items() if version != __version__]:
        return (
            f"runtime/glowplug_plugin/__init__.py has the version {__version__}, but {', and '.join(wrong)}."
        )
    return None


def _require(versions: Mapping[str, str]) -> None:
    if problem := disagreement(versions):
        sys.exit(f"{problem} Make them agree.")


def build_wheel(folder: Path) -> Path:
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(folder)]
    subprocess.run(command, cwd=REPO, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def wheel_version(path: Path) -> str:
    with zipfile.ZipFile(path) as wheel:
        name = next(name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        return str(email.message_from_bytes(wheel.read(name))["Version"])


def _member(archive: tarfile.TarFile, name: str) -> bytes:
    file = archive.extractfile(name)
    assert file
    return file.read()


def image_version(path: Path) -> str:
    """The version of the glowplug that is installed in the image, whatever its tag says."""
    with tarfile.open(path) as image:
        for name in reversed(json.loads(_member(image, "manifest.json"))[0]["Layers"]):
            with tarfile.open(fileobj=image.extractfile(name), mode="r|*") as layer:
                for entry in layer:
                    if found := re.search(r"/glowplug-([^/]+)\.dist-info/METADATA$", entry.name):
                        return found[1]
    return "missing"


def _save_image(builder: list[str], image: str, path: Path) -> None:
    if Path(builder[0]).name == "buildah":
        subprocess.run([*builder, "push", "--quiet", image, f"docker-archive:{path}:{image}"], check=True)
    else:
        subprocess.run([*builder, "save", "--output", str(path), image], check=True)


def _build(folder: Path, builder: list[str], image: str) -> None:
    _require({"the wheel": wheel_version(build_wheel(folder))})

    package = [str(RIGS / "cluster/helm.sh"), "package", str(CHART), "--destination", str(folder)]
    subprocess.run(package, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(next(folder.glob("*.tgz"))) as chart:
        _require(chart_versions(_member(chart, "glowplug/Chart.yaml"), "the packaged chart"))

    archive = folder / f"glowplug-{__version__}.image.tar"
    _save_image(builder, image, archive)
    _require({"the glowplug in the image": image_version(archive)})

    lines = []
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n")
    (folder / f"glowplug-{__version__}.sha256").write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, help="its name and tag")
    parser.add_argument(
        "--builder", type=shlex.split, help="what built it. Without it, only check the sources"
    )
    options = parser.parse_args()
    sources = chart_versions((CHART / "Chart.yaml").read_bytes(), "Chart.yaml")
    _require(sources | {"the tag of IMAGE": options.image.rpartition(":")[2]})
    if not options.builder:
        return
    DIST.mkdir(exist_ok=True)
    # Nothing reaches dist/ unless all of it is right.
    with tempfile.TemporaryDirectory(dir=DIST) as scratch:
        try:
            _build(Path(scratch), options.builder, options.image)
        except subprocess.CalledProcessError as error:
            sys.exit(f"`{shlex.join(error.cmd)}` failed. {(error.stderr or b'').decode()}")
        for path in sorted(Path(scratch).iterdir()):
            print(path.replace(DIST / path.name).relative_to(REPO))


if __name__ == "__main__":
    main()
