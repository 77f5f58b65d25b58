import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from protoprop.data import View, cached_images, check_dataset, find_images, load_image
from protoprop.data.images.transforms import evaluation_view
from protoprop.data.opening import write_split
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from tests.protoprop.data import builders
from tests.protoprop.data.reading import opened

VIEW = View(16, "stretch")
ORANGE, GREY, WHITE = (250, 120, 10), (100, 100, 100), (255, 255, 255)


def flat(mode, color):
    return Image.new(mode, (20, 12), color)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "looks"),
    [
        ("grey.png", flat("L", 100), {}, GREY),
        ("black and white.png", flat("1", 1), {}, WHITE),
        ("opaque.png", flat("RGBA", (*ORANGE, 255)), {}, ORANGE),
        ("clear.png", flat("RGBA", (0, 0, 0, 0)), {}, WHITE),
        ("half clear.png", flat("LA", (0, 155)), {}, GREY),
        ("palette.gif", palette(), {}, ORANGE),
        ("clear palette.png", palette(), {"transparency": 1}, WHITE),
        ("cmyk.jpg", flat("CMYK", (5, 135, 245, 0)), {"quality": 100}, ORANGE),
        ("cmyk.tif", flat("CMYK", (5, 135, 245, 0)), {"icc_profile": b"damaged"}, ORANGE),
        ("16-bit.png", flat("I;16", 25700), {}, GREY),
        ("16-bit.tif", flat("I;16B", 25700), {}, GREY),
        ("16-bit.pgm", flat("I", 25700), {}, GREY),
        ("float.tif", flat("F", 100 / 255), {}, GREY),
        ("misnamed.jpg", flat("RGB", ORANGE), {"format": "WEBP", "lossless": True}, ORANGE),
    ],
)
def test_an_image_loads_as_it_looks(tmp_path, name, image, options, looks):
    image.save(tmp_path / name, **options)
    pixels = load_image(tmp_path / name, VIEW)
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)
    assert np.abs(pixels.astype(int) - looks).max() <= 1


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"turned.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path, exif=exif)
    with Image.open(path) as image, Image.open(path) as again:
        expected = np.asarray(ImageOps.exif_transpose(image))
        assert np.array_equal(load_image(again, VIEW), expected)
    assert np.array_equal(load_image(path, VIEW), expected)


def test_paths_images_and_arrays_give_the_same_pixels(tmp_path):
    array = np.random.default_rng(0).integers(0, 256, (30, 20, 3), dtype=np.uint8)
    Image.fromarray(array).save(tmp_path / "a.png")
    expected = load_image(tmp_path / "a.png", VIEW)
    deep = array.astype(np.uint16) * 257
    for source in (str(tmp_path / "a.png"), Image.fromarray(array), array, array / 255, deep):
        assert np.array_equal(load_image(source, VIEW), expected)


@pytest.mark.parametrize("source", [np.zeros((3, 8, 8)), np.full((8, 8), 200.0), [[0]]])
def test_a_doubtful_array_is_refused(source):
    with pytest.raises(InputError, match="An image"):
        load_image(source, VIEW)


def test_only_the_centre_crop_loses_the_ends():
    wide = np.zeros((64, 128, 3), dtype=np.uint8)
    wide[:, :16] = 255
    assert (load_image(wide, View(32, "stretch"))[:, 0] == 255).all()
    assert load_image(wide, View(32, "center")).max() == 0
    assert load_image(wide, View(32, "pad"))[:, 0, 0].tolist() == [128] * 8 + [255] * 16 + [128] * 8


def test_the_centre_crop_is_resize_256_then_crop_224():
    image = Image.fromarray(
        np.random.default_rng(0).integers(0, 256, (100, 150, 3), dtype=np.uint8)
    )
    expected = image.resize((384, 256), Image.Resampling.BILINEAR).crop((80, 16, 304, 240))
    assert np.abs(load_image(image, View(224, "center")) - np.asarray(expected, int)).max() <= 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    flat("L", 0).save(tmp_path / "huge.png")
    raw = bytearray((tmp_path / "huge.png").read_bytes())
    raw[16:24] = struct.pack(">II", side, side)
    raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
    (tmp_path / "huge.png").write_bytes(raw)
    with pytest.raises(InputError, match=r"huge\.png: more than 150,000,000 pixels"):
        load_image(tmp_path / "huge.png", VIEW)


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_damaged_exif_block_is_passed_over(tmp_path, suffix):
    NOISE.save(clean := tmp_path / f"clean.{suffix}")
    NOISE.save(odd := tmp_path / f"odd.{suffix}", exif=b"Exif\0\0made by an editor", dpi=(72, 72))
    assert np.array_equal(load_image(odd, VIEW), load_image(clean, VIEW))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, progressive):
    NOISE.save(path := tmp_path / "a.jpg", progressive=progressive)
    expected, raw = load_image(path, VIEW), path.read_bytes()
    path.write_bytes(raw[:-2])
    assert np.array_equal(load_image(path, VIEW), expected)
    for lost in (10, 100, len(raw) // 3):
        path.write_bytes(raw[:-lost])
        with pytest.raises(InputError, match=r"(?i)truncated"):
            load_image(path, VIEW)


def test_a_png_loads_whatever_is_wrong_with_its_comments(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "edited " * 10**6, zip=True)
    NOISE.save(tmp_path / "long.png", pnginfo=notes)
    NOISE.save(bad := tmp_path / "bad.png", dpi=(72, 72))
    bad.write_bytes(bad.read_bytes().replace(b"pHYs\0", b"pHYs\1"))
    for name in ("long.png", "bad.png"):
        assert np.array_equal(load_image(tmp_path / name, VIEW), load_image(NOISE, VIEW))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC, which is not read: convert it"),
        (b"\xff\x0a\0", "JPEG XL"),
        (b"8BPS\0\1", "Photoshop"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"", "an empty file"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, content, name):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=name):
        load_image(tmp_path / "a.jpg", VIEW)


