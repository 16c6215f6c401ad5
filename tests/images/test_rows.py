"""A row's ids and pixels are those of the model's own processor."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Collator, SftError, open_dataset
from sft_core.images import decoding
from sft_core.images.decoding import Size
from sft_core.images.reader import ImageReader
from sft_core.report.spans import count_image_slots
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store
from tests.images.vision import FAMILIES, SMOLVLM, Oracle, data_url, picture, record, typed, upright
from tests.support import trained_texts, trl_template

SHAPES = [
    picture(0, (64, 48), "JPEG"),
    picture(1, (48, 64), "JPEG", orientation=6),
    picture(2, (301, 17), "JPEG", orientation=5),
    picture(3, (20, 90), "PNG", orientation=8, mode="RGBA"),
    picture(4, (33, 33), "WEBP", orientation=3),
    picture(5, (3, 50), mode="L"),
    picture(6, (50, 1), "GIF"),
    picture(7, (70, 40), "JPEG", mode="CMYK"),
    picture(8, (25, 60), "TIFF", orientation=6),
    picture(9, (1, 1), "BMP"),
]


def assert_as_processed(build, model, chats, **image_kwargs):
    records = [record(images, *turns) for images, turns in chats]
    built = build(records, model, val_fraction=1, image_kwargs=image_kwargs, max_length=4096)
    oracle = Oracle(model, **image_kwargs)
    batches = open_dataset(built.url).loader("val", batch_size=1)
    for batch, (images, turns) in zip(batches, chats, strict=True):
        expected = oracle(typed(*turns), images)
        assert batch.keys() == expected.keys() | {"labels"}
        for name, tensor in expected.items():
            assert torch.equal(batch[name], tensor), name
    for row, (_, turns) in zip(built.rows, chats, strict=True):
        answers = [text.strip() for text in trained_texts(row, oracle.tokenizer)]
        assert answers == [answer + oracle.tokenizer.eos_token for answer in turns[1::2]]


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_pixels_are_the_processors_for_any_size_orientation_and_place(build, sees, name):
    chats = [([image], ("@What is it?", f"Number {n}.")) for n, image in enumerate(SHAPES)]
    chats += [
        (SHAPES[:3], ("Is @ like @@?", "No.")),
        (SHAPES[3:5], ("Look.\n@", "Yes?", "@", "Another.")),
        ([], ("No picture.", "None.")),
    ]
    assert_as_processed(build, sees(name), chats)


@pytest.mark.parametrize(
    ("name", "image_kwargs"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 80}}),
        ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 256}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
    ],
)
def test_image_kwargs_set_the_tokens_and_the_pixels(build, sees, name, image_kwargs):
    assert_as_processed(build, sees(name), [([image], ("@Hm?", "Ha.")) for image in SHAPES[:5]], **image_kwargs)


@pytest.mark.slow
def test_the_published_smolvlm_gets_its_own_processors_rows(build):
    images = [picture(0, (640, 480), "JPEG"), picture(1, (900, 200), "JPEG", orientation=6)]
    assert_as_processed(build, SMOLVLM, [(images[:1], ("@What?", "Noise.")), (images[1:], ("And @ ?", "More."))])


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=60)
@given(st.integers(1, 400), st.integers(2, 200))
def test_the_text_from_an_images_size_is_that_from_running_the_processor(mixed, name, width, height):
    store = Store(mixed(name).url)
    processor = ImageReader.of(store, read_manifest(store)).processor
    assert processor.knows_text_from_size
    assert processor.text_for(Size(width, height)) == processor.plain_text_for(Size(width, height))


@settings(max_examples=60)
@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF"]), st.integers(0, 8))
def test_the_checked_size_is_that_of_the_upright_picture(width, height, format, orientation):
    data = picture(0, (width, height), format, orientation)
    assert decoding.check(data) == upright(data).size == decoding.decode(data).size


def test_a_bad_setting_of_the_processor_is_named(build, sees):
    records = [record(SHAPES[:1], "@Hm?", "Ha.")]
    with pytest.raises(SftError, match=r'no setting "do_image_spliting". Did you mean "do_image_splitting"'):
        build(records, sees(), image_kwargs={"do_image_spliting": False})
    with pytest.raises(SftError, match=r"^image_kwargs: "):
        build(records, sees(), image_kwargs={"size": "large"})
    with pytest.raises(SftError, match="image_kwargs: The tokenizer has no image processor"):
        build(records, image_kwargs={"do_resize": False})


def test_a_picture_that_the_processor_refuses_rejects_its_record(build, sees):
    built = build([record([picture(0, (900, 2))], "@Hm?", "Ha."), record(SHAPES[:1], "@Hm?", "Ha.")], sees("qwen3_vl"))
    (reject,) = built.rejects
    assert reject["reason"] == "invalid_image"
    assert "is 900 × 2, which the processor refuses" in reject["detail"]


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen3_vl"])
def test_no_token_of_an_image_is_trained_even_where_everything_is(build, sees, name):
    built = build([record(SHAPES[:3], "@@Hm?", "Ha.", "And @", "Ho.")], sees(name), train_on="everything")
    (row,), slot = built.rows, tf.AutoConfig.from_pretrained(sees(name)).image_token_id
    labels = [label for token, label in zip(row["input_ids"], row["labels"], strict=True) if token == slot]
    assert set(labels) == {-100}
    assert "Hm?" in "".join(trained_texts(row, Oracle(sees(name)).tokenizer))


@pytest.mark.parametrize("overlong", ["split", "truncate"])
def test_a_long_chat_loses_whole_images_and_never_a_part_of_one(build, sees, overlong):
    images, model = SHAPES[:3], sees("qwen3_vl")
    turns = ("@One?", "Yes.", "@Two?", "Yes.", "@Three?", "Yes.")
    oracle = Oracle(model)
    slots = {data_url(image): int(oracle(typed("@"), [image])["mm_token_type_ids"].sum()) for image in images}
    slot, seen = oracle.tokenizer.convert_tokens_to_ids("<|image_pad|>"), set()
    for limit in range(50, 150, 9):
        for row in build([record(images, *turns)], model, overlong=overlong, max_length=limit).rows:
            sizes = [next(slots[data_url(own)] for own in images if len(own) == i["size"]) for i in row["images"]]
            assert row["input_ids"].count(slot) == sum(sizes)
            assert all(row["input_ids"][image["position"] - 1 :][:2] == [slot - 2, slot] for image in row["images"])
            assert len(row["input_ids"]) <= limit
            seen.add(len(sizes))
    assert seen >= {1, 2}


def test_a_mark_in_a_record_with_no_image_stays_text(build, sees):
    records = [
        {"messages": [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": "A <image> tag."}]},
        {"instruction": "What is <image>?", "output": "A tag.", "images": []},
        record(SHAPES[:1], "@Is <image> a tag?", "Yes, <image> is."),
    ]
    built, oracle = build(records, sees(), image_kwargs={"do_image_splitting": False}), Oracle(sees())
    slot = oracle.tokenizer.convert_tokens_to_ids("<image>")
    assert [row["input_ids"].count(slot) for row in built.rows] == [0, 0, 4]
    assert all("<image>" in oracle.tokenizer.decode(row["input_ids"][:30]) for row in built.rows[:2])


def test_chats_with_images_take_the_processors_template_where_the_tokenizers_has_no_place(build, sees, tmp_path):
    model = shutil.copytree(sees("qwen2_5_vl"), tmp_path / "model")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": trl_template("qwen2_5_vl").read_text()}))
    shutil.copy(trl_template("qwen2_5"), model / "chat_template.jinja")
    records = [record(SHAPES[:1], "@Hm?", "Ha.")]
    assert build(records, model).rows[0]["input_ids"] == build(records, sees("qwen2_5_vl")).rows[0]["input_ids"]
    Path(model, "chat_template.json").unlink()
    with pytest.raises(SftError, match="template"):
        build(records, shutil.copytree(model, tmp_path / "without"))


def test_a_built_in_template_has_no_place_for_an_image(build, sees):
    with pytest.raises(SftError, match="no place for an image"):
        build([record(SHAPES[:1], "@Hm?", "Ha.")], sees(), template="chatml")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"batching": "packing"}], ids=str)
def test_the_loaders_batches_go_straight_into_the_model(mixed, sees, name, options):
    model, dataset = tf.AutoModelForImageTextToText.from_pretrained(sees(name)), open_dataset(mixed(name).url)

    def summed_loss(batches):
        return sum(model(**batch).loss.item() * (batch["labels"][:, 1:] != -100).sum().item() for batch in batches)

    alone = summed_loss(dataset.loader(batch_size=1))
    assert summed_loss(dataset.loader(batch_size=3, **options)) == pytest.approx(alone, rel=1e-5)


def test_workers_give_the_same_pixels_and_a_collator_asks_for_the_loader(mixed):
    built = mixed("smolvlm")
    loaders = [open_dataset(built.url).loader(batch_size=4, num_workers=workers) for workers in (0, 1)]
    for own, from_worker in zip(*loaders, strict=True):
        torch.testing.assert_close(own, from_worker)
    with pytest.raises(SftError, match=r"Dataset.loader"):
        Collator(0)(built.rows[:2])


def test_a_shown_prompt_counts_the_slots_of_an_image():
    assert count_image_slots(f"<s><s>{'<|image_pad|>' * 1200}What is it?") == "<s><s><|image_pad|>×1,200What is it?"
