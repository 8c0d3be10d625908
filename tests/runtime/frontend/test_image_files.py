"""Images as people really save and send them."""

import asyncio
import base64
import http.server
import random
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.images import sources
from memwatch_runtime.frontend.images.decode import FORMATS, decode
from memwatch_runtime.frontend.images.sources import ImageSources
from tests.support.vision import saved

#: Four blocks, so that every turn and flip differs.
PLAIN = Image.fromarray(
    np.array([[[255, 0, 0], [0, 0, 255]], [[255, 255, 255], [51, 102, 0]]], np.uint8)
).resize((96, 64), Image.Resampling.NEAREST)
GREY = PLAIN.convert("L")


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def white_as_transparent_black():
    pixels = np.array(PLAIN.convert("RGBA"))
    pixels[32:, :48] = 0
    return Image.fromarray(pixels)


FILES = {
    **{name: (saved(PLAIN, name), PLAIN) for name in FORMATS},
    **{
        f"rotated {name}": (saved(PLAIN.rotate(90, expand=True), name, exif=exif(6)), PLAIN)
        for name in ("JPEG", "PNG", "WEBP", "TIFF")
    },
    "mirrored": (saved(PLAIN.transpose(Image.Transpose.FLIP_LEFT_RIGHT), "JPEG", exif=exif(2)), PLAIN),
    **{
        f"alpha {name}": (saved(white_as_transparent_black(), name), PLAIN)
        for name in ("PNG", "WEBP", "GIF", "TIFF")
    },
    "palette": (saved(PLAIN.quantize(4)), PLAIN),
    "animation": (saved(PLAIN, "GIF", save_all=True, append_images=[GREY]), PLAIN),
    **{f"CMYK {name}": (saved(PLAIN.convert("CMYK"), name), PLAIN) for name in ("JPEG", "TIFF")},
    "grey": (saved(GREY), GREY),
    "grey with alpha": (saved(white_as_transparent_black().convert("LA")), GREY),
    **{
        f"16-bit {name}": (saved(Image.fromarray(np.array(GREY, np.uint16) * 257), name), GREY)
        for name in ("PNG", "TIFF")
    },
    "16-bit, zero is white": (
        saved(Image.fromarray(~(np.array(GREY, np.uint16) * 257)), "TIFF", tiffinfo={262: 0}),
        GREY,
    ),
    "unreadable EXIF": (saved(PLAIN, exif=b"Exif\0\0nonsense"), PLAIN),
    "float": (saved(Image.fromarray(np.array(GREY, np.float32) / 255), "TIFF"), GREY),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_plain_image(name):
    file, plain = FILES[name]
    ours, lossy = decode(file), name.endswith(("JPEG", "WEBP", "mirrored"))
    assert (ours.mode, ours.size) == ("RGB", plain.size)
    assert np.abs(np.array(ours, int) - np.array(plain.convert("RGB"))).mean() <= (4 if lossy else 0)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_refused_or_read_and_never_crashes(name):
    clean, rng = saved(PLAIN, name), random.Random(0)
    with pytest.raises(ApiError, match="damaged"):
        decode(clean[: len(clean) // 2])
    for _ in range(100):
        damaged = bytearray(clean)
        damaged[rng.randrange(min(200, len(clean)))] = rng.randrange(256)
        try:
            outcome = decode(bytes(damaged)).mode
        except ApiError as error:
            outcome = error.status
        assert outcome in ("RGB", 400)


@pytest.mark.parametrize("side", [8000, 100_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = saved(PLAIN)
    with pytest.raises(ApiError, match="50,000,000 pixels"):
        decode(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])


def test_other_formats_are_refused():
    with pytest.raises(ApiError, match="none of PNG"):
        decode(saved(PLAIN, "PPM"))


def test_base64_in_its_usual_spellings():
    file, read = saved(PLAIN, "JPEG"), ImageSources([], None).read
    plain = base64.b64encode(file).decode()
    spellings = [
        plain,
        f"data:image/jpeg;base64,{plain}",
        base64.encodebytes(file).decode(),
        plain.rstrip("="),
    ]
    assert {read(text) for text in [*spellings, base64.urlsafe_b64encode(file).decode()]} == {file}
    for text, named in [
        ("not base64!", "base64"),
        ("data:image/png,abc", "base64"),
        ("A" * 28_000_000, r"20\.0 MiB"),
    ]:
        with pytest.raises(ApiError, match=named):
            read(text)


def test_paths_are_read_only_inside_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "a b.png").write_bytes(b"inside")
    (tmp_path / "outside.png").write_bytes(b"outside")
    (allowed / "link.png").symlink_to(tmp_path / "outside.png")
    read = ImageSources([], allowed).read
    assert {read(path) for path in (str(allowed / "a b.png"), (allowed / "a b.png").as_uri(), "a b.png")} == {
        b"inside"
    }
    refused = [(read, path) for path in (tmp_path / "outside.png", allowed / "link.png", "../outside.png")]
    for reader, path in [*refused, (ImageSources([], None).read, allowed / "a b.png")]:
        with pytest.raises(ApiError, match="--allowed-local-media-path"):
            reader(str(path))


@pytest.fixture
def site():
    """A local server, which is `127.0.0.1` and, as a host that is not allowed, `localhost`."""
    seen, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            moves = {"/moved": "/image", "/loop": "/loop", "/away": f"http://localhost:{port}/image"}
            self.send_response(302 if self.path in moves else 404 if self.path == "/missing" else 200)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(b"x" * 5000 if self.path == "/large" else b"pixels")
            over.wait(30 * (self.path == "/slow"))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield (
            lambda path, host="127.0.0.1": asyncio.run(
                ImageSources(["127.0.0.1"], None).fetch(f"http://{host}:{port}{path}")
            ),
            seen,
        )
        over.set()
        server.shutdown()


def test_a_fetch_goes_only_to_allowed_hosts_even_after_a_redirect(site):
    fetch, seen = site
    for path, host in [("/image", "localhost"), ("/image", "127.0.0.1@localhost"), ("/away", "127.0.0.1")]:
        with pytest.raises(ApiError, match=r"'localhost'.*--allowed-media-domains"):
            fetch(path, host)
    with pytest.raises(ApiError, match="port"):
        fetch("99999/image")
    assert seen == ["/away"]
    assert fetch("/image") == fetch("/moved") == b"pixels"


@pytest.mark.parametrize(
    ("path", "named"), [("/loop", "redirects"), ("/missing", "404"), ("/large", "limit"), ("/slow", "within")]
)
def test_a_fetch_has_limits(site, monkeypatch, path, named):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(sources, "_FETCH_SECONDS", 0.5 if path == "/slow" else 30)
    with pytest.raises(ApiError, match=named):
        site[0](path)
