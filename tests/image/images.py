"""Builds the project's Dockerfile with buildah, on a base that needs no registry."""

import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASE = "localhost/flink-gpu-test-base"
IMAGE = "localhost/flink-gpu-test"
TORCH_INDEX = os.environ.get("TORCH_INDEX") or "https://pypi.org/simple"
# Apart from Debian's own bundle, which installing Java rewrites.
TRUSTED = "/etc/ssl/host-certificates.crt"


def buildah(*arguments):
    return subprocess.check_output(["buildah", *map(str, arguments)], text=True).strip()


def build_base():
    """Debian with Python 3.11, like the Dockerfile's default base. It trusts whom this host does."""
    if subprocess.run(["buildah", "inspect", "--type", "image", BASE], capture_output=True).returncode == 0:
        return
    container = buildah("from", "scratch")
    try:
        with tempfile.TemporaryDirectory() as folder:
            archive = Path(folder, "base.tar")
            packages = "--include=ca-certificates,libpython3-dev,python3-venv,python-is-python3"
            subprocess.run(["mmdebstrap", "--variant=minbase", packages, "bookworm", archive], check=True)
            buildah("add", container, archive, "/")
            bundle = shutil.copy(ssl.get_default_verify_paths().cafile, folder)
            buildah("copy", container, bundle, TRUSTED)
        path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        variables = [path, f"PIP_CERT={TRUSTED}", f"SSL_CERT_FILE={TRUSTED}"]
        buildah("config", *(f"--env={variable}" for variable in variables), container)
        buildah("commit", container, BASE)
    finally:
        buildah("rm", container)


def build_image(build):
    """Builds what a compose service's `build` names. Layers stay in buildah's store, for the next run."""
    build_base()
    arguments = {**build.get("args", {}), "BASE": BASE, "TORCH_INDEX": TORCH_INDEX}
    command = [
        "buildah",
        "bud",
        "--isolation=chroot",
        "--layers",
        "--force-rm",
        "--pull-never",
        "--tag",
        IMAGE,
    ]
    command += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    subprocess.run([*command, "--file", build["dockerfile"], "."], cwd=ROOT / build["context"], check=True)
    return IMAGE
