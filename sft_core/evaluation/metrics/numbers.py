"""The `number` metric: whether an answer's final number equals the reference's."""

import re
from collections.abc import Callable
from fractions import Fraction

from sft_core.evaluation.metric import Case, Metric, Tally
from sft_core.evaluation.metrics.text import right_or_wrong

_DECIMAL = r"(?:\d++(?:,\d{3}(?!\d))*+(?:\.\d++)?|(?<![\w.])\.\d++)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMERAL = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z)%-])-[$€£¥₹]?)?"
    r"(?:(?P<whole>\d{1,9}) (?=\d{1,9}/\d))?"
    rf"(?P<top>{_DECIMAL})(?:/(?P<bottom>{_DECIMAL}))?"
)
_MARKER = re.compile(
    r"####(?= ?[-$]{0,2}\.?\d)(?! ?\d{1,2}[.)] \S)"  # GSM8K's, and not a numbered heading.
    # Before prose or a list, a colon opens the working.
    r"|(?:\banswer\*{0,2}:|答案[:：])(?!\**+ *+\n\s*+1[.)] \S)(?=[^\w]{0,20}+\d)"
    r"|\\boxed\{|\banswer is\b(?! not\b)|<answer>|答案[是为為]",
    re.IGNORECASE,
)
_END_OF_CLAUSE = re.compile(r"\n|\. |[,;] (?!or )|，| (?:because|since) ")
_ALTERNATIVE = re.compile(r",? or [-$]{0,2}\d")
_BRACE = re.compile(r"[{}]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?[\d.,]{1,40})\}|(\d))(?:\{([\d.,]{1,40})\}|(\d))")
_NOISE = re.compile(r"\\[!,;]|\\(?=[$%])|\^\{?\\circ\}?|(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
"""LaTeX's spaces, escapes and degrees, and the narrow or unbroken space between thousands."""
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]{0,40})\}(?:\^[23]|\^\{[23]\})?")
_DECORATION = "$€£¥₹%°*`.。:： \n"


def number_metric(applies_to: Callable[[str], bool]) -> Metric:
    def tally(case: Case) -> Tally | None:
        reference = case.reference.content
        if case.reference.calls or not applies_to(reference) or (wanted := final_number(reference)) is None:
            return None
        return right_or_wrong(case, final_number(case.generated.content) == wanted)

    return Metric("number", tally)


def states_a_number(reference: str) -> bool:
    """Whether it is one number, or ends by marking one as its answer. Prose that ends in a number does neither."""
    text = _without_latex(reference)
    marker = _last_marker(text)
    if marker is None:
        return bool(_NUMERAL.fullmatch(text.strip(_DECORATION)))
    rest = text[marker.end() :]
    return _alone(_boxed(rest) if marker[0].endswith("{") else rest.removesuffix("</answer>")) is not None


def final_number(answer: str) -> Fraction | None:
    """The one that is marked as the answer, or else the last."""
    text = _without_latex(answer)
    marker = _last_marker(text)
    rest = text[marker.end() :] if marker else ""
    if marker and marker[0].endswith("{"):
        return _alone(_boxed(rest).rpartition("=")[2])
    clause = _END_OF_CLAUSE.split(rest.lstrip(_DECORATION.replace(".", "") + ","), maxsplit=1)[0].rpartition("=")[2]
    if marked := _NUMERAL.search(clause):
        return None if _ALTERNATIVE.match(clause, marked.end()) else _value(marked)
    found = list(_NUMERAL.finditer(text))
    return _value(found[-1]) if found else None


def _without_latex(text: str) -> str:
    text = _NOISE.sub("", text.replace("−", "-").replace("{,}", ","))
    text = _LATEX_FRACTION.sub(_plain_fraction, text)
    return _LATEX_TEXT.sub(r" \1", text)


def _plain_fraction(match: re.Match[str]) -> str:
    """After a digit it is the second part of a mixed number."""
    space = " " if match.string[match.start() - 1 : match.start()].isdigit() else ""
    return f"{space}{match[1] or match[2]}/{match[3] or match[4]}"


def _last_marker(text: str) -> re.Match[str] | None:
    markers = list(_MARKER.finditer(text))
    return markers[-1] if markers else None


def _boxed(rest: str) -> str:
    """What a box holds, from the text after its opening brace."""
    depth = 1
    for brace in _BRACE.finditer(rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return rest


def _alone(text: str) -> Fraction | None:
    """The value of a text that is one number, with at most a unit of two words."""
    text = text.strip().lstrip(_DECORATION.replace(".", ""))
    if not (number := _NUMERAL.match(text)):
        return None
    unit = text[number.end() :].rstrip(_DECORATION)
    words = [word.replace("/", "") for word in unit.split()]
    is_unit = unit[:1] in ("", " ") and len(words) <= 2 and all(map(str.isalpha, words))
    return _value(number) if is_unit else None


def _value(number: re.Match[str]) -> Fraction | None:
    try:
        top, bottom = (Fraction((part or "1").replace(",", "")) for part in number.group("top", "bottom"))
        size = int(number["whole"] or 0) + top / bottom
    except (ValueError, ZeroDivisionError):  # Python refuses thousands of digits.
        return None
    return -size if number["minus"] else size
