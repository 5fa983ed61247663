"""docs/kubernetes.md against a real API server, with the test as the operator and the kubelet."""

import json
import re
import secrets
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.image import containers
from tests.image.images import buildah
from tests.image.manifests import blocks, kubernetes_objects, operator_pod
from tests.sql.test_cluster import NEIGHBORS, printed_rows
from tests.support.sessions import eventually

pytestmark = [
    pytest.mark.image,
    pytest.mark.timeout(900, func_only=True),
    pytest.mark.skipif(
        not (shutil.which("kube-apiserver") and shutil.which("etcd")),
        reason="needs kube-apiserver and etcd (conda-forge has them as kubernetes-server and etcd)",
    ),
]

CLUSTER_ID = "job"
SERVICE = f"{CLUSTER_ID}.default"  # where the TaskManagers look for the JobManager


class Api:
    """An API server that nothing acts on: it checks objects and keeps them."""

    def __init__(self, host):
        self.host = host
        self.url = f"https://{host.address}:6443"
        self.token = secrets.token_hex()
        (host.folder / "tokens").write_text(f"{self.token},test,1,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", host.folder / "key"], check=True, capture_output=True)
        server = [
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=certificates"),
            "--watch-cache=false",  # with the cache, watches need a recent etcd
            *(
                f"--bind-address={host.address}",
                f"--advertise-address={host.address}",
                "--token-auth-file=tokens",
            ),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            *(f"--service-account-issuer={self.url}", "--service-cluster-ip-range=10.78.0.0/24"),
        ]
        with (host.folder / "log").open("w") as log:
            self.processes = [
                subprocess.Popen([*host.prefix, *command], stdout=log, stderr=log)
                for command in (["etcd"], server)
            ]
        self.certificate = host.folder / "certificates" / "apiserver.crt"

    def is_ready(self):
        assert all(process.poll() is None for process in self.processes), (
            self.host.folder / "log"
        ).read_text()
        try:
            return self.call("/api/v1/namespaces/default")
        except (OSError, AssertionError):
            return False

    def call(self, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers)
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        try:
            with self.host.call(opener.open, request, None, 10) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def create(self, item):
        return self.call(f"{collection(item['apiVersion'], item['kind'])}?fieldValidation=Strict", item)

    def schedule(self, pod):
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        self.call(f"{collection('v1', 'Pod')}/{name}/binding", binding)

    def items(self, version, kind):
        return self.call(collection(version, kind))["items"]

    def kubeconfig(self):
        cluster = {"server": self.url, "certificate-authority": "/kube/apiserver.crt"}
        return yaml.safe_dump(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": self.token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
        )


def collection(version, kind):
    plural = f"{kind.lower()}s".replace("ys", "ies")
    return f"/{'api' if version == 'v1' else 'apis'}/{version}/namespaces/default/{plural}"


