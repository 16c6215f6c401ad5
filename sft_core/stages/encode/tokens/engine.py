"""Text to ids and masks.

`tokenizers` defines the result. fastokens is some 20 times faster and does the work where it agrees: on a fixed probe
when it loads, on the first text of a partition, and on one text in about every megabyte. It gives no offsets, so the
width of each token stands in for them, in the rows where the widths add up to the text.
"""

import contextlib
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np
import orjson
import tokenizers

from sft_core.data.marked import mark
from sft_core.data.rows import Int32, Int64, offsets_of
from sft_core.stages.base import RestartPartitionError
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.tokens.controls import Controls
from sft_core.stages.encode.tokens.digits import load_fast
from sft_core.stages.encode.tokens.widths import BYTE_SPELLINGS, CHARACTER, token_widths

Parts = list[str]
"""The text of a row, cut into an odd number of parts: untrained, trained, untrained and so on."""

_PROBE = "He's said:  1234567 ≠ 3.14!\r\n\n\t Ünï e\u0301 日本語です。 Привет 👩‍🔬 \n x  1\n\n2 ²  "
_NOT_IN_UTF8 = bytes([0xC0, 0xC1, *range(0xF5, 0x100)])
_AUDIT_TOKENS = 1 << 18
_AUDIT_CHARACTERS = 4096
"""Of a longer text only the start is audited, since it could be most of the work."""


