"""Reading one recording or image, in the forms that people bring."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from conftest import picture, sound
from PIL import Image, ImageFile

import data

pytestmark = pytest.mark.usefixtures("work")


def audio(name, samples, rate=44100, **options):
    soundfile.write(name, samples, rate, **options)
    assert data.is_media(name, "audio")
    return data.read_file(name, "audio").astype(np.float32)


def image(name, content, **options):
    content.save(name, **options)
    assert data.is_media(name, "image")
    (pixels,) = data.read_file(name, "image")
    assert (pixels.shape, pixels.dtype) == ((32, 32, 3), np.uint8)
    return pixels.astype(int)


@pytest.mark.parametrize("suffix", ["wav", "flac", "aiff", "au", "caf", "w64", "ogg", "mp3"])
def test_audio_containers(suffix):
    samples = sound(1, 0, 1)
    difference = audio(f"clip.{suffix}", samples)[:40] - data.log_mel([samples])[:40]
    assert np.abs(difference[:, :55]).mean() < (0.3 if suffix in ("ogg", "mp3") else 0.002)


def test_channels_are_averaged():
    channels = np.stack([sound(k % 3, k) for k in range(6)], 1)
    np.testing.assert_allclose(audio("six.wav", channels, subtype="FLOAT"), data.log_mel([channels.mean(1)]), atol=0.01)


@pytest.mark.parametrize("rate", [8000, 44100, 384_000])
@pytest.mark.parametrize("length", [1, 100, (1 << 17) + 1])
def test_silence_of_any_length_is_finite(length, rate):
    rows = audio("silence.wav", np.zeros(length), rate)
    assert len(rows) == pytest.approx(1 + length / rate * 44100 / 1024, abs=1, rel=0.005)
    assert np.isfinite(rows).all()


@pytest.mark.parametrize(
    ("samples", "reason"), [([], "no samples"), ([0, np.nan], "not finite"), ([np.inf], "not finite")]
)
def test_unusable_audio_is_named(samples, reason):
    with pytest.raises(data.InputError, match=f"bad.wav: .*{reason}"):
        audio("bad.wav", np.array(samples), subtype="FLOAT")


def test_audio_past_the_limit_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *_, **__: pytest.fail("it was decoded"))
    with pytest.raises(data.InputError, match="day.wav: .*limit of 24 hours"):
        audio("day.wav", np.zeros(24 * 3600 + 1), rate=1)


@pytest.mark.parametrize("suffix", ["png", "bmp", "tif", "ppm", "webp", "jpg", "gif"])
def test_image_containers(suffix):
    pixels = picture(1, 0)
    read = image(f"a.{suffix}", Image.fromarray(pixels), lossless=True, quality=98, subsampling=0)
    assert np.abs(read - pixels).mean() <= (8 if suffix in ("jpg", "gif") else 0)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I", "F"])
def test_image_modes(mode):
    pixels = np.tril(np.full((32, 32), 255, np.uint8))
    assert (image("a.tif", Image.fromarray(pixels).convert(mode)) == pixels[..., None]).all()


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "CMYK"), ("a.png", "P"), ("a.jpg", "RGB")])
@pytest.mark.parametrize("size", [(1, 1), (3, 700), (2000, 1500)])
def test_any_size_keeps_its_colour(name, mode, size):
    assert np.abs(image(name, Image.new("RGB", size, (204, 51, 102)).convert(mode)) - [204, 51, 102]).max() <= 2


def test_transparency_is_laid_on_white():
    assert (image("a.png", Image.new("RGBA", (8, 8), (255, 0, 0, 51))) == [255, 204, 204]).all()
    assert (image("a.gif", Image.new("P", (8, 8)), transparency=0) == 255).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_rotation_is_applied(name):
    upright, exif = Image.fromarray(picture(0, 0)).resize((900, 600)), Image.Exif()
    exif[0x0112] = 6
    turned = image(name, upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.abs(turned - image("upright.png", upright)).mean() < 2


def test_an_image_past_the_limit_is_refused_from_its_header(monkeypatch):
    Image.new("L", (1, 1)).save("huge.png")
    png = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", 20_000, 20_000) + png[24:29]
    Path("huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(data.InputError, match="huge.png: 20000 x 20000 is past the limit"):
        data.read_file("huge.png", "image")


@pytest.mark.parametrize("value", [-5, 1e6, np.nan])
def test_a_float_image_in_no_known_range_is_refused(value):
    with pytest.raises(data.InputError, match="a.tif: its values are outside"):
        image("a.tif", Image.new("F", (4, 4), value))


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_a_float_image_may_overshoot_its_range(white):
    ramp = np.tile(np.linspace(-0.03, 1.03, 32, dtype=np.float32), (32, 1))
    assert np.abs(image("a.tif", Image.fromarray(white * ramp))[..., 0] - 255 * ramp.clip(0, 1)).max() <= 1


@pytest.mark.parametrize(("peak", "dtype"), [(1023, np.uint16), (4095, np.uint16), (4095, np.int32), (3, np.float32)])
def test_an_image_that_would_turn_black_is_refused(peak, dtype):
    with pytest.raises(data.InputError, match=f"a.tif: its values run from 0 to {peak},.*rescaling"):
        image("a.tif", Image.fromarray(peak * np.eye(8, dtype=dtype)))


def test_a_flac_file_with_no_length_is_not_called_too_long():
    soundfile.write("piped.flac", sound(0, 0, 1), 44100)
    flac = bytearray(Path("piped.flac").read_bytes())
    flac[22:26] = bytes(4)  # the sample count of STREAMINFO
    Path("piped.flac").write_bytes(flac)
    with pytest.raises(data.InputError, match="piped.flac: .*does not give its length"):
        data.read_file("piped.flac", "audio")


def test_a_truncated_image_is_refused():
    image("a.png", Image.fromarray(picture(0, 0)))
    Path("a.png").write_bytes(Path("a.png").read_bytes()[:1500])
    with pytest.raises(data.InputError, match="a.png: .*truncated"):
        data.read_file("a.png", "image")
