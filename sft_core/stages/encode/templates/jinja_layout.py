"""Lays chats out with a Jinja template."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from sft_core.config.template import Specials
from sft_core.data.records import Message, Notes, Tools, Variables
from sft_core.errors import SftError
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.templates.drafts import Annotated, Drafter
from sft_core.stages.encode.templates.endings import Stops
from sft_core.stages.encode.templates.images import ImageDraft, locate_images, with_images
from sft_core.stages.encode.templates.jinja import JinjaSource, Renderer
from sft_core.stages.encode.templates.shapes import Shapes
from sft_core.stages.encode.tokens.controls import Controls
from sft_core.stages.encode.tokens.engine import Engine, Parts
from sft_core.store.manifest import ProcessorInfo

IMAGES = "images"
"""The name of the template for chats with images, where the processor has one that the tokenizer lacks."""


def compile_templates(
    sources: dict[str, JinjaSource], added: Sequence[Any], specials: Specials, configured: tuple[str, ...] | None
) -> tuple[dict[str, Renderer], Stops]:
    """`added` are the tokenizer's added tokens. The special ones, and those in a template, are control tokens."""
    if "default" not in sources:
        raise SftError(f"The tokenizer's templates have no default. Set --template to one of: {', '.join(sources)}.")
    renderers = {name: Renderer(source) for name, source in sources.items() if name in ("default", "tool_use", IMAGES)}
    literals = "\0".join(render.literals() for render in renderers.values())
    tokens = [token for token in added if token.content.strip()]
    controls = Controls(token.content for token in tokens if token.special or token.content in literals)
    return renderers, Stops(controls, specials.eos, sources["default"].variables.get("bos_token"), configured)


class JinjaLayout:
    repeats_history = True

    def __init__(
        self,
        renderers: dict[str, Renderer],
        stops: Stops,
        engine: Engine,
        everything: bool,
        bos: str | None,
        fast: bool,
        processor: ProcessorInfo | None = None,
    ) -> None:
        self._processor = processor
        self._renderers, self._stops, self._engine = renderers, stops, engine
        self._typed = Controls(set(stops.controls.tokens) - set(engine.real_tokens))
        self._make_drafter = partial(Drafter, stops=stops, typed=self._typed, everything=everything, bos=bos)
        self._drafter = self._make_drafter(renderers["default"])
        self._shapes = Shapes(self._drafter, stops.controls, renderers["default"].search_strings()) if fast else None

    @cached_property
    def _tool_drafter(self) -> Drafter:
        """Made on first use, so that a fault in it does no harm to plain chats."""
        return self._make_drafter(self._renderers["tool_use"]) if "tool_use" in self._renderers else self._drafter

    @cached_property
    def _image_drafter(self) -> Drafter | None:
        return self._make_drafter(self._renderers[IMAGES]) if IMAGES in self._renderers else None

    def draft(self, messages: list[Message], tools: Tools, notes: Notes, variables: Variables = None) -> list[Parts]:
        if self._processor and (images := [image for message in messages for image in message.images]):
            drafter = self._image_drafter or (self._tool_drafter if tools else self._drafter)
            return with_images(drafter.draft(messages, tools, notes, variables), images, self._processor.image_token)
        if not (tools or variables) and self._shapes and (filled := self._shapes.fill(messages, notes)):
            return filled
        return (self._tool_drafter if tools else self._drafter).draft(messages, tools, notes, variables)

    def parts(self, draft: Parts) -> Parts:
        return draft.with_placeholders if type(draft) is ImageDraft else draft

    def by_weight(self, draft: Parts) -> dict[float, Parts]:
        return draft.by_weight if isinstance(draft, Annotated) else {}

    def tokenize(self, drafts: Sequence[Parts]) -> Rows:
        rows = self._marked(drafts)
        return locate_images(rows, drafts, self._processor.slot_ids) if self._processor else rows

    def _marked(self, drafts: Sequence[Parts]) -> Rows:
        escaped = {n: parts for n, parts in enumerate(drafts) if isinstance(parts, Annotated) and parts.is_escaped}
        if not escaped:
            return self._engine.marked(drafts)
        rows = self._engine.marked([["-"] if n in escaped else parts for n, parts in enumerate(drafts)])
        return rows.splice({(n, n + 1): self._engine.marked_escaped(drafts[n], self._typed) for n in escaped})

    def doubt_about_stop(self) -> str | None:
        ending = self._drafter.traits.ending
        if ending.appended == self._stops.eos:
            return "the template ends an answer with no token that the model stops on, so EOS is added."
        if self._stops.knows(ending.stop):
            return None
        if self._stops.configured is not None:
            return (
                f"answers end with {ending.stop}, on which the model's generation config does not stop. "
                "`sft train` adds it there; any other trainer must too."
            )
        if ending.appended:
            return (
                f"the template writes no stop token, so answers end with {ending.stop}, which opens the next turn. If "
                "the model stops on EOS instead, put its generation_config.json beside the tokenizer."
            )
        return None
