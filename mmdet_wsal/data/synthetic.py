"""Synthetic breast ultrasound phantoms, for the demo and for tests. They are no substitute for real data.

A phantom is an echogenicity map in decibels (skin, fat, gland, muscle and optionally a mass), attenuated along the
beam, multiplied by random scatterers, blurred by the probe's point spread function and log-compressed.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.imaging.grayscale import GrayImage

FloatMap = NDArray[np.floating]  # (height, width)

_LABEL_CYCLE = ("benign", "malignant", NORMAL, "benign", "malignant")


@dataclass(frozen=True)
class Phantom:
    pixels: GrayImage
    mask: NDArray[np.bool_]


def write_phantoms(directory: Path, count: int, *, seed: int, hard: bool = False) -> None:
    """Write `count` phantoms into one subdirectory per label, with masks as STEM_mask.png. 20% are normal."""
    for index in range(count):
        label = _LABEL_CYCLE[index % len(_LABEL_CYCLE)]
        phantom = make_phantom(label, np.random.default_rng([seed, index]), hard=hard)
        (directory / label).mkdir(parents=True, exist_ok=True)
        stem = f"phantom-{seed}-{index:05d}"
        Image.fromarray(phantom.pixels).save(directory / label / f"{stem}.png", compress_level=1)
        if label != NORMAL:
            Image.fromarray(phantom.mask).save(directory / label / f"{stem}_mask.png")


def make_phantom(
    label: str, rng: np.random.Generator, size: tuple[int, int] = (320, 256), *, hard: bool = False
) -> Phantom:
    """Generate a "benign" oval mass, a "malignant" spiculated mass or normal tissue, of `size` (width, height).

    With `hard`, vessels are added as distractors, and the mass may be small, low in contrast or hyperechoic.
    """
    # Both axes are in units of the image height.
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float32) / size[1]
    decibels = _generate_tissue(y, rng)
    if hard:
        decibels = _add_vessels(decibels, x, y, rng)
    mask = np.zeros(y.shape, dtype=bool)
    if label != NORMAL:
        is_malignant = label == "malignant"
        radius = rng.uniform(0.06 if hard else 0.1, 0.18)
        distance = _generate_mass_distance_map(x, y, radius, rng, is_malignant=is_malignant)
        mask = distance < 1
        mass_decibels = rng.choice([-16, -8, 8]) + rng.uniform(-2, 2) if hard else rng.uniform(-19, -13)
        decibels = _add_mass(decibels, distance, mass_decibels, rng, is_malignant=is_malignant)
    attenuation = rng.uniform(3, 9) * y
    return Phantom(_render_b_mode(decibels - attenuation, rng), mask)


def _generate_noise(shape: tuple[int, ...], row_count: int, column_count: int, rng: np.random.Generator) -> FloatMap:
    """Return smooth noise: a `row_count` × `column_count` Gaussian grid, upsampled to `shape`."""
    grid = Image.fromarray(rng.standard_normal((row_count, column_count), dtype=np.float32))
    return np.asarray(grid.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))


def _generate_tissue(y: FloatMap, rng: np.random.Generator) -> FloatMap:
    """Return the echogenicity of layered normal tissue, in decibels."""
    warp = 0.13 * _generate_noise(y.shape, 3, 4, rng) + 0.04 * _generate_noise(y.shape, 6, 12, rng)
    depth = y + y.clip(max=0.3) * warp
    # The depth at which each layer ends.
    skin_end = rng.uniform(0.04, 0.06)
    fat_end = rng.uniform(0.16, 0.3)
    gland_end = rng.uniform(0.68, 0.85)
    skin_knots = (0, 0.012, 0.02, skin_end - 0.01, skin_end, skin_end + 0.02)
    knots = (*skin_knots, fat_end, fat_end + 0.05, gland_end - 0.1, gland_end, gland_end + 0.03, 1)
    layers = np.interp(depth, knots, (8, 7, 0, 2, 8, -7, -6, 3, 1, -1, -8, -9))
    # Ligaments and muscle fibers are streaks that follow the layers.
    row_indices = (depth.clip(0, 1) * (len(y) - 1)).astype(np.intp)
    streaks = np.take_along_axis(_generate_noise(y.shape, 56, 9, rng), row_indices, axis=0)
    fascia = 7 * np.exp(-(((depth - gland_end) / 0.009) ** 2))
    lobules = 2 * _generate_noise(y.shape, 12, 7, rng) + 1.4 * _generate_noise(y.shape, 36, 22, rng)
    return layers + fascia + lobules + 1.2 * streaks + 4 * (streaks - 0.7).clip(min=0)


def _add_vessels(decibels: FloatMap, x: FloatMap, y: FloatMap, rng: np.random.Generator) -> FloatMap:
    for _ in range(rng.integers(1, 4)):
        offset = x + 1j * y - complex(rng.uniform(0, x.max()), rng.uniform(0.2, 0.9))
        offset *= np.exp(1j * rng.uniform(-0.8, 0.8))
        distance = np.hypot(offset.real / rng.uniform(0.08, 0.25), offset.imag / rng.uniform(0.02, 0.04))
        decibels = decibels - 16 * (3 - 3 * distance).clip(0, 1)
    return decibels


def _generate_mass_distance_map(
    x: FloatMap, y: FloatMap, radius: float, rng: np.random.Generator, *, is_malignant: bool
) -> FloatMap:
    """Sample a mass contour, and return each pixel's distance from its center, normalized to 1 on the contour."""
    aspect = rng.uniform(0.9, 1.1) if is_malignant else rng.uniform(1.15, 1.45)
    center = complex(rng.uniform(0.27, 0.73) * x.max(), rng.uniform(0.32, 0.56))
    offset = (x + 1j * y - center) * np.exp(1j * rng.uniform(-0.25, 0.25))
    local_x = offset.real / (radius * aspect)
    local_y = offset.imag * aspect / radius
    angles = np.linspace(-np.pi, np.pi, 361)
    contour = np.ones_like(angles)
    for harmonic in range(2, 7):
        contour += (0.16 if is_malignant else 0.05) / harmonic * np.cos(harmonic * angles + rng.uniform(0, 2 * np.pi))
    if is_malignant:
        spicule_count = int(rng.integers(9, 15))
        contour *= 0.78
        tip_angles = (np.arange(spicule_count) + rng.uniform(-0.35, 0.35, spicule_count)) * 2 * np.pi / spicule_count
        for tip_angle in tip_angles:
            delta = np.abs(angles % (2 * np.pi) - tip_angle % (2 * np.pi))
            contour += rng.uniform(0.2, 0.55) * (1 - np.minimum(delta, 2 * np.pi - delta) / 0.22).clip(min=0) ** 1.5
    return np.hypot(local_x, local_y) / np.interp(np.arctan2(local_y, local_x), angles, contour)


