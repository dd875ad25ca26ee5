"""From a launcher's address and port to a joined store."""

import contextlib
import errno
import ipaddress
import resource
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from meshcore._launch.launcher import Launch
from meshcore._threads import WAIT_SLICE, run_aside
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._wording import name_error
from meshcore._world.join import Handshake, Seat, StoreEndingError, Terms
from meshcore._world.line import STORE_PATIENCE, Line
from meshcore._world.vigil import Vigil
from meshcore.errors import CommError, CommTimeoutError, LaunchError

_LOOPBACK = "127.0.0.1"
_CONNECTIONS_PER_RANK = 4


def join_store(line: Line, terms: Terms, vigil: Vigil) -> tuple[Line, Seat]:
    """Join on a store that the caller has."""
    handshake = Handshake(line, terms, vigil)
    try:
        return line, handshake.lead() if terms.rank == 0 else handshake.follow()
    except BaseException:
        line.hang_up()
        raise


def join_launch(launch: Launch, terms: Terms, vigil: Vigil) -> tuple[Line, Seat]:
    assert launch.master_port is not None
    stop_name_lookups()
    address, port = _dialled_address(launch), launch.master_port
    must_host = launch.rank == 0 and not launch.has_store
    while True:
        if must_host and (line := _host(launch, port, vigil)):
            return join_store(line, terms, vigil)
        if must_host:
            with _reach_rival(address, port) as probe:
                _challenge_rival(_connect(probe, Vigil(STORE_PATIENCE)), terms, port, vigil)
                _await_close(probe, port, vigil)
            continue
        with _reach(address, port, launch, vigil) as probe:
            with contextlib.suppress(StoreEndingError):
                store = _connect(probe, vigil)
                if launch.has_store:
                    return join_store(Line(store, outlives_ranks=True), terms, vigil)
                line = Line(store, keeper=0, hosted=True)
                del store
                return line, _follow(line, terms, vigil)
            _await_close(probe, port, vigil)


def _follow(line: Line, terms: Terms, vigil: Vigil) -> Seat:
    handshake = Handshake(line, terms, vigil)
    try:
        return handshake.follow()
    except BaseException as error:
        lost_early = isinstance(error, CommError) and line.loss and not handshake.posted
        line.hang_up()
        if lost_early and vigil.left:
            raise StoreEndingError from None
        raise


