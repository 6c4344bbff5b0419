"""Nodes in QEMU guests. A kubelet changes its kernel's settings, so none runs on the host."""

import json
import shlex
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from processes import REPO, TOOLS, background, free_ports, run, wait_until

KERNEL = TOOLS / "recent-kernel"
MODULES = ["virtio_blk", "virtio_net", "9pnet_virtio", "9p", "ext4", "overlay", "veth", "loop"]
SCRIPTS = Path(__file__).with_name("guest")
# Where a guest reaches the ports of the host that were forwarded to it. It can reach nothing else.
HOST = "10.0.2.100"
# Each of these takes work off the emulator.
LESS_WORK = "mitigations=off norandmaps init_on_alloc=0 lsm=capability audit=0 psi=0 nowatchdog"
DONE = "guest-agent-done "


def build_initrd(folder: Path) -> Path:
    tree, common = folder / "initramfs", REPO / "crates/testkit/src/real/guest"
    (tree / "modules").mkdir(parents=True)
    for script in [SCRIPTS / "init", common / "start", common / "agent"]:
        Path(shutil.copy(script, tree)).chmod(0o755)
    release = next((KERNEL / "lib/modules").iterdir()).name
    lines = run("modprobe", "-d", KERNEL, "-S", release, "--all", "--show-depends", *MODULES).splitlines()
    for number, module in enumerate(dict.fromkeys(it.split()[1] for it in lines if it.startswith("insmod")), 100):
        run("sh", "-c", 'xz -dcf "$0" >"$1"', module, tree / f"modules/{number}.ko")
    pack = 'mkdir bin; cp "$(command -v busybox)" bin/; ln -s busybox bin/sh; find . | cpio -o -H newc >../initrd'
    run("sh", "-ec", f'cd "$0"; {pack}', tree)
    return folder / "initrd"


class Guest:
    def __init__(self, stack: ExitStack, number: int, disk: Path, initrd: Path, forwarded: dict[int, int]) -> None:
        """Boots node 1 or 2. `forwarded` maps ports at `HOST` to ports on the host's loopback."""
        self.number, self.name, self.folder = number, f"node{number}", disk.parent
        self.stack, self.initrd, self.forwarded = stack, initrd, forwarded
        run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", disk, self.folder / f"{self.name}.qcow2")
        self.boot()

    def cut_power(self) -> None:
        self.qemu.kill()
        self.qemu.wait()

    def boot(self) -> None:
        [self.postgres_port] = free_ports(1)
        name, number, agent = self.name, self.number, self.folder / f"{self.name}.agent"
        for left in (agent, self.folder / f"cable{number}"):
            left.unlink(missing_ok=True)
        forwards = [f"guestfwd=tcp:{HOST}:{at}-cmd:busybox nc 127.0.0.1 {to}" for at, to in self.forwarded.items()]
        forwards.append(f"hostfwd=tcp:127.0.0.1:{self.postgres_port}-:5432")
        cable = f"local.type=unix,local.path=cable{number},remote.type=unix,remote.path=cable{3 - number}"
        qemu = background(
            self.folder / f"{name}.log",
            *("qemu-system-x86_64", "-m", "3G", "-cpu", "Westmere", "-display", "none", "-no-reboot"),
            *("-kernel", KERNEL / "vmlinuz", "-initrd", self.initrd),
            *("-append", f"console=ttyS0 panic=-1 net.ifnames=0 loglevel=5 {LESS_WORK}"),
            *("-serial", f"file:{name}.console", "-serial", f"unix:{agent},server=on"),
            *("-drive", f"file={name}.qcow2,if=virtio,cache=unsafe"),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
            *("-netdev", ",".join(["user,id=host,restrict=on", *forwards]), "-device", "virtio-net,netdev=host"),
            *("-netdev", f"dgram,id=peer,{cable}", "-device", f"virtio-net,netdev=peer,mac=52:54:00:00:00:0{number}"),
        )
        self.qemu = self.stack.enter_context(qemu)
        line = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        wait_until("QEMU listens", lambda: line.connect_ex(str(agent)) == 0, patience=60, pause=0.2)
        line.settimeout(900)
        self.agent = line.makefile("rw", errors="replace")

    def start_kubelet(self) -> None:
        self.answer()
        self.sh(shlex.join(map(str, [SCRIPTS / "start-kubelet", self.number, TOOLS, self.folder])))

    def answer(self) -> tuple[int, str]:
        output = ""
        for line in self.agent:
            text, done, code = line.partition(DONE)
            output += text
            if done:
                return int(code), output.strip()
        raise AssertionError(f"{self.name} has ended, after printing:\n{output}")

    def try_sh(self, line: str) -> tuple[int, str]:
        print(line, file=self.agent, flush=True)
        return self.answer()

    def sh(self, line: str) -> str:
        code, output = self.try_sh(line)
        assert code == 0, f"in {self.name}: {line}\n{output}"
        return output

    def status(self) -> Any:
        """Returns the status of the node's daemon, or None if none answers."""
        return self.get("status")

    def get(self, route: str) -> Any:
        code, output = self.try_sh(f"curl -sf --unix-socket /var/lib/mica/mica.sock http://mica/v1/{route}")
        assert code != 0 or output.startswith(("{", "[")), f"{self.name} has answered {route} with {output!r}"
        return json.loads(output) if code == 0 else None