class Engine:
    def __init__(self, tokenizer_json: str, fast: bool = True, real_tokens: tuple[str, ...] = ()) -> None:
        """`real_tokens` are special tokens that are never spelled out."""
        self.real_tokens = real_tokens
        tokenizer_json = _made_ordinary(tokenizer_json, real_tokens) if real_tokens else tokenizer_json
        with ThreadPoolExecutor(1) as thread:  # fastokens loads without the GIL.
            loading = thread.submit(load_fast, tokenizer_json) if fast else None
            self._plain = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._plain.post_processor = None  # It would trim spaces off the offsets.
        self._lock = threading.Lock()
        self._until_audit = 0
        self.added = list(self._plain.get_added_tokens_decoder().values())
        self._added_ids = set(self._plain.get_added_tokens_decoder())
        self._fast = self._if_it_agrees(loading) if loading else None
        steps = _steps(self._plain.normalizer) + _steps(self._plain.pre_tokenizer)
        self._byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self._adds_prefix_space = any(step["type"] in ("Prepend", "Metaspace") for step in steps)
        measurable = self._fast and all(map(_keeps_text, steps))
        self._widths = token_widths(self._plain, self._byte_level, self._adds_prefix_space) if measurable else None
        self._is_added = np.zeros(0 if self._widths is None else len(self._widths), bool)
        if self._widths is not None:
            self._is_added[list(self._added_ids)] = True

    @property
    def decoder(self) -> tokenizers.Tokenizer:
        """Only for turning ids into text."""
        return self._plain

    def token_id(self, token: str) -> int | None:
        found = self._plain.token_to_id(token)
        return None if found is None else int(found)

    def ids(self, texts: Sequence[str], as_text: bool = False) -> Rows:
        """Unmarked ids. With `as_text`, special tokens in the texts are spelled out like any other text."""
        fast = self._fast
        if fast is None:
            return self._plain_ids(texts, as_text)
        rows = None
        if not self._holds_missing_byte(texts):
            with contextlib.suppress(ValueError):
                rows = _fast_ids(fast, texts, as_text)
        if rows is None:  # Only the texts at fault take the slow way.
            if len(texts) == 1:
                return self._plain_ids(texts, as_text)
            half = len(texts) // 2
            return Rows.concat([self.ids(texts[:half], as_text), self.ids(texts[half:], as_text)])
        self._until_audit -= len(rows.tokens)
        if self._until_audit <= 0 and texts:
            self._audit(texts[0], rows[0], as_text)
        return rows

    def may_lose_text(self, texts: Iterable[str]) -> bool:
        """A quick test for characters that the vocabulary cannot write, which rules out most texts and tokenizers."""
        if self._byte_level:
            return self._holds_missing_byte(texts)
        return not getattr(self._plain.model, "byte_fallback", False)

    @cached_property
    def _missing_bytes(self) -> bytes:
        """Those of UTF-8 that a byte-level vocabulary has no token for. SmolLM2's lacks some control characters."""
        spellings = enumerate(BYTE_SPELLINGS if self._byte_level else "")
        return bytes(
            byte for byte, spelling in spellings if byte not in _NOT_IN_UTF8 and self.token_id(spelling) is None
        )

    def _holds_missing_byte(self, texts: Iterable[str]) -> bool:
        data = b"".join([text.encode("utf-8", "ignore") for text in texts]) if self._missing_bytes else b""
        return any(byte in data for byte in self._missing_bytes)

    def can_write(self, character: str) -> bool:
        with self._reference(True) as plain:
            with_it, without = (plain.encode(text).ids for text in (f"a{character}a", "aa"))
            text = plain.decode(with_it, skip_special_tokens=False)
        unknown = getattr(self._plain.model, "unk_token", None) or "<unk>"
        return (
            with_it != without
            and text != "aa"
            and unknown not in text
            and text.count("\ufffd") <= (character == "\ufffd")
        )

    def audit_next_batch(self) -> None:
        self._until_audit = 0

    def _audit(self, text: str, ids: Int32, as_text: bool) -> None:
        self._until_audit = _AUDIT_TOKENS
        if len(text) > _AUDIT_CHARACTERS:
            text = text[:_AUDIT_CHARACTERS]
            ids = _fast_ids(self._fast, [text], as_text).tokens
        if not np.array_equal(ids, self._plain_ids([text], as_text).tokens):
            self._fast = None
            raise RestartPartitionError(
                "fastokens gave other ids than `tokenizers`, so some of the data was encoded again without it. "
                "That is slower, and exact."
            )

    def marked(self, drafts: Sequence[Parts]) -> Rows:
        """Tokenize each row whole. A token is trained if it overlaps a trained part."""
        if self._fast is None or self._widths is None or not drafts:
            return self._marked_by_offsets(drafts)
        texts = ["".join(parts) for parts in drafts]
        rows = self.ids(texts)
        counts = np.fromiter(map(len, drafts), np.int64, len(drafts))
        row_parts = offsets_of(counts)  # [rows + 1]
        sizes = np.fromiter(map(len, chain.from_iterable(drafts)), np.int64, row_parts[-1])
        part_edges = CHARACTER * offsets_of(sizes)  # [parts + 1]
        edges, exact = self._token_edges(rows, self._widths, np.diff(part_edges[row_parts]))
        if self._plain.normalizer is not None:
            exact &= [text.isascii() or unicodedata.is_normalized("NFC", text) for text in texts]
        if not self._byte_level:  # SentencePiece cannot tell this character from a space.
            exact &= ["▁" not in text for text in texts]

        row = np.repeat(np.arange(len(drafts)), counts)  # [parts]
        part = np.flatnonzero(((np.arange(len(row)) - row_parts[row]) % 2 == 1) & exact[row])  # [trained parts]
        row = row[part]
        shift = edges[rows.offsets[row]] - part_edges[row_parts[row]]
        start, end = part_edges[part] + shift, part_edges[part + 1] + shift
        # A prefix space on its own has no width. It goes with the text after it.
        first = np.minimum(np.searchsorted(edges, start, "left"), np.searchsorted(edges, start, "right") - 1)
        last = np.searchsorted(edges, end, "left")
        bounds = np.maximum.accumulate(np.r_[0, np.column_stack([first, last]).ravel(), len(rows.tokens)])
        trained = np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))
        seams = np.bincount(row[edges[first] < start], minlength=len(drafts)).astype(np.int32)
        redone = {(n, n + 1): self._marked_by_offsets([drafts[n]]) for n in np.flatnonzero(~exact).tolist()}
        marked = Rows(mark(rows.tokens, trained), rows.offsets, seams)
        return marked.splice(redone) if redone else marked

    def marked_escaped(self, parts: Parts, controls: Controls) -> Rows:
        """A row with typed control tokens, cut at each as `apply_chat_template(sanitize_control_tokens=True)` does."""
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        newline = self._plain_ids(["\n"], False).tokens.tolist()
        for position, text, typed in controls.pieces("".join(parts)):
            if typed:
                found = self._spell(text, newline)
                spans = [(position, position + 2)] * len(found)
            else:
                # After a newline, SentencePiece adds no prefix space, which text in mid-row must not get.
                with self._reference(False) as plain:
                    encoding, skip, shift = plain.encode("\n" + text), len(newline), position - 1
                    if position == 0 or encoding.ids[:skip] != newline:
                        encoding, skip, shift = plain.encode(text), 0, position
                found, spans = encoding.ids[skip:], [(a + shift, b + shift) for a, b in encoding.offsets[skip:]]
            ids += found
            offsets += spans
        return _mark_overlaps(ids, offsets, parts, self._added_ids)

    def _spell(self, token: str, newline: list[int]) -> list[int]:
        """The ids of a control token's characters."""

        def without_added_tokens(text: str) -> list[int]:
            if self._plain.normalizer is not None:
                text = self._plain.normalizer.normalize_str(text)
            words = self._plain.pre_tokenizer.pre_tokenize_str(text) if self._plain.pre_tokenizer else [(text, None)]
            return [piece.id for word, _ in words for piece in self._plain.model.tokenize(word)]

        ids = without_added_tokens("\n" + token)
        ids = ids[len(newline) :] if ids[: len(newline)] == newline else without_added_tokens(token)
        if self.token_id(token) in ids and len(token) > 1:  # The model's own vocabulary has it too.
            return self._spell(token[0], newline) + self._spell(token[1:], newline)
        return ids

    @contextlib.contextmanager
    def _reference(self, as_text: bool) -> Iterator[tokenizers.Tokenizer]:
        with self._lock:  # The switch belongs to the tokenizer, which the threads of a Dask worker share.
            self._plain.encode_special_tokens = as_text
            yield self._plain

    def _plain_ids(self, texts: Sequence[str], as_text: bool) -> Rows:
        with self._reference(as_text) as plain:
            rows = [encoding.ids for encoding in plain.encode_batch_fast(list(texts))]
        return Rows.of(np.fromiter(chain.from_iterable(rows), np.int32), [len(row) for row in rows])

    def _marked_by_offsets(self, drafts: Sequence[Parts]) -> Rows:
        with self._reference(False) as plain:
            encodings = plain.encode_batch(["".join(parts) for parts in drafts])
        pairs = zip(encodings, drafts, strict=True)
        return Rows.concat([_mark_overlaps(found.ids, found.offsets, parts, self._added_ids) for found, parts in pairs])

    def _token_edges(self, rows: Rows, widths: Int32, sizes: Int64) -> tuple[Int64, Any]:
        """Where each token starts ([tokens + 1]), and the rows whose tokens add up to their text's size."""
        width = widths.take(rows.tokens)
        edges = offsets_of(width)
        wrong = np.diff(edges[rows.offsets]) != sizes
        if wrong.any() and self._adds_prefix_space:
            added = self._is_added.take(rows.tokens)
            opens = np.r_[True, added]
            opens[rows.offsets] = True
            edges = offsets_of(width - CHARACTER * (opens[:-1] & ~added & np.repeat(wrong, rows.lengths)))
            wrong = np.diff(edges[rows.offsets]) != sizes
        return edges, ~wrong

    def _if_it_agrees(self, loading: Future[Any]) -> Any:
        texts = [_PROBE, _PROBE.strip(), *(f"a {token.content} b{token.content}\n" for token in self.added[:32])]
        try:
            fast = loading.result()
            pairs = [(_fast_ids(fast, texts, as_text), self._plain_ids(texts, as_text)) for as_text in (False, True)]
        except ValueError:  # A kind of tokenizer that it does not support.
            return None
        return fast if all(np.array_equal(ours.tokens, theirs.tokens) for ours, theirs in pairs) else None


