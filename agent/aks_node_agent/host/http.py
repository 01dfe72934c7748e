"""HTTP requests and downloads via the payload's proxy, with time limits and readable failures."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from threading import Thread
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

from aks_node_agent.config.failure import Failure
from aks_node_agent.host.cancellation import Cancellation
from aks_node_agent.host.clock import Flag
from aks_node_agent.host.distros import distro_of
from aks_node_agent.host.machine import Host

if TYPE_CHECKING:
    import requests

_SILENCE_SECONDS = 15
_ANSWER_SECONDS = 45
_DOWNLOAD_SECONDS = 600
_MOST_REDIRECTS = 10
_PROGRESS_SECONDS = 2
_NOT_YET_VALID = 9  # OpenSSL's code, which a clock that is still being set can cause

T = TypeVar("T")


class NameNotResolved(Failure):
    """The server's name does not resolve."""


class NotFound(Failure):
    """The server answers that it has no such file."""


class UntrustedCertificate(Failure):
    """The server's certificate fails verification."""


def proxy_for(url: str, environment: Mapping[str, str]) -> str:
    """Return the proxy that kubelet and containerd would use for the URL, or "" for none."""
    parts = urlsplit(url)
    if not (proxy := environment.get(f"{parts.scheme}_proxy")):
        return ""
    entries = f"localhost,127.0.0.0/8,::1,{environment.get('no_proxy', '')}".lower().split(",")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if any(_excludes(entry.strip(), parts.hostname or "", port) for entry in entries):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _excludes(entry: str, name: str, port: int) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name) in ipaddress.ip_network(entry, strict=False)
    domain = entry.removesuffix(f":{port}").strip("[]").removeprefix("*.").removeprefix(".")
    return entry == "*" or (bool(domain) and f".{name}".endswith(f".{domain}"))


def server_of(url: str) -> str:
    """Return the URL's host and port, without any credentials."""
    return urlsplit(url).netloc.rpartition("@")[2]


def file_name(url: str) -> str:
    return urlsplit(url).path.rpartition("/")[2]


@contextlib.contextmanager
def request(
    host: Host,
    method: str,
    url: str,
    *,
    direct: bool = False,
    body_seconds: float = _ANSWER_SECONDS,
    silence_seconds: float = _SILENCE_SECONDS,
    **options: Any,
) -> Iterator["requests.Response"]:
    """Send one request and yield the response, whatever its status. `options` go to `requests`.

    The body is streamed, so read it inside the block. Redirects are not followed.
    """
    import requests
    import urllib3

    from aks_node_agent.host.connections import ClosableAdapter

    proxy = "" if direct else proxy_for(url, host.environment)
    if "verify" not in options:
        options["verify"] = str(host.files.path(distro_of(host).trust_bundle))
    elif not options["verify"]:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    options["proxies"] = {"all": proxy} if proxy else {}
    options["timeout"] = host.limit(_SILENCE_SECONDS), host.limit(silence_seconds)
    adapter = ClosableAdapter()
    with requests.Session() as session, host.cancellation.interrupting(adapter.hang_up):
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        session.trust_env = False
        send = partial(session.request, method, url, stream=True, allow_redirects=False, **options)
        try:
            with call_with_timeout(host.limit(_ANSWER_SECONDS), send, host.cancellation) as got:
                got.raw.enforce_content_length = True  # not the default in urllib3 1.x
                with _ending_within(min(body_seconds, host.time_left), got):
                    yield got
        except (
            requests.RequestException,
            urllib3.exceptions.HTTPError,
            ValueError,
            TimeoutError,
        ) as error:
            raise _as_failure(error, url, proxy) from error


def _ending_within(
    seconds: float, response: "requests.Response"
) -> contextlib.AbstractContextManager[None]:
    if response.raw.closed:  # the body of a redirect has been read already
        return contextlib.nullcontext()
    return shut_down_after(response.raw.fileno(), seconds)