@pytest.fixture(scope="module")
def application_image(image, usrlib_files, tmp_path_factory):
    """The page's Dockerfile, built on the test's image."""
    context = tmp_path_factory.mktemp("context")
    (dockerfile,) = blocks("kubernetes.md", "dockerfile")
    (context / "Dockerfile").write_text(dockerfile)
    files = {file.name: file for file in usrlib_files}
    for source in re.findall(r"examples/\S+", dockerfile):
        (context / source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(files[Path(source).name], context / source)
    name = f"{image}-application"
    buildah("bud", "--isolation=chroot", "--pull-never", f"--from={image}", f"--tag={name}", context)
    yield name
    buildah("rmi", name)


@pytest.fixture
def engine(application_image, tmp_path):
    with containers.engine(application_image, tmp_path, "api", "client", SERVICE, "worker") as made:
        yield made


@pytest.fixture
def api(engine):
    server = Api(engine.hosts["api"])
    try:
        eventually(server.is_ready, 120)
        yield server
    finally:
        for process in server.processes:
            process.kill()
            process.wait()


def test_the_api_server_accepts_the_manifests(api):
    for item in kubernetes_objects():
        if item["kind"] != "FlinkDeployment":  # its schema comes with the operator
            assert api.create(item)["metadata"]["uid"]


def operator_options(deployment):
    """What the operator makes of a FlinkDeployment, in native mode."""
    spec = deployment["spec"]
    options = {
        "kubernetes.cluster-id": CLUSTER_ID,
        "kubernetes.container.image.ref": spec["image"],
        "kubernetes.service-account": spec["serviceAccount"],
        "kubernetes.rest-service.exposed.type": "ClusterIP",
        "parallelism.default": spec["job"]["parallelism"],
        "pipeline.name": deployment["metadata"]["name"],
        "execution.shutdown-on-application-finish": False,
        "$internal.pipeline.job-id": secrets.token_hex(16),
    }
    for role in ("jobManager", "taskManager"):
        options[f"{role.lower()}.memory.process.size"] = spec[role]["resource"]["memory"]
        options[f"kubernetes.{role.lower()}.cpu.amount"] = spec[role]["resource"]["cpu"]
        options[f"kubernetes.pod-template-file.{role.lower()}"] = f"/templates/{role}"
    return options | spec["flinkConfiguration"]


def start_pod(engine, api, host, pod, access):
    """Runs a pod's container as a kubelet would."""
    (container,) = pod["containers"]
    fields = {"status.podIP": engine.hosts[host].address, "spec.nodeName": "node"}
    environment = {
        item["name"]: fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
        if "valueFrom" in item
        else item["value"]
        for item in container["env"]
    }
    maps = {item["metadata"]["name"]: item["data"] for item in api.items("v1", "ConfigMap")}
    sources = {volume["name"]: volume for volume in pod["volumes"]}
    volumes = [access]
    for mount in container["volumeMounts"]:
        source, target = sources[mount["name"]], mount["mountPath"]
        if config := source.get("configMap"):
            files = {item["path"]: maps[config["name"]][item["key"]] for item in config["items"]}
            folder = engine.folder(f"{host}-{mount['name']}", **files)
            volumes.append(f"{folder}:{target}:ro")
        elif claim := source.get("persistentVolumeClaim"):
            volumes.append(f"{engine.volume(claim['claimName'], target)}:{target}")
    environment["KUBECONFIG"] = "/kube/config"  # in place of the service account's token
    started = engine.create(host, environment=environment, volumes=volumes)
    return started.start(container["args"], container["command"])


def test_the_application_runs_in_the_pods_that_flink_asks_for(engine, api):
    (deployment,) = kubernetes_objects("FlinkDeployment")
    spec, options = deployment["spec"], operator_options(deployment)
    api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": spec["serviceAccount"]}})
    access = f"{engine.folder('kube', api.certificate, config=api.kubeconfig())}:/kube:ro"
    pods = {
        role: yaml.safe_dump({"apiVersion": "v1", "kind": "Pod", **operator_pod(deployment, role)})
        for role in ("jobManager", "taskManager")
    }
    volumes = [
        f"{engine.folder('templates', **pods)}:/templates:ro",
        f"{engine.folder('conf', **{'config.yaml': yaml.safe_dump(options)})}:/opt/flink/conf:ro",
    ]
    # The operator knows nothing of this image, so its stand-in skips the entry point.
    variables = {"KUBECONFIG": "/kube/config", "FLINK_CONF_DIR": "/opt/flink/conf"}
    client = engine.create("client", environment=variables, volumes=[access, *volumes])
    job = spec["job"]
    client.start(
        ["run", "-t", "kubernetes-application", "-c", job["entryClass"], job["jarURI"]], ["flink"]
    ).wait()

    (created,) = api.items("apps/v1", "Deployment")
    manager = start_pod(engine, api, SERVICE, created["spec"]["template"]["spec"], access)
    (pod,) = manager.until(lambda: api.items("v1", "Pod"))
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], limits["memory"]) == ("1", "16Gi")
    (policy,) = kubernetes_objects("NetworkPolicy")
    for labelled in (pod, created["spec"]["template"]):
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= labelled["metadata"]["labels"].items()
    api.schedule(pod)  # Flink turns away a TaskManager whose pod has no node
    worker = start_pod(engine, api, "worker", pod["spec"], access)

    worker.until(lambda: len(printed_rows(manager.log)) == len(NEIGHBORS))
    assert printed_rows(manager.log) == NEIGHBORS
    jobs = [job["id"] for job in manager.ask("/jobs")["jobs"]]
    assert len(jobs) == 2 and options["$internal.pipeline.job-id"] in jobs
    in_force = {item["key"] for item in manager.ask("/jobmanager/config")}
    assert "gpu.python.executable" in in_force and "slot.request.timeout" not in in_force
