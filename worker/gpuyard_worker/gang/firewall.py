"""Closes a gang's TCP ports to everything but its own user's processes, and root's, on its own hosts.

A gang opens ports as it goes, so they are known by the user of their socket, or by its group if the gang is trusted.
nftables sees a listening socket only in the reply to a request to connect. So it notes each request that may pass,
and refuses every other reply.

A request's address does not say which user on that host has sent it. So the gang's hosts write that into the request's
urgent pointer, a field that TCP ignores there and that a process without privileges cannot set. Root's requests keep
the 0 that they have. If a router resets the field, the gang still connects, and is protected by addresses alone.

Each user has a table, and each rank has its own chains in it. So several gangs and several workers can share a host.
"""

import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterable
from ipaddress import ip_address
from pathlib import Path

from gpuyard_core.job import LeaseId
from gpuyard_worker.processes.sandbox import TRUSTED_GANGS

log = logging.getLogger("gpuyard.worker")
# CAP_SETGID, CAP_NET_ADMIN and CAP_SYS_PTRACE. The last is for finding the open files of a job of another group.
_CAPABILITIES = 1 << 6 | 1 << 12 | 1 << 19
_HOOKS = ("prerouting", "input", "output", "postrouting")
_REQUEST, _REPLY = "tcp flags & (syn | ack) == syn", "tcp flags & (syn | ack) == syn | ack"
# The label of a user who has no gang on the host.
_STRANGER = 0xFFFF


class Firewall:
    def __init__(self, marks: Path, is_wanted: bool) -> None:
        """A mark is named by a lease that has rules, and holds the name of their table."""
        self._marks, self._nft = marks, shutil.which("nft") or shutil.which("nft", path="/usr/sbin:/sbin")
        self.problem = _find_problem(self._nft) if is_wanted else "GPUYARD_FIREWALL is off"
        marks.mkdir(mode=0o700, exist_ok=True)

    def close_ports(
        self, lease: LeaseId, uid: int | None, addresses: Collection[str], unlabelled: Collection[str]
    ) -> str | None:
        """Returns why it could not. `uid` is None for a trusted gang.

        `addresses` are all those of the gang's hosts, and `unlabelled` those of the hosts that have no such rules.
        """
        table = f"inet gpuyard_{uid or 'trusted'}"
        (self._marks / str(lease)).write_text(table)
        commands = [
            f"add table {table}",
            f"add set {table} admitted {{ type inet_service . inet_service; flags dynamic, timeout; timeout 5s; }}",
        ]
        for hook, rules in zip(_HOOKS, _rules(uid, addresses, unlabelled), strict=True):
            chain = f"{table} {_chain(hook, str(lease))}"
            commands.append(f"add chain {chain} {{ type filter hook {hook} priority 0; }}")
            commands += [f"add rule {chain} {rule}" for rule in rules]
        if problem := self._run(commands):
            log.warning("The ports of attempt %s could not be closed: %s", lease, problem)
        return problem

    def open_ports(self, lease: LeaseId | str) -> None:
        if (mark := self._marks / str(lease)).exists():
            table = mark.read_text()
            self._run(f"delete chain {table} {_chain(hook, mark.name)}" for hook in _HOOKS)
            # Linux refuses both while another gang's rules use the set.
            self._run([f"delete set {table} admitted", f"delete table {table}"])
            mark.unlink()

    def clean_up(self, held: Callable[[], Collection[LeaseId]]) -> None:
        """Removes the rules that a worker which was killed has left."""
        for mark in self._marks.iterdir():
            if mark.name not in map(str, held()):
                self.open_ports(mark.name)

    def _run(self, commands: Iterable[str]) -> str | None:
        """All of them or none. Returns the first line of any complaint."""
        try:
            command, script = [self._nft or "nft", "-f", "-"], "".join(f"{each}\n" for each in commands)
            done = subprocess.run(command, input=script, capture_output=True, text=True)
        except OSError as error:
            return str(error)
        return (done.stderr.partition("\n")[0] or "nft has failed") if done.returncode else None


def _rules(uid: int | None, addresses: Collection[str], unlabelled: Collection[str]) -> list[list[str]]:
    """For each of the hooks."""
    own, label = (f"meta skuid {uid}", uid % (_STRANGER - 1) + 1) if uid else (f"meta skgid {TRUSTED_GANGS}", 0)
    admit = "update @admitted { tcp sport . tcp dport }"
    outward = ["oif lo", *_matches(addresses, "daddr")]
    # Only a request that goes to one of the addresses has been labelled by its sender.
    inward = ["iif lo", *_matches(addresses, "saddr", "daddr")]
    return [
        [f"{_REQUEST} delete @admitted {{ tcp sport . tcp dport }}"],
        [
            *(f"{_REQUEST} {way} tcp urgptr {{ 0, {label} }} {admit}" for way in inward),
            *(f"{_REQUEST} {way} {admit}" for way in _matches(unlabelled, "saddr")),
        ],
        [
            *(f"{_REQUEST} {own} {way} tcp urgptr set {label}" for way in outward),
            # The reset goes to the gang's own socket, which then forgets the request.
            f"{_REPLY} {own} tcp dport . tcp sport != @admitted reject with tcp reset",
        ],
        # What a container sends has no user here, and so is a stranger's.
        ["meta skuid 0 return", *(f"{_REQUEST} {way} tcp urgptr 0 tcp urgptr set {_STRANGER}" for way in outward)],
    ]


def _matches(addresses: Collection[str], *fields: str) -> list[str]:
    """One for each version of IP. The addresses come from other workers, so only their numbers are used."""
    parsed, matches = {ip_address(ip_address(each).packed) for each in addresses}, []
    for version, family in ((4, "ip"), (6, "ip6")):
        if listed := ", ".join(str(each) for each in parsed if each.version == version):
            matches.append(" ".join(f"{family} {field} {{ {listed} }}" for field in fields))
    return matches


def _chain(hook: str, lease: str) -> str:
    return f"{hook}_{lease}"


def _find_problem(nft: str | None) -> str | None:
    effective = Path("/proc/self/status").read_text().partition("\nCapEff:")[2].split()[0]
    if os.geteuid() or int(effective, 16) & _CAPABILITIES != _CAPABILITIES:
        return "it is not root, or is in a container"
    return None if nft else "nftables is not installed"
