"""The only place that starts or joins Ray.

Left to itself, a Ray head node listens on every interface and calls cloud metadata addresses, even with
usage statistics off. It skips those calls when ~/ray_bootstrap_config.yaml exists, so Ray's processes get a
private HOME that holds one. Trace any change here, and any new Ray version, as docs/cluster.md describes.
"""

import importlib.util
import ipaddress
import logging
import os
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from metamodel.errors import MetamodelError
from metamodel.workers import janitor
from metamodel.workers.users_code import users_modules

OBJECT_STORE_BYTES = 512 * 2**20  # more than this spills to the private folder
CONNECT_SECONDS = 10

_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # on any system, 0 binds Ray to loopback; read at import
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)
_DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or any Ray call made while disconnected starts a plain instance
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the whole current folder
    "RAY_task_oom_retries": "3",  # the default is for ever
}
# Whatever the user has set for other clusters: anyone on this machine can reach loopback.
_TOKEN_ONLY = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": None, "RAY_ENABLE_K8S_TOKEN_AUTH": None}
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# Ray asks a metadata address about any TPU that it detects.
_NODE: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}


@contextmanager
def embedded(cpus: int) -> Iterator[ModuleType]:
    """Start a private Ray instance on loopback, and yield the connected `ray` module."""
    ray = _import_ray(loopback=True)
    with _private_home() as settings, _connection(ray):
        with _environment(settings):
            _reread_authentication()
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                **_NODE,
                **_QUIET,
            )
        yield ray


@contextmanager
def joined(address: str, modules: Sequence[str] = ()) -> Iterator[ModuleType]:
    """Join a running cluster as one more driver, and yield the connected `ray` module."""
    loopback = check_address(address)
    runtime_env: dict[str, Any] = {"env_vars": _ONE_THREAD}
    if modules:
        needed = {*modules, *(helper for module in modules for helper in users_modules(module))}
        runtime_env["py_modules"] = sorted({_source_of(module) for module in needed})
    ray = _import_ray(loopback)
    with _connection(ray):
        # One try of about 40 s, not twenty, at a port that is open but not Ray's.
        with _environment({**_DRIVER, "RAY_gcs_server_port_wait_time_s": "1"}):
            _reread_authentication()
            try:
                ray.init(address=address, runtime_env=runtime_env, **_QUIET)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                reason = str(error).partition("\n")[0]
                raise MetamodelError(f"cannot join the Ray cluster at {address}: {reason}") from error
        yield ray


@dataclass(frozen=True)
class LoopbackCluster:
    address: str
    remove_second_node: Callable[[], None]  # abruptly, as a power cut would


@contextmanager
def loopback_cluster() -> Iterator[LoopbackCluster]:
    """Two nodes of one CPU each, for tests. While it runs, the environment names its token for drivers."""
    _import_ray(loopback=True)
    from ray.cluster_utils import Cluster

    notice_loss_soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    with _private_home() as settings:
        cluster = Cluster(shutdown_at_exit=True)  # also makes the nodes die with this process
        try:
            with _environment(settings):
                cluster.add_node(include_dashboard=False, _system_config=notice_loss_soon, **_NODE)
                second = cluster.add_node(**_NODE)
            with _environment({**_TOKEN_ONLY, "RAY_AUTH_TOKEN_PATH": settings["RAY_AUTH_TOKEN_PATH"]}):
                yield LoopbackCluster(cluster.address, lambda: cluster.remove_node(second, allow_graceful=False))
        finally:
            with _environment(settings):
                cluster.shutdown()


def check_local_start() -> None:
    if sys.platform == "win32":  # where Python ignores HOME, so Ray would not find the file that stops its calls
        raise MetamodelError("on Windows a local Ray would call cloud metadata addresses; use 0 workers, or a cluster")


def check_address(address: str) -> bool:
    """Fail unless something listens at `address`, and say whether it is on loopback."""
    # HOST:PORT only: Ray takes the word "local" as an order to start a plain instance.
    host, _, port = str(address).rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise MetamodelError(f"a Ray address is HOST:PORT, such as 10.0.0.5:6379, not '{address}'")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_SECONDS) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except OSError as error:
        raise MetamodelError(f"no Ray cluster answers at {address}: {error}") from error


def _import_ray(loopback: bool) -> ModuleType:
    wanted = "0" if loopback else "1"
    with _environment({**_DRIVER, _MULTI_NODE: wanted}):
        import ray
        from ray._private import ray_constants

    if loopback == ray_constants.ENABLE_RAY_CLUSTER:
        raise MetamodelError(
            f"Ray was already imported with settings that {'defeat' if loopback else 'force'} its binding to "
            f"loopback: set {_MULTI_NODE}={wanted} before anything imports it"
        )
    if ray.is_initialized():
        raise MetamodelError("this process is already connected to Ray, and can hold only one connection")
    return ray


@contextmanager
def _connection(ray: ModuleType) -> Iterator[None]:
    """Disconnect on the way out. That stops only the Ray processes that this connection started."""
    on_terminate = signal.getsignal(signal.SIGTERM)  # Ray installs its own handler
    try:
        yield
    finally:
        with _environment({}):
            ray.shutdown()
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)


@contextmanager
def _private_home() -> Iterator[dict[str, str | None]]:
    """A folder for all that Ray writes. Yields the environment to start Ray's processes in."""
    check_local_start()
    # Ray adds about 75 bytes to this path for its sockets, whose paths are capped at 107.
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= 16 else "/tmp"
    home = Path(tempfile.mkdtemp(prefix="mm-", dir=parent))
    with janitor.watching(home):
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (home / "token").write_text(os.urandom(32).hex())
        yield {
            **_DRIVER,
            **_ONE_THREAD,
            _MULTI_NODE: "0",
            "HOME": str(home),
            # With statistics off, a cluster's head still posts a report saying so. This is no URL, so it cannot.
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_TMPDIR": str(home),
            **_TOKEN_ONLY,
            "RAY_AUTH_TOKEN_PATH": str(home / "token"),
            "RAY_ADDRESS": None,
            "RAY_REDIS_ADDRESS": None,
            # Workers import what the driver can, also from a user site under the real HOME.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
            "PYTHONUSERBASE": site.getuserbase(),
        }


@contextmanager
def _environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Apply `settings` (None unsets), then undo them and whatever Ray itself has set."""
    before = dict(os.environ)

    def apply(values: Mapping[str, str | None]) -> None:
        for key, value in values.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value

    try:
        apply(settings)
        yield
    finally:
        apply(dict.fromkeys(os.environ) | before)


def _reread_authentication() -> None:
    """Ray caches its mode and its token for the life of the process, and the last instance's are no good."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _source_of(module: str) -> str:
    """The file or folder of the top-level package that holds `module`."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is not None and spec.submodule_search_locations:
        return next(iter(spec.submodule_search_locations))
    if spec is not None and spec.has_location and spec.origin:
        return spec.origin
    raise MetamodelError(f"cannot send '{module}' to the cluster: no such module file or package")
