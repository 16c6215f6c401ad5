"""Turns a tokenizer's name and a template into the dataset's own copy of both.

This is the one step of a build that needs transformers, whose import costs seconds. Workers get its result as data.
"""

import datetime
import difflib
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sft_core.config.recipe import Recipe
from sft_core.config.template import Specials, Template
from sft_core.data.hashing import key_of, sha256
from sft_core.data.images import NO_PROCESSOR
from sft_core.errors import SftError, first_line
from sft_core.stages.encode.templates.builtin import get_template, template_names
from sft_core.stages.encode.templates.export import to_jinja
from sft_core.stages.encode.templates.jinja import JinjaSource
from sft_core.stages.encode.templates.jinja_layout import IMAGES, compile_templates
from sft_core.stages.encode.templates.probe import Probe
from sft_core.stages.encode.tokens.pretrained import Pretrained, save_tokenizer
from sft_core.stages.encode.tokens.processor import find_processor
from sft_core.store.manifest import ProcessorInfo


@dataclass(frozen=True)
class ChatFormat:
    """All that an encoder needs besides `tokenizer.json`."""

    specials: Specials
    template: Template | None
    jinja: dict[str, JinjaSource]
    """By name: `default`, and `tool_use` or `images` where a model has another for such chats."""
    control_tokens: tuple[str, ...] = ()
    """Those that are real where a message holds them."""
    stops: tuple[str, ...] | None = None
    """The tokens on which the model's generation config stops. None: it has none."""
    unused_tokens: tuple[str, ...] = ()
    """The special tokens that have no role, and that neither the template writes nor the recipe names."""
    processor: ProcessorInfo | None = None
    image_refusal: str | None = NO_PROCESSOR
    """Why there is no processor."""

    def with_variables(self, variables: dict[str, Any]) -> "ChatFormat":
        jinja = {name: replace(source, variables=source.variables | variables) for name, source in self.jinja.items()}
        return replace(self, jinja=jinja)


@dataclass(frozen=True)
class ResolvedTokenizer:
    files: dict[str, bytes]
    chat_format: ChatFormat
    added_tokens: list[str]
    pad_id: int
    stop_ids: list[int]
    template_ids: list[int]

    @property
    def warnings(self) -> list[str]:
        added = (
            f"The vocabulary lacked {', '.join(self.added_tokens)}, so the dataset's tokenizer has them added. "
            "`sft train` resizes the embeddings; any other trainer must too."
        )
        return [added] if self.added_tokens else []

    @property
    def key(self) -> str:
        return key_of({name: sha256(data) for name, data in self.files.items()})


@dataclass(frozen=True)
class TokenizerRequest:
    """A recipe's tokenizer and template, with the names that only the calling process knows looked up."""

    model: Pretrained
    template: Template | str | None
    """A definition, the text of a Jinja template, or None for the tokenizer's own."""
    variables: dict[str, Any]
    date: datetime.date
    control_tokens: tuple[str, ...] = ()
    text_tokens: tuple[str, ...] = ()
    image_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe) -> "TokenizerRequest":
        model = Pretrained(recipe.tokenizer, recipe.revision, recipe.trust_remote_code)
        template = find_template(recipe.template, model)
        tokens = tuple(recipe.control_tokens), tuple(recipe.text_tokens)
        return cls(model, template, recipe.template_kwargs, recipe.template_date, *tokens, recipe.image_kwargs)


def find_template(choice: str | Template, model: Pretrained) -> Template | str | None:
    if isinstance(choice, Template):
        return choice
    if choice == "auto":
        return None
    if choice in template_names():
        return get_template(choice)
    if not (os.path.isfile(choice) or "." in choice):
        named = model.tokenizer().chat_template
        return named[choice] if isinstance(named, dict) and choice in named else get_template(choice)
    try:
        return Path(choice).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SftError(f"Cannot read the template {choice}: {first_line(error)}. Name a Jinja file in UTF-8.") from None


def resolve(request: TokenizerRequest) -> ResolvedTokenizer:
    tokenizer = request.model.tokenizer()
    template = request.template if isinstance(request.template, Template) else None
    original_tokens = set(tokenizer.get_vocab())
    _add_special_tokens(tokenizer, template)
    specials = Specials.of(tokenizer)
    if template:
        tokenizer.chat_template = to_jinja(template, specials)
        chat_format = ChatFormat(specials, template, {}, request.control_tokens)
        stops, written = template.stop_words or [specials.eos], template.tokens()
    else:
        tokenizer.chat_template = request.template or tokenizer.chat_template
        configured = _configured_stops(tokenizer, request.model.stop_ids())
        chat_format = ChatFormat(specials, None, _jinja_sources(tokenizer, request), request.control_tokens, configured)
        stops, written = _jinja_tokens(tokenizer, chat_format, is_chosen=request.template is not None)
    _check_control_tokens(tokenizer, request.control_tokens, [*stops, specials.eos])
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    named = [*request.control_tokens, *request.text_tokens]
    used = {*stops, *written, *named, *map(str, tokenizer.special_tokens_map.values())}
    unused = tuple(token for token in sorted(set(specials.controls) - used) if _is_no_text(tokenizer, token))
    return ResolvedTokenizer(
        files=_saved_files(tokenizer),
        chat_format=_with_processor(replace(chat_format, unused_tokens=unused), tokenizer, request),
        added_tokens=[token for token in added if token not in original_tokens],
        pad_id=tokenizer.pad_token_id,
        stop_ids=tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops))),
        template_ids=sorted(tokenizer.convert_tokens_to_ids(list({*written, *stops}))),
    )