def _add_mass(
    decibels: FloatMap, distance: FloatMap, mass_decibels: float, rng: np.random.Generator, *, is_malignant: bool
) -> FloatMap:
    alpha = ((1 - distance) / (0.16 if is_malignant else 0.06) + 0.6).clip(0, 1)
    alpha = gaussian_filter(alpha, (1, 2) if is_malignant else (0.5, 1.5))
    core = mass_decibels + (2.5 if is_malignant else 0.8) * _generate_noise(distance.shape, 24, 24, rng)
    # Malignant: a thick echogenic halo and posterior shadowing. Benign: a thin capsule and posterior enhancement.
    rim = 4 * np.exp(-(((distance - 1.1) / (0.3 if is_malignant else 0.07)) ** 2))
    path_length = gaussian_filter(alpha.cumsum(axis=0), (0, 3))
    posterior = (-rng.uniform(4, 11) if is_malignant else rng.uniform(3, 7)) * path_length / path_length.max()
    return alpha * core + (1 - alpha) * (decibels + rim + posterior)


def _render_b_mode(decibels: FloatMap, rng: np.random.Generator) -> GrayImage:
    """Apply Rayleigh-distributed speckle, blurred more laterally than axially, and log-compress to 8 bits."""
    scatterers = rng.standard_normal((2, *decibels.shape), dtype=np.float32)
    echo = gaussian_filter(scatterers, (0, 0.6, rng.uniform(1.3, 2)))
    power = (echo**2).sum(axis=0)
    power *= 10 ** (decibels / 10) / power.mean()
    level = 10 * np.log10(gaussian_filter(power, (0.7, 1.1)) + 1e-3) + rng.uniform(-2, 2)
    return (255 * ((level + 30) / 44).clip(0, 1) ** 1.6).astype(np.uint8)
