"""Examples as a model sees them: the rows that it reads, and what each weighs."""

import numpy as np
from numpy.typing import NDArray

from sft_core.data.examples import REFERENCE, REQUIRED, Examples, Per, Ragged
from sft_core.data.images import HASH, NO_IMAGES, POSITION
from sft_core.data.rows import IGNORED, Int32, Row, offsets_of


def rows_of(examples: Examples) -> Examples:
    """What the model reads. A pair gives its chosen row and then its rejected one, which has the pair's weight."""
    if not examples.are_pairs:
        return examples
    rejected = examples.rejected.with_columns(
        loss_weights=np.repeat(example_weights(examples), examples.rejected.lengths)
    )
    chosen, columns = examples.with_defaults(["loss_weights"]), {}
    for name in (*REQUIRED, "loss_weights"):
        lengths = np.concatenate([chosen.lengths, rejected.lengths])
        columns[name] = Ragged(np.concatenate([chosen[name], rejected[name]]), offsets_of(lengths))
    rows = Examples(columns).take(np.arange(2 * len(examples)).reshape(2, -1).T.ravel())
    if "images" in examples.columns:
        rows = rows.with_images([images for images in examples.images_of_each() for _ in range(2)])
    return (
        rows.with_columns(**{REFERENCE: examples[REFERENCE].reshape(-1, 1)}) if REFERENCE in examples.columns else rows
    )


def target_weights(examples: Examples) -> NDArray[np.float32]:
    """[targets]"""
    return np.asarray(examples.with_defaults(["loss_weights"])["loss_weights"][examples.is_target])


def sum_by_row(rows: Examples, by_target: NDArray[np.floating]) -> NDArray[np.float64]:
    row_of = np.repeat(np.arange(len(rows)), np.diff(rows.offsets(Per.TARGET)))
    return np.bincount(row_of, by_target, len(rows)).astype(np.float64)


def weight_by_example(examples: Examples) -> NDArray[np.float64]:
    """[examples]: the sum of the weights of each one's targets."""
    return sum_by_row(examples, target_weights(examples))


def example_weights(examples: Examples) -> NDArray[np.float64]:
    """[examples]: what each weighs as a whole, which is the mean over its targets."""
    return weight_by_example(examples) / np.diff(examples.offsets(Per.TARGET))


def prompt_of(row: Row) -> Int32:
    """All before its first target."""
    return row["input_ids"][: 1 + int(np.argmax(row["labels"][1:] != IGNORED))]


def prompt_key(row: Row) -> bytes:
    """Equal for rows with the same prompt. The ids of two images may well be the same."""
    prompt, images = prompt_of(row), row.get("images", NO_IMAGES)
    return prompt.tobytes() + images[images[:, POSITION] < len(prompt), HASH].tobytes()


def chosen_sides(examples: Examples) -> Examples:
    """Pairs without their rejected rows. Other examples stay as they are."""
    return Examples({name: column for name, column in examples.columns.items() if not name.startswith("rejected_")})