def _with_processor(chat_format: ChatFormat, tokenizer: Any, request: TokenizerRequest) -> ChatFormat:
    """This comes after the tokenizer is saved, since a processor may change it."""
    found = find_processor(request.model, tokenizer, request.image_kwargs)
    if isinstance(found, str):
        return replace(chat_format, image_refusal=found)
    jinja = chat_format.jinja
    if request.template or "default" not in jinja:
        found.chat_template = None
    elif found.chat_template:
        jinja = jinja | {IMAGES: replace(jinja["default"], text=found.chat_template)}
    return replace(chat_format, jinja=jinja, processor=found, image_refusal=None)


def _jinja_sources(tokenizer: Any, request: TokenizerRequest) -> dict[str, JinjaSource]:
    found = tokenizer.chat_template or {}
    texts = found if isinstance(found, dict) else {"default": found}
    names = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return {name: JinjaSource(text, names | request.variables, request.date) for name, text in texts.items()}


def _jinja_tokens(tokenizer: Any, chat_format: ChatFormat, is_chosen: bool) -> tuple[list[str], list[str]]:
    """The stop tokens, and the control tokens that the template writes."""
    added, found = list(tokenizer.added_tokens_decoder.values()), []
    try:
        renderers, known = compile_templates(chat_format.jinja, added, chat_format.specials, chat_format.stops)
        for render in renderers.values():
            found.append(Probe(render, known).traits())
    except SftError:
        # A tokenizer's own template may be unusable and still do no harm to plain text. A chat brings the error back.
        if is_chosen and chat_format.jinja:
            raise
    stops = [ending.stop for traits in found for ending in (traits.ending, traits.call_ending)]
    written = [token for traits in found for token in traits.written]
    stops += [token for token in chat_format.stops or () if token in written]
    return stops or [chat_format.specials.eos], written


def _is_no_text(tokenizer: Any, token: str) -> bool:
    """A vocabulary's own <filename> is also a common placeholder. What was added to it later is meant as a token."""
    return "|" in token or tokenizer.convert_tokens_to_ids(token) >= tokenizer.vocab_size


def _configured_stops(tokenizer: Any, ids: list[int] | None) -> tuple[str, ...] | None:
    added = tokenizer.added_tokens_decoder
    return None if ids is None else tuple(added[number].content for number in ids if number in added)


def _check_control_tokens(tokenizer: Any, wanted: tuple[str, ...], stops: list[str]) -> None:
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    for token in wanted:
        if token not in added:
            close = difflib.get_close_matches(token, added, n=1)
            remedy = f'Did you mean "{close[0]}"?' if close else "Add it with add_tokens, and name the saved folder."
            raise SftError(f'control_tokens: the tokenizer has no added token "{token}". {remedy}')
        if token in stops:
            raise SftError(f'control_tokens: "{token}" ends a turn, so no message can hold it. Use strip to remove it.')


def _add_special_tokens(tokenizer: Any, template: Template | None) -> None:
    """Give the tokenizer the template's tokens, an EOS and a pad token."""
    wanted, eos = [], tokenizer.eos_token or "<|endoftext|>"
    if template:
        # A word that the vocabulary has stays a word. Any other token is special, so that typed text never matches it.
        vocabulary = tokenizer.get_vocab()
        wanted = [token for token in template.tokens() if not (token.isalnum() and token in vocabulary)]
        if template.stop_words:
            wanted.append(tokenizer.eos_token)
            eos = template.stop_words[0]
    _make_special(tokenizer, [*wanted, eos])
    tokenizer.eos_token = eos
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.unk_token or eos


def _make_special(tokenizer: Any, tokens: list[str]) -> None:
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    if new := [token for token in dict.fromkeys(tokens) if token and token not in special]:
        tokenizer.add_tokens(new, special_tokens=True)


def _saved_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(tokenizer, Path(folder))
        paths = [path for pattern in ("tokenizer*.json", "*.jinja") for path in Path(folder).rglob(pattern)]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}
