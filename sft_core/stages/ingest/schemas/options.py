"""The settings that say how objects become records."""

from dataclasses import dataclass

from sft_core.data.examples import Kind
from sft_core.data.images import NO_PROCESSOR


@dataclass(frozen=True, kw_only=True)
class MapOptions:
    columns: dict[str, str | list[str]]
    roles: dict[str, str]
    system: str | None
    prompt: str | None
    ignore: list[str] | None
    pretemplated: bool | None
    src_lang: str | None
    trg_lang: str | None
    where: str | None
    loss_weight: float | str | None = None
    kind: Kind = "sft"
    image_refusal: str | None = NO_PROCESSOR
    """Why the tokenizer takes no images, if it does not."""
    images_come_first: bool = False
    """Learnt from the source: whether none of its chats marks where its images go."""
    image_columns: tuple[str, ...] = ()
    """Learnt from the source: the columns of images in which some values do not look like one."""
    class_labels: tuple[str, ...] = ()
    """Learnt from the source: the columns that are named like a verdict, and are none."""
    reads_transcripts: bool = False
    """Learnt from the source: whether most of its texts are turns under plain labels, such as Q: and A:."""
    options_from_one: bool = False
    """Learnt from the source: whether an answer of 1 names the first option."""
