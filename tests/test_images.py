import struct
import zlib

import numpy as np
import pytest
from helpers import save_noise_image
from PIL import Image, ImageCms, ImageDraw

import vicl
from vicl.core.errors import ViclError
from vicl.data import images
from vicl.data.images import load_image, load_image_ref, make_image_ref
from vicl.icl.data_validation import check_data

WHITE, BLACK, RED = (255, 255, 255), (0, 0, 0), (255, 0, 0)


def is_close(pixel, colour, tolerance=6):
    return np.abs(np.subtract(pixel, colour)).max() <= tolerance


@pytest.mark.parametrize(("orientation", "red_at"), [(1, (64, 192)), (2, (448, 192)), (6, (320, 64))])
def test_load_image_applies_exif_orientation(tmp_path, orientation, red_at):
    image, exif = Image.new("RGB", (128, 64), "blue"), Image.Exif()
    image.paste("red", (0, 0, 32, 32))
    exif[0x0112] = orientation
    image.save(tmp_path / "a.jpg", exif=exif, quality=95)
    loaded_image = load_image(tmp_path / "a.jpg")
    corners = [(64, 192), (448, 192), (320, 64), (192, 448)]
    assert [point for point in corners if is_close(loaded_image.getpixel(point), RED)] == [red_at]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_load_image_composites_transparency_on_white(tmp_path, mode):
    image = Image.new(mode, (64, 64), 0)
    ImageDraw.Draw(image).circle((32, 32), 20, fill=1 if mode == "P" else "black")
    if mode == "P":
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
    image.save(tmp_path / "a.png")
    loaded_image = load_image(tmp_path / "a.png")
    assert (loaded_image.getpixel((256, 256)), loaded_image.getpixel((5, 5))) == (BLACK, WHITE)


GREY = (128, 128, 128)


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "colour"),
    [
        ("CMYK", (0, 255, 255, 0), "jpg", RED),
        ("CMYK", (0, 255, 255, 0), "tiff", RED),
        ("1", 0, "png", BLACK),
        ("L", 128, "pgm", GREY),
        ("I;16", 32896, "png", GREY),
        ("I;16B", 32896, "tiff", GREY),
        ("I", 32896, "tiff", GREY),
        ("I", 128, "tiff", GREY),
        ("F", 0.5, "tiff", GREY),
        ("F", float("nan"), "tiff", BLACK),
        ("YCbCr", (76, 85, 255), "jpg", RED),
        ("LAB", (137, 128, 128), "tiff", GREY),
        ("PA", (0, 0), "tiff", WHITE),
        ("RGBA", (255, 0, 0, 255), "webp", RED),
        ("RGB", RED, "gif", RED),
        ("RGB", RED, "bmp", RED),
    ],
)
def test_load_image_converts_every_mode_to_rgb(tmp_path, mode, value, suffix, colour):
    Image.new(mode, (16, 16), value).save(path := tmp_path / f"a.{suffix}")
    loaded_image = load_image(path)
    assert (loaded_image.mode, loaded_image.size) == ("RGB", (512, 512)) and is_close(
        loaded_image.getpixel((256, 256)), colour
    )


def test_load_image_pads_to_square_and_uses_first_frame(tmp_path):
    frames = [Image.new("RGB", (40, 10), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    assert np.flatnonzero((np.asarray(load_image(tmp_path / "a.gif"))[:, 0] == RED).all(axis=1)).size == 128


def test_image_ref_identity_depends_on_pixels(tmp_path):
    original_ref = make_image_ref(save_noise_image(tmp_path / "a.png", 0))
    assert make_image_ref(save_noise_image(tmp_path / "b.bmp", 0)) == original_ref
    assert make_image_ref(save_noise_image(tmp_path / "a.png", 1)) != original_ref
    with pytest.raises(ViclError, match="changed during the run"):
        load_image_ref(original_ref)


def test_image_loading_rejects_corrupt_missing_and_oversized_files(tmp_path, monkeypatch):
    png_bytes = save_noise_image(tmp_path / "whole.png", 77).read_bytes()
    (tmp_path / "cut.png").write_bytes(png_bytes[: len(png_bytes) // 2])
    (tmp_path / "empty.png").touch()
    for name, reason in [("cut.png", "truncated"), ("empty.png", "not a format"), ("gone.png", "does not exist")]:
        with pytest.raises(ViclError, match=reason):
            make_image_ref(tmp_path / name)
    monkeypatch.setattr(images, "MAX_PIXELS", 64 * 64 - 1)
    with pytest.raises(ViclError, match="megapixels"):
        load_image(tmp_path / "cut.png")


def make_swapped_profile():
    """Return a renamed sRGB profile with the red and green primaries swapped."""
    content = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    content = content.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    return content.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("RGB", "png"), ("RGBA", "png"), ("P", "png")])
def test_load_image_applies_icc_profile(tmp_path, mode, suffix):
    image = Image.new("RGB", (64, 64), "red").convert(mode)
    if mode == "RGBA":
        image.paste((0, 0, 0, 0), (0, 0, 16, 16))
    image.save(path := tmp_path / f"a.{suffix}", icc_profile=make_swapped_profile())
    assert is_close(load_image(path).getpixel((256, 256)), (0, 255, 0))
    assert is_close(load_image(path).getpixel((9, 9)), WHITE) == (mode == "RGBA")


def test_load_image_ignores_srgb_and_corrupt_icc_profiles(tmp_path):
    untagged_path, srgb_profile = (
        save_noise_image(tmp_path / "plain.png", 0),
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
    )
    for index, profile in enumerate([srgb_profile, make_swapped_profile()[:200], b"junk"]):
        Image.open(untagged_path).save(path := tmp_path / f"{index}.png", icc_profile=profile)
        assert make_image_ref(path) == make_image_ref(untagged_path)


def write_16_bit_png(path, value, channel_count):
    """Pillow cannot write 16-bit color, so the chunks are written here."""

    def make_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 4, 4, 16, {1: 0, 3: 2}[channel_count], 0, 0, 0)
    pixels = (b"\0" + struct.pack(">H", value) * 4 * channel_count) * 4
    chunks = make_chunk(b"IHDR", header) + make_chunk(b"IDAT", zlib.compress(pixels)) + make_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_count", [10, 12, 14])
def test_load_image_refuses_few_bits_in_a_16_bit_png(tmp_path, bit_count, channel_count):
    with pytest.raises(ViclError, match=rf"dark.png.*uses only {bit_count}.*Convert it to 8 bits"):
        load_image(write_16_bit_png(tmp_path / "dark.png", 2**bit_count - 1, channel_count))
    for value, expected in [(0, BLACK), (32896, GREY)]:
        assert load_image(write_16_bit_png(tmp_path / "valid.png", value, channel_count)).getpixel((9, 9)) == expected


@pytest.mark.parametrize("mode", ["I;16", "I;16B", "I", "F"])
def test_load_image_refuses_12_bit_values_in_a_tiff(tmp_path, mode):
    Image.new(mode, (8, 8), 4095).save(tmp_path / "dark.tiff")
    with pytest.raises(ViclError, match="uses only 12"):
        load_image(tmp_path / "dark.tiff")


def test_data_check_and_evaluate_name_a_12_bit_image(birds, fake):
    write_16_bit_png(birds / "03.png", 4095, channel_count=1)
    assert any("03.png" in str(problem) and "8 bits" in str(problem) for problem in check_data(birds, shots=0)[1])
    with pytest.raises(ViclError, match=r"03\.png.*Convert it to 8 bits"):
        vicl.evaluate(fake.model, birds, shots=0, progress=False)
