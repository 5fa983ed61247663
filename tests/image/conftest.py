import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack

import pytest

from tests.image import compose, containers, images


@pytest.fixture(scope="session")
def image():
    missing = [tool for tool in ("buildah", "mmdebstrap") if not shutil.which(tool)]
    missing += [] if compose.compose_command() else ["Docker Compose, which needs no engine here"]
    missing += [] if sys.platform == "linux" and os.geteuid() == 0 else ["root on Linux"]
    if missing:
        pytest.skip(f"building and running the image needs {', '.join(missing)}")
    return images.build_image(compose.services("docker-compose.yml")["jobmanager"]["build"])


@pytest.fixture
def make_engine(image, tmp_path):
    with ExitStack() as stack:
        yield lambda *names: stack.enter_context(containers.engine(image, tmp_path, *names))


@pytest.fixture(scope="session")
def usrlib_files(image, tmp_path_factory):
    """The Java example, compiled against the image's bridge jar, and the Python programs."""
    folder = tmp_path_factory.mktemp("usrlib")
    with containers.engine(image, folder, "builder") as engine:
        out = engine.folder("out")
        copier = engine.create("builder", user="0", volumes=[f"{out}:/out"])
        copier.execute("sh", "-c", "cp /opt/flink/opt/flink-gpu.jar /opt/flink/lib/* /out").check_returncode()
        example = images.ROOT / "examples" / "java"
        sources = example.glob("src/main/java/**/*.java")
        subprocess.run(
            ["javac", "-proc:none", "-cp", f"{out}/*", "-d", folder / "classes", *sources], check=True
        )
        shutil.copy(out / "flink-gpu.jar", folder)
    with zipfile.ZipFile(folder / "similar-items.jar", "w") as jar:
        jar.writestr("META-INF/MANIFEST.MF", "Manifest-Version: 1.0\n")
        for file in (folder / "classes").rglob("*.class"):
            jar.write(file, file.relative_to(folder / "classes"))
    programs = images.ROOT / "tests" / "image" / "programs"
    return [*folder.glob("*.jar"), *example.glob("*.py"), *programs.glob("*.py")]
