"""Builds the bridge jar with the JDK alone, and ships it and the CUDA sources in the package.

`python setup.py build_jar` rebuilds the jar of a checkout in place.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import ClassVar

from setuptools import Command, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "java-bridge" / "src" / "main"
JAR = Path("flink_gpu", "jars", "flink-gpu.jar")
JAVA_VERSION = 17


def find_javac() -> str:
    home = os.environ.get("JAVA_HOME")
    javac = shutil.which("javac", path=str(Path(home, "bin")) if home else None)
    advice = f"Install a JDK {JAVA_VERSION} (such as openjdk-17-jdk-headless), or set JAVA_HOME to one."
    if javac is None:
        sys.exit(f"flink-gpu: no javac was found. {advice}")
    reply = subprocess.run([javac, "-version"], capture_output=True, text=True)
    version = re.search(r"javac (?:1\.)?(\d+)", reply.stdout + reply.stderr)
    if version is None or int(version[1]) < JAVA_VERSION:
        sys.exit(f"flink-gpu: {javac} is Java {version[1] if version else 'of no known version'}. {advice}")
    return javac


def flink_jars() -> list[Path]:
    spec = importlib.util.find_spec("pyflink")
    folders = spec.submodule_search_locations if spec else None
    jars = [jar for folder in folders or () for jar in Path(folder, "lib").glob("*.jar")]
    if not jars:
        sys.exit("flink-gpu: Flink's jars were not found. Run: pip install apache-flink-libraries==2.3.0")
    return jars


def build_jar(target: Path, version: str) -> None:
    javac = find_javac()
    with tempfile.TemporaryDirectory() as scratch:
        classes = Path(scratch)
        classpath = os.pathsep.join(map(str, flink_jars()))
        flags = ["--release", str(JAVA_VERSION), "-encoding", "UTF-8", "-proc:none", "-g", "-parameters"]
        sources = sorted((SOURCES / "java").rglob("*.java"))
        if subprocess.run([javac, *flags, "-cp", classpath, "-d", classes, *sources]).returncode:
            sys.exit("flink-gpu: the Java bridge did not compile.")
        shutil.copytree(SOURCES / "resources", classes, dirs_exist_ok=True)
        shutil.copy(ROOT / "flink_gpu" / "runtime" / "options.json", classes / "org" / "flinkgpu")
        (classes / "org" / "flinkgpu" / "version.txt").write_text(version)

        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_suffix(f".{os.getpid()}.part")
        with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED) as jar:
            jar.writestr("META-INF/MANIFEST.MF", "Manifest-Version: 1.0\n")
            for file in sorted(classes.rglob("*")):
                jar.write(file, file.relative_to(classes))
        unfinished.replace(target)


class BuildJar(Command):
    description = "build the bridge jar in place"
    user_options: ClassVar = []

    def initialize_options(self) -> None:
        pass

    def finalize_options(self) -> None:
        pass

    def run(self) -> None:
        build_jar(ROOT / JAR, self.distribution.get_version())


class BuildWithJar(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            self.run_command("build_jar")
            return
        build_jar(self.build_lib / JAR, self.distribution.get_version())
        shutil.copytree(ROOT / "native", Path(self.build_lib, "flink_gpu", "native"), dirs_exist_ok=True)


setup(cmdclass={"build_jar": BuildJar, "build_py": BuildWithJar})
