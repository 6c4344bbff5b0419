"""Stands in for the CSI sidecars, whose images the tests cannot get. The first argument names one.

It runs in the chart's pods, with their flags and their service account. It elects no leader, and
knows only what the test needs: volumes with a filesystem and one writer, and no snapshots.
"""

import argparse
import http.client
import http.server
import json
import os
import signal
import socketserver
import ssl
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
STORAGE = "/apis/storage.k8s.io/v1"
# A VolumeCapability: a mount, with the access mode SINGLE_NODE_WRITER.
CAPABILITY = [(2, []), (3, [(1, 1)])]

# A Protocol Buffers message, as pairs of a field's number and its value.
Message = list[tuple[int, Any]]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(message: Message) -> bytes:
    encoded = b""
    for number, value in message:
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        else:
            body = value.encode() if isinstance(value, str) else encode(value)
            encoded += varint(number << 3 | 2) + varint(len(body)) + body
    return encoded


def decode(encoded: bytes) -> dict[int, list[Any]]:
    fields, stream = defaultdict(list), iter(encoded)

    def number(byte: int) -> int:
        return byte if byte < 128 else byte & 127 | number(next(stream)) << 7

    for byte in stream:
        tag, value = number(byte), number(next(stream))
        fields[tag >> 3].append(bytes(next(stream) for _ in range(value)) if tag & 7 == 2 else value)
    return fields


def encode_map(number: int, entries: dict[str, str]) -> Message:
    return [(number, [(1, key), (2, value)]) for key, value in entries.items()]


def decode_map(entries: list[bytes]) -> dict[str, str]:
    return {it[1][0].decode(): b"".join(it[2]).decode() for it in map(decode, entries)}


def parse_bytes(quantity: str) -> int:
    shift = {"Ki": 10, "Mi": 20, "Gi": 30}.get(quantity[-2:])
    return int(quantity[:-2]) << shift if shift else int(quantity)