def _made_ordinary(tokenizer_json: str, tokens: tuple[str, ...]) -> str:
    described = orjson.loads(tokenizer_json)
    for token in described["added_tokens"]:
        token["special"] = token["special"] and token["content"] not in tokens
    return orjson.dumps(described).decode()


def _fast_ids(fast: Any, texts: Sequence[str], as_text: bool) -> Rows:
    ids, offsets = fast.encode_batch_flat(texts, split_special_tokens=as_text)
    return Rows(np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64), np.zeros(len(texts), np.int32))


def _mark_overlaps(ids: list[int], offsets: list[tuple[int, int]], parts: Parts, added: set[int]) -> Rows:
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    edges = list(accumulate(map(len, parts)))
    trained, seams = np.zeros(len(ids), bool), 0
    for start, end in zip(edges[:-1:2], edges[1::2], strict=True):
        first, last = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end, "left")
        if first < last and starts[first] < start and ids[first] in added:  # A header that strips the space after it.
            first += 1
        trained[first:last] = True
        seams += int(first < last and starts[first] < start)
    return Rows(mark(np.array(ids, np.int32), trained), offsets_of([len(ids)]), np.array([seams], np.int32))


def _steps(component: Any) -> list[dict[str, Any]]:
    if component is None:
        return []
    step = orjson.loads(component.__getstate__())
    return list(step.get("normalizers", step.get("pretokenizers", [step])))


def _keeps_text(step: dict[str, Any]) -> bool:
    """Whether a normalizer or pre-tokenizer leaves the bytes of NFC text in place, apart from a prefix space."""
    match step:
        case {"type": "NFC" | "Digits" | "Metaspace"} | {"type": "ByteLevel", "add_prefix_space": False}:
            return True
        case {"type": "Prepend", "prepend": "▁"} | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return True
        case {"type": "Split" | "Punctuation", "behavior": behavior}:
            return bool(behavior != "Removed" or step.get("invert"))
    return False
