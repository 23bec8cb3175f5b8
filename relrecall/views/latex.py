"""Tables as LaTeX that any engine compiles with the booktabs package alone. Users' text is escaped."""

import re
import unicodedata

import pandas as pd

from relrecall.errors import warn
from relrecall.views.spreadsheets import cell_text, with_named_index

_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "\N{EN DASH}": "--{}",
    "\N{MINUS SIGN}": "$-$",
    "[": "{[}",  # at a row's start, these two would belong to the line break before
    "*": "{*}",
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
}
# Beyond ASCII, pdfLaTeX's default font has these letters, and Latin ones with these accents.
_PLAIN = "ßæœøłÆŒØŁ±·…→°§\N{MULTIPLICATION SIGN}\N{EM DASH}“”\u2018\u2019"
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # those that mathematics has
_RARE_LETTER = (
    r'\providecommand{\rrletter}[3]{\ifnum0\ifdefined\Umathcode\iffontchar\font"#2 1\fi\fi>0 #1\else#3\fi}'
)
_NEEDS = (
    "Where the font lacks a letter, this table shows a Greek symbol or a code such as [U+6771]. "
    r"For the letters themselves, use XeLaTeX or LuaLaTeX with fontspec, and \setmainfont a font that has them."
)


def latex_table(frame: pd.DataFrame, caption: str | None = None) -> str:
    """With a caption, it is a float."""
    frame = with_named_index(frame)
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in frame.dtypes)
    header = [_escaped(re.sub(r"(?<=[^\W_])_(?=[^\W_])", " ", str(name))) for name in frame.columns]
    rows = [list(map(_cell, row)) for row in frame.itertuples(index=False)]
    first, *others = (" & ".join(cells) + r" \\" for cells in (header, *rows))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", first, r"\midrule", *others]
    lines += [r"\bottomrule", r"\end{tabular}"]
    if caption:
        lines = [r"\begin{table}", r"\centering", *lines, rf"\caption{{{_escaped(caption)}}}", r"\end{table}"]
    if rare := re.search(r"\\rrletter\{(.)\}", "".join(lines)):
        warn(f"LaTeX's default font has no {rare[1]!r}. {_NEEDS}")
        lines = [f"% {_NEEDS}", f"{_RARE_LETTER}%", *lines]
    return "\n".join([*lines, ""])


def _cell(value: object) -> str:
    text = _escaped(cell_text(value))
    return text if isinstance(value, str) else re.sub(r"^-(?=\d)", "$-$", text)


def _escaped(text: str) -> str:
    """A space that TeX would drop is made visible, as " Paris" and "Paris" are different tokens."""
    parts = list(map(_letter, text))
    for spaces in re.finditer(r"\A +| +\Z| {2,}", text):
        parts[spaces.start() : spaces.end()] = [r"\textvisiblespace{}"] * len(spaces[0])
    for ligature in re.finditer("-(?=[-\N{EN DASH}])|[`!?](?=`)|'(?=')|,(?=,)", text):
        parts[ligature.start()] += r"\kern0pt{}"
    return "".join(parts)


def _letter(letter: str) -> str:
    if not letter.isprintable():
        return _escaped(ascii(letter)[1:-1])
    is_accented_latin = letter < "\u0180" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", letter))
    if letter.isascii() or letter in _ESCAPES or letter in _PLAIN or is_accented_latin:
        return _ESCAPES.get(letter, letter)
    stand_in = f"{{[}}U+{ord(letter):04X}]"
    if letter in _GREEK:
        name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
        stand_in = f"$\\{name if letter.islower() else name.capitalize()}$"
    return rf"\rrletter{{{letter}}}{{{ord(letter):04X}}}{{{stand_in}}}"
