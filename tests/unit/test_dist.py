import io
import json
import tarfile
import zipfile

from glowplug_plugin import __version__
from scripts import dist


def test_the_chart_has_the_packages_version():
    assert dist.disagreement(dist.chart_versions((dist.CHART / "Chart.yaml").read_bytes(), "it")) is None


def test_a_version_that_differs_is_named():
    versions = dist.chart_versions(f"version: {__version__}\nappVersion: 9.9".encode(), "Chart.yaml")
    assert dist.disagreement(versions).endswith("but appVersion in Chart.yaml is 9.9.")


def test_the_wheel_has_the_page_and_the_kubectl_plugin(tmp_path):
    path = dist.build_wheel(tmp_path)
    assert dist.wheel_version(path) == __version__
    with zipfile.ZipFile(path) as wheel:
        assert {f"glowplug_cli/status/page.{kind}" for kind in ("css", "html")} < set(wheel.namelist())
        assert b"kubectl-glowplug" in wheel.read(f"glowplug-{__version__}.dist-info/entry_points.txt")


def archive(files, mode="w"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def test_an_images_version_is_that_of_what_is_installed_in_it(tmp_path):
    manifest = [{"RepoTags": [f"glowplug:{__version__}"], "Layers": ["base", "ours"]}]
    layers = {
        "base": archive({"etc/x": b""}),
        "ours": archive({"opt/glowplug-9.9.dist-info/METADATA": b""}, "w:gz"),
    }
    (tmp_path / "image").write_bytes(archive({"manifest.json": json.dumps(manifest).encode(), **layers}))
    assert dist.image_version(tmp_path / "image") == "9.9"
