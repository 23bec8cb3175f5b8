"""Small copies of fonts, which make a PDF cheap to write.

matplotlib cuts a font down to the letters that a PDF uses, and parses all of the font each time. For DejaVu Sans
that takes longer than the drawing. So the common letters are cut out once, with their kerning and ligatures.
"""

import functools
import tempfile
from pathlib import Path

from fontTools import subset  # type: ignore[import-untyped]
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_ASCII = "".join(map(chr, range(0x20, 0x7F)))
COMMON_LETTERS = frozenset(
    _ASCII + "\n±·…→\N{MULTIPLICATION SIGN}\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}"
)


def use_small_fonts(figure: Figure) -> None:
    """Set each text of common letters in its font's small copy. The figure must be drawn, so that it has ticks."""
    for text in figure.findobj(Text):
        if text.get_text() and COMMON_LETTERS.issuperset(text.get_text()):
            whole = text.get_fontproperties()
            small = whole.copy()  # matplotlib's caches hold the original as a key
            small.set_file(_small_copy(font_manager.findfont(whole)))
            text.set_fontproperties(small)


def _small_copy(whole: str) -> Path:
    path = Path(_folder().name, Path(whole).name)
    if not path.exists():
        options = subset.Options(glyph_names=True, notdef_outline=True, legacy_kern=True, name_IDs=["*"])
        options.drop_tables += ["FFTM", "MATH"]
        subsetter = subset.Subsetter(options)
        subsetter.populate(text="".join(COMMON_LETTERS))
        path.parent.mkdir(exist_ok=True)
        with subset.load_font(whole, options) as font:
            subsetter.subset(font)
            font.save(path)
    return path


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="relrecall-fonts-", ignore_cleanup_errors=True)