def _as_ip(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(address)
    except ValueError:
        return None


def _stays_on_host(launch: Launch) -> bool:
    address = str(launch.master_addr)
    if ip := _as_ip(address):
        return ip.is_loopback
    return launch.one_host or address.lower() == "localhost"


def _dialled_address(launch: Launch) -> str:
    """Where a name can only mean this host, it is not looked up: it often does not resolve."""
    address = str(launch.master_addr)
    is_here = _stays_on_host(launch) or address.lower() == socket.gethostname().lower()
    return _LOOPBACK if is_here and not _as_ip(address) else address


def _host(launch: Launch, port: int, vigil: Vigil) -> Line | None:
    """Start the store's server, or return None if another process has the port."""
    on_host = _stays_on_host(launch)
    address = _dialled_address(launch) if on_host else _LOOPBACK
    both_families = not on_host and socket.has_dualstack_ipv6()
    timeout = timedelta(seconds=vigil.seconds)
    settings: dict[str, Any] = {"is_master": True, "timeout": timeout, "wait_for_workers": False}
    try:
        listener = socket.create_server(
            (address if on_host else "", port),
            family=socket.AF_INET6 if both_families or ":" in address else socket.AF_INET,
            dualstack_ipv6=both_families,
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise LaunchError(
                f"rank 0 cannot listen on port {port} ({error.strerror}). "
                "Set another MASTER_PORT or MASTER_ADDR."
            ) from None
        with contextlib.suppress(RuntimeError):
            # This works only if the port is held by a store that torch left in this process.
            return Line(dist.TCPStore(address, port, multi_tenant=True, **settings), keeper=0)
        return None
    _allow_open_files(_CONNECTIONS_PER_RANK * launch.world_size)
    store = dist.TCPStore(address, port, master_listen_fd=listener.detach(), **settings)
    return Line(store, keeper=0, hosted=True)


def _allow_open_files(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < connections + 512:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _reach(address: str, port: int, launch: Launch, vigil: Vigil) -> socket.socket:
    """Wait for the server to listen. TCPStore's own retries are noisy, and ignore Ctrl-C."""
    obstacle = "no answer"
    while vigil.left:
        attempt = run_aside("dial", lambda: _dial(address, port))
        while not vigil.sees_end_of(attempt) and vigil.left:
            vigil.report(_wanted(address, port, obstacle))
        if attempt.done():
            try:
                probe = attempt.result()
                # Dialling a free port of this host can connect the socket to itself.
                if probe.getsockname() != probe.getpeername():
                    return probe
                probe.close()
            except (OSError, UnicodeError) as error:
                unknown = isinstance(error, socket.gaierror | UnicodeError)
                obstacle = "the name does not resolve" if unknown else name_error(error)
        vigil.report(_wanted(address, port, obstacle))
        time.sleep(min(0.01 + vigil.waited / 20, 1.0, vigil.left))
    holder = "torchrun's agent" if launch.has_store else "rank 0"
    raise CommTimeoutError(
        f"rank {launch.rank} could not reach the store of {holder} at {address}:{port} within "
        f"{vigil.seconds:g} s ({obstacle}).\nCheck that rank 0 was started and is alive, that "
        "MASTER_ADDR is its host, and that no firewall blocks MASTER_PORT.",
        ranks=[0],
    )


def _dial(address: str, port: int) -> socket.socket:
    # Given as text, even a numeric address makes Python load its IDNA tables.
    host: Any = address.encode() if _as_ip(address) else address
    return socket.create_connection((host, port), 10)


def _wanted(address: str, port: int, obstacle: str) -> Callable[[], str]:
    return lambda: f"for rank 0's store at {address}:{port} ({obstacle})"


def _connect(probe: socket.socket, vigil: Vigil) -> Any:
    """Connect a TCPStore to the address that `probe` reached, which needs no second lookup."""
    address, port = probe.getpeername()[:2]
    timeout = timedelta(seconds=vigil.seconds)
    store = run_aside("dial", lambda: dist.TCPStore(address, port, timeout=timeout))
    patience = Vigil(max(vigil.left, STORE_PATIENCE))
    while patience.left and not patience.sees_end_of(store):
        patience.report(_wanted(address, port, "something listens there, but does not answer"))
    if store.done() and store.exception() is None:
        return store.result()
    raise _port_taken(port)


def _port_taken(port: int) -> LaunchError:
    return LaunchError(
        f"Port {port} on rank 0's host is in use by another job or program. "
        "Set MASTER_PORT to a free port on every rank."
    )


def _reach_rival(address: str, port: int) -> socket.socket:
    try:
        return socket.create_connection((address, port), STORE_PATIENCE)
    except OSError:
        raise _port_taken(port) from None


def _challenge_rival(store: Any, terms: Terms, port: int, vigil: Vigil) -> None:
    """Raise why this rank 0 cannot have the port, unless its holder is about to give it up."""
    line = Line(store, keeper=0, hosted=True)
    patience = Vigil(1.0)
    while not line.ask(lambda found: found.check(["1/open"])):
        if not patience.left:
            raise _port_taken(port)
        time.sleep(0.05)
    with contextlib.suppress(StoreEndingError):
        _follow(line, terms, vigil)


def _await_close(probe: socket.socket, port: int, vigil: Vigil) -> None:
    probe.settimeout(WAIT_SLICE)
    while vigil.left:
        try:
            probe.recv(1)
        except TimeoutError:
            vigil.report(lambda: f"for the previous world on port {port} to end")
            continue
        except OSError:
            pass
        return
    raise CommTimeoutError(
        f"rank 0 still runs the previous world on port {port} after {vigil.seconds:g} s. "
        "Every rank must shut it down before a new one starts.",
        ranks=[0],
    )
