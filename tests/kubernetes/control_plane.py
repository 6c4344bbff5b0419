"""A real API server with etcd, on loopback."""

import json
import secrets
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from processes import REPO, attempt, background, free_ports, output_of, run, wait_until

CHART = REPO / "packaging/helm/mica"
# The address of the service `kubernetes`, at which the guests reach the API server.
SERVICE_IP = "10.96.0.1"
NODES = ["node1", "node2"]


class ControlPlane:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self.stack, self.folder = stack, folder
        self.port, etcd_port, etcd_peer_port = free_ports(3)
        self.key, self.certificate = folder / "key.pem", folder / "certificate.pem"
        run(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
            *("-subj", "/CN=kubernetes", "-addext", f"subjectAltName=IP:127.0.0.1,IP:{SERVICE_IP}"),
            *("-keyout", self.key, "-out", self.certificate),
        )
        self.kubeconfig = self.add_user("admin", "admin", "system:masters", f"127.0.0.1:{self.port}")
        for node in NODES:
            self.add_user(node, f"system:node:{node}", "system:nodes", SERVICE_IP)

        etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{etcd_peer_port}"
        self.start(
            *("etcd", "--data-dir=etcd", "--unsafe-no-fsync", f"--listen-client-urls={etcd}"),
            *(f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peer}"),
            *(f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"),
        )
        server = self.start(
            *("kube-apiserver", f"--etcd-servers={etcd}", f"--secure-port={self.port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={self.key}"),
            *(f"--service-account-key-file={self.certificate}", f"--service-account-signing-key-file={self.key}"),
            *("--service-account-issuer=mica-tests", f"--service-cluster-ip-range={SERVICE_IP}/24"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=Node,RBAC", "--allow-privileged"),
        )

        def is_ready() -> bool:
            assert server.poll() is None, "the API server has ended"
            return self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

        wait_until("the API server is ready", is_ready, patience=300, pause=0.5)

    def add_user(self, file: str, user: str, group: str, server: str) -> Path:
        token, path = secrets.token_hex(), self.folder / f"{file}.kubeconfig"
        with (self.folder / "tokens.csv").open("a") as tokens:
            tokens.write(f"{token},{user},{user},{group}\n")
        cluster = {"server": f"https://{server}", "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "mica"}}],
            "current-context": "test",
        }
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        path.chmod(0o600)
        return path

    def start(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        return self.stack.enter_context(background(self.folder / f"{program}.log", program, *arguments))

    def start_controllers(self) -> None:
        common = (f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false")
        self.start("kube-scheduler", *common)
        self.start("kube-controller-manager", *common, f"--root-ca-file={self.certificate}")

    def attempt(self, program: str, *words: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs kubectl or helm, which can reach no other cluster."""
        flags = (f"--kubeconfig={self.kubeconfig}", "--namespace=mica")
        return attempt(program, *flags, *words, stdin=stdin, HOME=str(self.folder), NO_PROXY="*")

    def kubectl(self, *words: object, stdin: str = "") -> str:
        return output_of(self.attempt("kubectl", *words, stdin=stdin))

    def get(self, *words: str) -> Any:
        return json.loads(self.kubectl("get", "--output=json", *words))

    def helm(self, verb: str, values: dict[str, Any], *flags: str) -> subprocess.CompletedProcess[str]:
        return self.attempt("helm", verb, "mica", CHART, "--values=-", *flags, stdin=json.dumps(values))
