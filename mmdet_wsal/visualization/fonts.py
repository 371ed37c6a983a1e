"""Font fallback for class names in any script."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import ImageFont


def can_render_text(text: str) -> bool:
    return text.isascii() or _find_font_path(text) is not None


@cache
def load_font(text: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load a font with a glyph for each character of `text`, or else Pillow's default, which covers mainly ASCII."""
    path = None if text.isascii() else _find_font_path(text)
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@cache
def _find_font_path(text: str) -> Path | None:
    """Try Matplotlib's DejaVu Sans (Latin, Greek, Cyrillic, Hebrew and Arabic), and then the system fonts."""
    import matplotlib
    from matplotlib.font_manager import findSystemFonts
    from matplotlib.ft2font import FT2Font

    system_fonts = sorted(
        map(Path, findSystemFonts()), key=lambda path: ("Sans" not in path.name, "Regular" not in path.name, path)
    )
    for path in (Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), *system_fonts):
        with suppress(OSError, RuntimeError):  # FreeType cannot parse the file
            font = FT2Font(str(path))
            # The Last Resort font maps every code point to a placeholder glyph.
            if "lastresort" not in path.name.lower() and all(font.get_char_index(ord(char)) for char in text):
                return path
    return None