def test_no_image_in_a_folder_is_left_out_without_a_word(tmp_path, caplog):
    folder = builders.folder_dataset(tmp_path) / "red_cube"
    for name in ("a.jpe", "a.jpg_large", "a", "a.jpg.bak"):
        NOISE.save(folder / name, "JPEG")
    for name in ("a.jp2", "a.tga", "a.qoi"):
        NOISE.save(folder / name)
    (folder / "a.heif").write_bytes(b"\0\0\0\x18ftypmif1")
    (folder / "a.txt").write_text("a caption")
    report = check_dataset(opened(tmp_path), open_test=True)
    assert (report.to_json()["images"], report.errors) == (36 + 6, [])
    assert report.warnings[0].startswith("Left out 2 files, such as red_cube/a.heif (HEIC")
    assert len(find_images([folder])) == 3 + 6 and "Left out 2 files" in caplog.text


def deep_dataset(root, white, kind):
    """Every other image is exposed to three quarters."""
    for number, path in enumerate(sorted(builders.folder_dataset(root).glob("*/*"))):
        with Image.open(path) as image:
            grey = np.asarray(image.convert("L"), dtype=float)
        values = grey / grey.max() * white * (0.75, 1)[number % 2]
        Image.fromarray(values.astype(kind)).save(path.with_suffix(".tif"))
        path.unlink()
    return root


@pytest.mark.parametrize(
    ("white", "kind"), [(1023, "u2"), (4095, "u2"), (65535, "u2"), (1.2, "f4"), (4095, "i4")]
)
def test_deep_images_share_one_range(tmp_path, white, kind):
    dataset = opened(deep_dataset(tmp_path, white, kind))
    view = evaluation_view(DataConfig(image_size=16), dataset)
    assert view.white == pytest.approx(white)
    assert set(cached_images(dataset.val, view).pixels.max(axis=(1, 2, 3))) == {191, 255}
    if kind != "i4":
        assert load_image(np.full((4, 4), white * 0.6 + 0.001, kind), view).max() in (152, 153)


@pytest.mark.parametrize(
    ("image", "cause"),
    [(flat("F", 0.5), "holds floats"), (flat("I", -2000), "down to"), (flat("I", 65535), "black")],
)
def test_deep_images_with_no_one_range_are_refused_until_it_is_given(tmp_path, image, cause):
    table = tmp_path / "split.csv"  # a new split would place the image anew, by its content
    write_split(DataConfig(str(deep_dataset(tmp_path, 4095, "u2"))), table)
    image.save(opened(table).train.path(0))
    with pytest.raises(InputError, match=f"{cause}.*data.white"):
        opened(table)
    assert opened(table, white=4095).white == 4095


@pytest.mark.parametrize(("white", "value"), [(None, 1023), (1023, 30000)])
def test_an_image_outside_a_models_range_is_refused(white, value):
    with pytest.raises(InputError, match="its range is unknown"):
        load_image(flat("I;16", value), View(16, "pad", white))


def test_floats_up_to_one_are_fractions_of_white_for_a_model_of_twelve_bits():
    assert load_image(flat("F", 0.6), View(16, "pad", 4095)).max() == 153


def test_twelve_bits_in_the_upper_byte_of_colour_files_are_refused(tmp_path):
    for path in builders.folder_dataset(tmp_path).glob("*/*"):
        with Image.open(path) as image:
            image.point(lambda value: value // 16).save(path)
    with pytest.raises(InputError, match="almost black"):
        opened(tmp_path, white=4095)
    assert len(opened(tmp_path, white=255).train)


def test_postscript_is_not_handed_to_an_interpreter(tmp_path):
    flat("L", 0).save(tmp_path / "a.png", format="EPS")
    with pytest.raises(InputError, match="not an image in a known format"):
        load_image(tmp_path / "a.png", VIEW)


def test_images_are_found_in_order_without_junk(tmp_path):
    for name in ("b.JPG", "a/c.png", "a/._c.png", "__MACOSX/d.png", ".DS_Store", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images([tmp_path, tmp_path / "b.JPG"]) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]
    for name, message in (("empty", "holds no images"), ("absent", "no such file")):
        with pytest.raises(InputError, match=message):
            find_images([tmp_path / name])
