"""The Java examples, as a user's jar."""

import shutil
import subprocess
import zipfile
from pathlib import Path

from flink_gpu.operators.flink_config import flink_home
from flink_gpu.operators.java import jar_path

EXAMPLE = Path(__file__).parents[2] / "examples" / "java"


def example_jar(folder, *more_sources, bundles_flink_gpu=False):
    jar, classes = folder / "examples.jar", folder / "classes"
    classpath = f"{jar_path()}:{flink_home() / 'lib'}/*"
    sources = [*EXAMPLE.glob("src/main/java/**/*.java"), *more_sources]
    subprocess.run(["javac", "-proc:none", "-cp", classpath, "-d", classes, *sources], check=True)
    if bundles_flink_gpu:
        shutil.unpack_archive(jar_path(), classes, "zip")
    (classes / "META-INF").mkdir(exist_ok=True)
    (classes / "META-INF" / "MANIFEST.MF").write_text("Main-Class: org.flinkgpu.examples.SimilarItems\n")
    with zipfile.ZipFile(jar, "w") as archive:
        for file in classes.rglob("*"):
            archive.write(file, file.relative_to(classes))
    return jar