class Sidecar:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.connection = flags, None
        self.channel = grpc.insecure_channel(f"unix:{flags.csi_address}", [("grpc.max_reconnect_backoff_ms", 2000)])
        self.driver = self.call("Identity/GetPluginInfo", [])[1][0].decode()

    def call(self, method: str, request: Message) -> dict[int, list[Any]]:
        return decode(self.channel.unary_unary(f"/csi.v1.{method}")(encode(request), wait_for_ready=True))

    def api(self, method: str, path: str, body: Any = None) -> Any:
        if not self.connection:
            context = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
            self.connection = http.client.HTTPSConnection(os.environ["KUBERNETES_SERVICE_HOST"], context=context)
        headers = {
            "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        self.connection.request(method, path, body and json.dumps(body), headers)
        response = self.connection.getresponse()
        answer = json.load(response)
        assert response.status < 300, answer
        return answer

    def repeat(self, step: Any) -> None:
        while True:
            try:
                step()
            except (AssertionError, OSError, http.client.HTTPException, grpc.RpcError):
                traceback.print_exc()
                self.connection = None
            time.sleep(3)

    def provision(self) -> None:
        volumes = {it["metadata"]["name"]: it for it in self.api("GET", "/api/v1/persistentvolumes")["items"]}
        for name, volume in volumes.items():
            if volume["status"]["phase"] == "Released":
                self.call("Controller/DeleteVolume", [(1, volume["spec"]["csi"]["volumeHandle"])])
                self.api("DELETE", f"/api/v1/persistentvolumes/{name}")
        for claim in self.api("GET", "/api/v1/persistentvolumeclaims")["items"]:
            metadata, spec = claim["metadata"], claim["spec"]
            name = f"pvc-{metadata['uid']}"
            if name in volumes or "volumeName" in spec:
                continue
            parameters = self.api("GET", f"{STORAGE}/storageclasses/{spec['storageClassName']}").get("parameters", {})
            size = [(1, parse_bytes(spec["resources"]["requests"]["storage"]))]
            request = [(1, name), (2, size), (3, CAPABILITY), *encode_map(4, parameters)]
            made = decode(self.call("Controller/CreateVolume", request)[1][0])
            csi = {"driver": self.driver, "volumeHandle": made[2][0].decode(), "volumeAttributes": decode_map(made[3])}
            volume = {
                "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": self.driver}},
                "spec": {
                    **{key: spec[key] for key in ("accessModes", "storageClassName")},
                    "capacity": {"storage": str(made[1][0])},
                    "claimRef": {key: metadata[key] for key in ("name", "namespace", "uid")},
                    "persistentVolumeReclaimPolicy": "Delete",
                    "csi": csi,
                },
            }
            self.api("POST", "/api/v1/persistentvolumes", volume)

    def attach(self) -> None:
        for attachment in self.api("GET", f"{STORAGE}/volumeattachments")["items"]:
            metadata, spec = attachment["metadata"], attachment["spec"]
            if attachment["status"]["attached"] and "deletionTimestamp" not in metadata:
                continue
            path = f"{STORAGE}/volumeattachments/{metadata['name']}"
            csi = self.api("GET", f"/api/v1/persistentvolumes/{spec['source']['persistentVolumeName']}")["spec"]["csi"]
            if "deletionTimestamp" in metadata:
                node = metadata["annotations"]["node"]
                self.call("Controller/ControllerUnpublishVolume", [(1, csi["volumeHandle"]), (2, node)])
                self.api("PATCH", path, {"metadata": {"finalizers": None}})
                continue
            node = self.api("GET", f"{STORAGE}/csinodes/{spec['nodeName']}")["spec"]["drivers"][0]["nodeID"]
            self.api("PATCH", path, {"metadata": {"finalizers": ["mica/stand-in"], "annotations": {"node": node}}})
            attributes = encode_map(6, csi.get("volumeAttributes", {}))
            request = [(1, csi["volumeHandle"]), (2, node), (3, CAPABILITY), *attributes]
            context = decode_map(self.call("Controller/ControllerPublishVolume", request)[1])
            self.api("PATCH", f"{path}/status", {"status": {"attached": True, "attachmentMetadata": context}})

    def resize(self) -> None:
        for claim in self.api("GET", "/api/v1/persistentvolumeclaims")["items"]:
            if claim["status"]["phase"] != "Bound":
                continue
            metadata, wanted = claim["metadata"], claim["spec"]["resources"]["requests"]["storage"]
            path = f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}"
            volume = self.api("GET", path)["spec"]
            if parse_bytes(wanted) > parse_bytes(volume["capacity"]["storage"]):
                request = [(1, volume["csi"]["volumeHandle"]), (2, [(1, parse_bytes(wanted))])]
                size = self.call("Controller/ControllerExpandVolume", request)[1][0]
                status = {
                    "allocatedResources": {"storage": wanted},
                    "allocatedResourceStatuses": {"storage": "NodeResizePending"},
                }
                own = f"/api/v1/namespaces/{metadata['namespace']}/persistentvolumeclaims/{metadata['name']}"
                self.api("PATCH", f"{own}/status", {"status": status})
                self.api("PATCH", path, {"spec": {"capacity": {"storage": str(size)}}})

    def register(self) -> None:
        info = encode([(1, "CSIPlugin"), (2, self.driver), (3, self.flags.kubelet_registration_path), (4, "1.0.0")])
        handlers = {
            "GetInfo": grpc.unary_unary_rpc_method_handler(lambda *_: info),
            "NotifyRegistrationStatus": grpc.unary_unary_rpc_method_handler(lambda it, _: print(decode(it)) or b""),
        }
        service = grpc.method_handlers_generic_handler("pluginregistration.Registration", handlers)
        server = grpc.server(ThreadPoolExecutor(1), [service])
        server.add_insecure_port(f"unix:/registration/{self.driver}-reg.sock")
        server.start()
        server.wait_for_termination()

    def answer_probes(self) -> None:
        call = self.call

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                # A driver that says nothing of its readiness is ready.
                is_ready = all(decode(it)[1] for it in call("Identity/Probe", [])[1])
                self.send_response_only(200 if is_ready else 500)
                self.end_headers()

        class Server(http.server.ThreadingHTTPServer):
            def server_bind(self) -> None:
                # The inherited method looks its own name up, and the guests have no DNS.
                socketserver.TCPServer.server_bind(self)

        host, port = self.flags.http_endpoint.split(":")
        Server((host, int(port)), Handler).serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ["role", "--csi-address", "--kubelet-registration-path", "--http-endpoint"]:
        parser.add_argument(name)
    flags = parser.parse_known_args()[0]
    # The first process of a container ignores every signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    sidecar = Sidecar(flags)
    if step := {"provisioner": sidecar.provision, "attacher": sidecar.attach, "resizer": sidecar.resize}.get(
        flags.role
    ):
        sidecar.repeat(step)
    {"registrar": sidecar.register, "livenessprobe": sidecar.answer_probes}[flags.role]()


if __name__ == "__main__":
    main()
