"""Languages: their names for prompts, and whether parallel text is in those that its prompt would name."""

import re
from functools import cache, lru_cache
from typing import Any

from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.evidence import Evidence
from sft_core.stages.ingest.schemas.options import MapOptions

_GUESSED = "ar bg bn ca cs da de el en es et fa fi fr he hi hr hu id it ja ko lt lv nl no pl pt ro ru sk sl sv sw ta te"
_GUESSED += " th tr uk ur vi zh"
_SURE_BY = 5
"""How much likelier than the second a language must be, in nats."""
_KANA = re.compile("[\u3040-\u30ff\uff66-\uff9f]")
_NO_TITLE_IN_KANJI = re.compile(r"[^\W\d_\u4e00-\u9fff々]|[\u4e00-\u9fff]{5}|[。，？！]")
_WORD = re.compile(r"[^\W\d_]{2,}")
_ENGLISH = frozenset(["the", "and", "of", "to", "is", "you", "that", "it", "with", "for", "this", "what", "are"])
_COMMONEST = (
    "der die das und ist ich nicht ein le la les est je il une el los que es una di che non het een yang dan ya"
)
_OTHERS_IN_ASCII = frozenset(_COMMONEST.split())
_JAPANESE, _FOREIGN = "documents in Japanese", "documents in another language"
_SIDES, _COLUMNS = ("src", "trg"), "columns of the sides"
_TURNS = "questions in src", "answers in tgt"


@lru_cache(maxsize=1024)
def language_name(code: str) -> str | None:
    """In English, for a tag such as fr, pt-BR or deu_Latn, or for that name itself."""
    from babel import Locale
    from babel.core import get_global

    names: dict[str, str] = dict(Locale("en").languages)
    if match := re.fullmatch(r"([A-Za-z]{2,3})(?:[-_][A-Za-z0-9]{2,4})*", code):
        return names.get(match[1].lower()) or names.get(get_global("language_aliases").get(match[1].lower(), ""))
    return code.title() if code.title() in names.values() else None


def guess_language(text: str) -> str | None:
    """None where the text is too short to tell, or is no prose. The model would name a language for any letters."""
    words = _WORD.findall(text.lower())
    if len(words) >= 20 and sum(word in _ENGLISH for word in words) > 0.12 * len(words):
        return "English"  # This spares most builds the model.
    if not _has_words(text):
        return None
    (code, best), (_, second), *_ = _identifier().rank(" ".join(dict.fromkeys(text.split())))
    is_prose = code == "en" or not "".join(words).isascii() or not _OTHERS_IN_ASCII.isdisjoint(words)
    return language_name(code) if is_prose and best - second >= _SURE_BY else None


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(_GUESSED.split())
    return identifier


def _has_words(text: str) -> bool:
    """Three different ones, or a few letters of another script."""
    words = set(_WORD.findall(text.lower()))
    return len(words) >= 3 or sum(character > "\u036f" for word in words for character in word) >= 4


def note_document(src: str, trg: str, columns: tuple[str, str] | None, evidence: Evidence) -> None:
    """Japanese of any length has kana, though a title may be all kanji. No `columns`: it is surely a translation."""
    if columns:
        _note_columns(columns, evidence)
    if _KANA.search(src):
        evidence.counts[_JAPANESE] += 1
    elif _NO_TITLE_IN_KANJI.search(src):
        evidence.counts[_FOREIGN] += 1
        evidence.sample(_SIDES[0], src + "\n")
    evidence.sample(_SIDES[1], trg + "\n")


def _note_columns(columns: tuple[str, str], evidence: Evidence) -> None:
    evidence.tally(_COLUMNS, "\0".join(columns))


def _as_columns(fields: tuple[str, str], evidence: Evidence) -> dict[str, dict[str, str]]:
    names = next(iter(evidence.tallies[_COLUMNS] or ["src\0trg"])).split("\0")
    return {"columns": dict(zip(fields, names, strict=False))}


def note_turns(questions: str, answers: str, columns: tuple[str, str], evidence: Evidence) -> None:
    """Lists in src and tgt are a chat in ERNIE's format, but could be the lines of a translation."""
    _note_columns(columns, evidence)
    for name, text in zip(_TURNS, (questions, answers), strict=True):
        evidence.sample(name, text + "\n")


def is_not_japanese(evidence: Evidence) -> bool:
    return 3 * evidence.counts[_FOREIGN] > evidence.counts[_JAPANESE]


def defaults_in_prompt(options: MapOptions) -> set[str]:
    """Those of src_lang and trg_lang that the prompt of parallel text names, and that no setting gives."""
    unset = [name for name in ("src_lang", "trg_lang") if getattr(options, name) is None]
    return {name for name in unset if options.prompt is None or f"{{{name}}}" in options.prompt.lower()}


def check_languages(evidence: Evidence, options: MapOptions) -> None:
    """Stop if a language that the prompt has by default is not the text's."""
    src, trg = (evidence.samples.get(name, "") for name in _SIDES)
    src_lang, trg_lang, defaults = options.src_lang, options.trg_lang, defaults_in_prompt(options)
    is_src_wrong = "src_lang" in defaults and is_not_japanese(evidence) and _has_words(src)
    if not (is_src_wrong or ("trg_lang" in defaults and guess_language(trg) not in (None, "English"))):
        return
    if is_src_wrong and 3 * evidence.counts[_JAPANESE] > evidence.counts[_FOREIGN]:
        raise AmbiguousError(
            f"{evidence.counts[_JAPANESE]:,} documents are in Japanese, as the prompt would say, and "
            f"{evidence.counts[_FOREIGN]:,} are not. "
            "Give each record a src_lang and a trg_lang, or each language a source.",
            [Advice("If all are Japanese", {"src_lang": "Japanese"}, is_guess=False)],
        )
    found = {
        "src_lang": src_lang or (guess_language(src) if is_not_japanese(evidence) else "Japanese"),
        "trg_lang": trg_lang or guess_language(trg),
    }
    problem = f"the prompt would say {src_lang or 'Japanese'} to {trg_lang or 'English'}, and the text is not so."
    advice = []
    if None in found.values() or found["src_lang"] == found["trg_lang"]:
        problem += " For a translation, name its languages in src_lang and trg_lang."
    else:
        advice.append(Advice("If it is a translation", found))
    if _COLUMNS in evidence.tallies:
        as_chat = _as_columns(("prompt", "completion"), evidence)
        advice.append(Advice("If they are a prompt and its answer", as_chat, is_guess=None not in found.values()))
    raise AmbiguousError(problem, advice)


def check_turns(evidence: Evidence) -> None:
    src, trg = (guess_language(evidence.samples.get(name, "")) for name in _TURNS)
    if src and trg and src != trg:
        as_lines = _as_columns(_SIDES, evidence) | {"src_lang": src, "trg_lang": trg}
        as_chat = _as_columns(("prompt", "completion"), evidence)
        raise AmbiguousError(
            f"its lists of turns are in two languages, {src} and {trg}.",
            [Advice("If they are the lines of a translation", as_lines), Advice("If they are a chat", as_chat)],
        )
