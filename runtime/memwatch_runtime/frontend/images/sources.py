"""Gets an image's bytes from what a request gives: base64, or a URL or path that the operator allows."""

import asyncio
import base64
import binascii
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import httpx

from memwatch.units import MIB, format_bytes
from memwatch_runtime.frontend.errors import ApiError

MAX_FILE_BYTES = 20 * MIB
_FETCH_SECONDS = 10
_MAX_REDIRECTS = 3
# A JPEG's base64 starts with "/9j/", so a leading slash alone does not make a path.
_PATH = re.compile(r"file:|/(?!9j/)|~|\.\.?/|.*\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)


def _too_large() -> ApiError:
    return ApiError(400, f"the image is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")


class ImageSources:
    """Reads image files: from base64, from the allowed hosts, and from inside the allowed folder."""

    def __init__(self, hosts: Sequence[str], folder: Path | None) -> None:
        self._hosts = {host.lower().strip("[]") for host in hosts}
        self._folder = folder and folder.resolve()

    @staticmethod
    def is_remote(source: str) -> bool:
        return source[:8].lower().startswith(("http://", "https://"))

    def read(self, source: str) -> bytes:
        """Returns the file for a source that is not remote. It blocks."""
        if source[:5].lower() == "data:":
            header, _, source = source.partition(",")
            if not header.lower().endswith(";base64"):
                raise ApiError(400, "an image's data URL must be base64, as in data:image/png;base64,...")
        elif len(source) < 4096 and _PATH.match(source):
            path = unquote(re.sub("^file:(//)?", "", source)) if source[:5] == "file:" else source
            return self._read_file(Path(path))
        try:
            text = source.encode("ascii").translate(None, b" \t\r\n=")
            file = base64.b64decode(text + b"=" * (-len(text) % 4), altchars=b"-_", validate=True)
        except (binascii.Error, UnicodeError) as error:
            raise ApiError(400, "the image is not valid base64, a data URL or an http(s) URL") from error
        if len(file) > MAX_FILE_BYTES:
            raise _too_large()
        return file

    async def fetch(self, url: str) -> bytes:
        """Downloads a file. The URL and every redirect must be on an allowed host."""
        try:
            target = self._allowed(httpx.URL(url))
            async with asyncio.timeout(_FETCH_SECONDS):
                client = await asyncio.to_thread(httpx.AsyncClient, timeout=None)  # It reads the CA bundle.
                async with client:
                    return await self._follow(client, target)
        except TimeoutError as error:
            raise ApiError(400, f"the image did not arrive within {_FETCH_SECONDS} seconds") from error
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise ApiError(400, f"the image could not be fetched: {type(error).__name__}: {error}") from error

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            # The body is never decompressed, so the limit applies to the bytes that are held.
            async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
                if response.next_request is not None:
                    url = self._allowed(response.next_request.url)
                    continue
                if response.status_code != 200:
                    raise ApiError(400, f"the image's server answered {response.status_code}")
                file = bytearray()
                async for chunk in response.aiter_raw():
                    file += chunk
                    if len(file) > MAX_FILE_BYTES:
                        raise _too_large()
                return bytes(file)
        raise ApiError(400, f"the image's URL redirects more than {_MAX_REDIRECTS} times")

    def _allowed(self, url: httpx.URL) -> httpx.URL:
        if url.host not in self._hosts:
            raise ApiError(
                400, f"images are not fetched from {url.host[:100]!r}; --allowed-media-domains allows a host"
            )
        if not 0 < (url.port or 1) < 65536:
            raise ApiError(400, f"the image's URL has port {url.port}")
        return url

    def _read_file(self, path: Path) -> bytes:
        try:
            real = Path(os.path.realpath(self._folder / path)) if self._folder else path
            if self._folder is None or not real.is_relative_to(self._folder):
                raise ApiError(
                    400, "this path on the server is not read; --allowed-local-media-path allows a folder"
                )
            found = real.stat()
            if not stat.S_ISREG(found.st_mode):
                raise ApiError(400, "the image's path is not a file")
            if found.st_size > MAX_FILE_BYTES:
                raise _too_large()
            return real.read_bytes()
        except (OSError, ValueError) as error:
            raise ApiError(
                400, f"the image's file cannot be read: {getattr(error, 'strerror', error)}"
            ) from error