def download(host: Host, url: str, path: str) -> None:
    """Download a URL to `path`. The file appears only when it is complete."""
    with host.files.replacing(path) as file:
        _fetch(host, url, file)


def _fetch(host: Host, url: str, file: BinaryIO) -> None:
    name, as_is = file_name(url), {"Accept-Encoding": "identity"}
    for _ in range(_MOST_REDIRECTS):
        # Redirects are followed here, since no_proxy may treat the next host differently.
        with request(host, "GET", url, headers=as_is, body_seconds=_DOWNLOAD_SECONDS) as response:
            if response.next:
                url = str(response.next.url)
            elif (status := response.status_code) == 200:
                return _save(host, response, file, f"{name} from {server_of(url)}")
            else:
                cause = f"{server_of(url)} answered HTTP {status} for {name}"
                kind = NotFound if status == 404 else Failure
                raise kind(cause, transient=is_transient(status))
    raise Failure(f"{server_of(url)} keeps redirecting the request for {name}")


def is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _save(host: Host, response: "requests.Response", file: BinaryIO, what: str) -> None:
    length = response.headers.get("Content-Length", "")
    size = int(length) if length.isdecimal() else 0
    total = f" of {size / 1e6:.0f}" if size else ""
    told = host.clock.now()
    host.progress(f"download {what}")
    for block in response.iter_content(1 << 16):
        file.write(block)
        if host.time_left <= 0:
            raise Failure(f"the time ran out in the download of {what}", transient=True)
        if host.clock.now() - told >= _PROGRESS_SECONDS:
            told = host.clock.now()
            host.progress(f"download {what}: {file.tell() / 1e6:.0f}{total} MB")


def _as_failure(error: BaseException, url: str, proxy: str) -> Failure:
    import ssl
    from http.client import IncompleteRead

    root = error
    while not isinstance(root, TimeoutError) and (deeper := root.__cause__ or root.__context__):
        root = deeper
    server = server_of(url) + (f" through the proxy {server_of(proxy)}" if proxy else "")
    if isinstance(root, ssl.SSLCertVerificationError):
        return UntrustedCertificate(
            f"the certificate of {server} is not trusted: {root.verify_message}",
            transient=root.verify_code == _NOT_YET_VALID,
        )
    if isinstance(root, socket.gaierror):
        name = urlsplit(proxy or url).hostname
        if not proxy:
            return NameNotResolved(f"{name} does not resolve: {root.strerror}", transient=True)
        reason = f"{name} does not resolve"
    elif isinstance(root, TimeoutError):
        reason = "no answer in time"
    elif isinstance(root, IncompleteRead):
        reason = "the answer was cut short"
    else:
        reason = getattr(root, "strerror", None) or str(root)
    return Failure(f"the connection to {server} failed: {reason}", transient=True)


def call_with_timeout(seconds: float, work: Callable[[], T], cancellation: Cancellation) -> T:
    """Return the work's result, or raise TimeoutError or Cancelled.

    The work runs on a thread that may be abandoned, so it must neither report nor write.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    done = Flag()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        done.set()

    with cancellation.interrupting(done.set):
        Thread(target=run, daemon=True).start()
        if not done.wait(seconds):
            raise TimeoutError
    if errors:
        raise errors.pop()
    return results.pop()


@contextlib.contextmanager
def shut_down_after(descriptor: int, seconds: float) -> Iterator[None]:
    """Shut the socket down if the block takes longer than `seconds`, then raise TimeoutError."""
    ended, cut = Flag(), []

    def watch(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            if not ended.wait(seconds):
                cut.append(True)
                connection.shutdown(socket.SHUT_RDWR)

    Thread(target=watch, args=(socket.socket(fileno=os.dup(descriptor)),), daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        if cut:  # even if the block succeeded: a shutdown may look like the end of the data
            raise TimeoutError from None
