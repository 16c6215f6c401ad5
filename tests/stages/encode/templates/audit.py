"""Checks built rows against the three rules of docs/templates.md. Its oracle is transformers, and none of our code."""

import contextlib
import copy
import datetime
import itertools
import json
import re
from functools import cache
from pathlib import Path
from unittest import mock

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from tests.stages.encode.templates.audit_chats import CHATS, LONG_CHAT, TOOLS, agent, ask, exchange, think

WORD = re.compile(r"(?:Sys|Ask|Say|Aside|Think|Arg|Got|Def)\d+x")
CONTROL = re.compile(
    r"<[|｜][\w▁ .:-]+[|｜]>|<\|\w+>|<\w+\|>|</?think>|</?s>|</assistant>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
GARBLED = re.compile(r"""['"]type['"]: ['"](text|thinking)|'place': 'Arg|\\"place\\": \\"Arg""")
USUAL_EOS = ["<|END_OF_TURN_TOKEN|>", "<|eot_id|>", "<|im_end|>", "<｜end▁of▁sentence｜>", "<|return|>"]
LISTED_AS = {"Think": "reasoning_dropped", "Aside": "call_text_dropped", "Def": "tools_dropped"}
FORMS = list(
    itertools.product(
        ["field", "inline", "parts", "always", "reasoning", None], [False, True], [False, True], ["", None]
    )
)
"""How servers pass reasoning, whether arguments are a string, whether content is parts, and what empty content is."""


@cache
def small_vocabulary():
    """A real byte-level BPE that is small enough to load a hundred times."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([json.dumps(CHATS), Path(__file__).read_text("utf-8")], trainer)
    return core.to_str()


def tokenizer_for(source):
    """One with the template's control tokens, and the EOS that its models have."""
    core = Tokenizer.from_str(small_vocabulary())
    built_from_roles = ["<|user|>", "<|assistant|>", "<|system|>"]
    core.add_special_tokens(sorted({*CONTROL.findall(source), *built_from_roles}))
    eos = next((token for token in USUAL_EOS if token in source), "<eos>")
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token=eos, chat_template=source)


def words(value):
    return WORD.findall(value if isinstance(value, str) else json.dumps(value))


def in_form(message, reasoning, as_string, as_parts, empty):
    message = dict(message)
    text, thought = message["content"], message.pop("reasoning_content", None)
    if text.startswith("<think>"):
        thought, text = words(text)[0] + ".", text.rpartition("\n")[2]
    if as_string and "tool_calls" in message:
        message["tool_calls"] = copy.deepcopy(message["tool_calls"])
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if thought and reasoning == "inline":
        text = f"<think>\n{thought}\n</think>\n\n{text}"
    message["content"] = [{"type": "text", "text": text}] if as_parts else text or empty
    if thought and reasoning == "parts":
        message["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
    if thought and reasoning == "reasoning":
        return message | {"reasoning": thought}
    is_passed = (reasoning == "field" and thought) or (reasoning == "always" and message["role"] == "assistant")
    return message | ({"reasoning_content": thought or ""} if is_passed else {})


class Clock:
    @staticmethod
    def now():
        return datetime.datetime(2030, 1, 2)


class Audit:
    def __init__(self, source, folder, build):
        self.source, self.tokenizer, self.build, self.folder = source, tokenizer_for(source), build, folder
        self.tokenizer.save_pretrained(folder)
        self.decode, self._texts = self.tokenizer.decode, {}
        plain = next(form for form in FORMS if "Say1x" in self.whole(CHATS["plain"]["messages"], None, form))
        asked, served = self.whole([ask(1)], None, plain), self.served([ask(1)], None, plain)
        self.header = served.removeprefix(asked).strip() if served.startswith(asked) else ""

    def served(self, messages, tools, form):
        return self.whole(messages, tools, form, add_generation_prompt=True)

    def whole(self, messages, tools, form, add_generation_prompt=False):
        """Empty if the template refuses this form, or prints it as it comes."""
        messages = [in_form(message, *form) for message in messages]
        key = repr((messages, bool(tools), add_generation_prompt))
        options = {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        for given in [tools] if tools else [None, []]:
            with contextlib.suppress(Exception), mock.patch.object(chat_template_utils, "datetime", Clock):
                if key not in self._texts:
                    self._texts[key] = self.tokenizer.apply_chat_template(messages, given, **options)
        return "" if GARBLED.search(self._texts.setdefault(key, "")) else self._texts[key]

    def faults(self):
        found = self._faults_of(CHATS, 100_000)
        half = max(len(self.tokenizer.encode(self.served(agent(3)[:-1], TOOLS, form))) for form in FORMS[:8])
        return found + (self._faults_of({"an over-long agent chat": LONG_CHAT}, half) if half else [])

    def _faults_of(self, chats, max_length):
        records = [*chats.values(), {"text": "So that some record is always left."}]
        built, found = (
            self.build(records, str(self.folder), max_length=max_length, template_date=Clock.now().date()),
            [],
        )
        self.stops = {*built.manifest.tokenizer.stop_ids, self.tokenizer.eos_token_id}
        for line, (name, chat) in enumerate(chats.items(), 1):
            rows = [row for row in built.rows if row["origin"].endswith(f":{line}")]
            losses = [reason for number, reason in built.losses if number == line]
            messages, tools = chat["messages"], chat.get("tools")
            if not rows:
                is_unfair = self._can_say(messages, tools, ("Sys", "Ask", "Say", "Aside", "Arg", "Got"))
                found += [f"{name}: unfair refusal, as {losses}"] if is_unfair else []
                continue
            faults = list(self._kept(messages, tools, rows, losses))
            if faults and "call_text_dropped" in losses:  # The text may have been left out, so that the call is not.
                bare = [message | {"content": ""} if "tool_calls" in message else message for message in messages]
                faults = list(self._kept(bare, tools, rows, losses))
            found += [f"{name}: {fault}" for fault in [*faults, *self._unfair_losses(messages, tools, losses)]]
        return found

    def _can_say(self, messages, tools, kinds, forms=FORMS):
        """Whether in some form each turn's words of these kinds follow a prompt with all that it should see."""
        stops = "|".join(re.escape(self.decode([stop])) for stop in self.stops)

        def has_turn(index, form):
            seen = [message for message in messages[:index] if message["role"] != "assistant"]
            prompt, text = self.served(messages[:index], tools, form), self.whole(messages[: index + 1], tools, form)
            first, *later = re.split(stops, text.removeprefix(prompt)) if text.startswith(prompt) else [text]
            own = first + "".join(part for part in later if self.header and self.header in part)
            pairs = [(word, prompt) for word in words([seen, tools])] + [(word, own) for word in words(messages[index])]
            return prompt and all(word in where for word, where in pairs if word.startswith(kinds))

        return any(all(has_turn(index, form) for index in trained_turns(messages)) for form in forms)

    def _unfair_losses(self, messages, tools, losses):
        for kind, reason in LISTED_AS.items():
            forms = (form for form in FORMS if kind != "Think" or self._serves_reasoning(form))
            if reason in losses and self._can_say(messages, tools, (kind, "Arg"), forms):
                yield f"unfair {reason}"
        if others := set(losses) - set(LISTED_AS.values()):
            yield f"unfair {sorted(others)}"

    def _serves_reasoning(self, form):
        """Not where the prompt has closed it, or where the template has never heard of the tags."""
        if form[0] == "inline" and "think>" not in self.source:
            return False
        text = self.whole([ask(1), *exchange(1, **think(1))][:2], TOOLS, form)
        text += self.whole(CHATS["reasoning"]["messages"], None, form)
        closer = re.search(r"Think1x\.\s*(<[^>]*>|\[[^]]*\])", text)
        return not (closer and closer[1] in self.header)

    def _kept(self, messages, tools, rows, losses):
        trained = []
        for row in rows:
            ids, spans = row["input_ids"], list(self._spans(row))
            turns = [turn_of(messages, self.decode(ids[start:end])) for start, end in spans]
            if None in turns:
                yield f"a target holds no answer: {[self.decode(ids[start:end]) for start, end in spans]}"
                return
            if tail := self.decode(ids[spans[-1][1] :]).strip():
                yield f"the row goes on after its last target, with {tail!r}"
            shown = shown_in(messages, self.decode(ids))
            for number, ((start, end), turn) in enumerate(zip(spans, turns, strict=True)):
                trained += words(self.decode(ids[start:end]))
                yield from self._target(ids[start:end])
                if turn not in turns[:number]:
                    yield from self._prompt(ids, start, [messages[n] for n in shown if n <= turn], tools)
            yield from self._row(self.decode(ids), [messages[n] for n in shown if n <= turns[-1]], tools, losses)
        expected = words([messages[index] for index in trained_turns(messages)])
        for word in expected:
            if trained.count(word) != 1 and not (word not in trained and listed_as(word) in losses):
                yield f"{word} is trained {trained.count(word)} times"
        if others := set(trained) - set(expected):
            yield f"{sorted(others)} is trained"

    def _spans(self, row):
        """Where a template writes no header, one answer's target touches the next."""
        start = None
        for index, label in enumerate([*row["labels"], -100]):
            if start is not None and (label == -100 or row["labels"][index - 1] in self.stops):
                yield start, index
                start = None
            start = index if start is None and label != -100 else start

    def _target(self, ids):
        text, last = self.decode(ids), self.decode(ids[-1:])
        if ids[-1] not in self.stops:
            yield f"{text!r} does not end at a stop"
        elif self.header.startswith(last) and last not in (self.header, self.tokenizer.eos_token):
            yield f"{text!r} ends with the start of a header"
        if self.header and text.lstrip().startswith(self.header):
            yield f"{text!r} holds a header"

    def _prompt(self, ids, start, messages, tools):
        """The token at `start` may straddle the end of the prompt."""
        before, with_first = self.decode(ids[:start]), self.decode(ids[: start + 1])
        for form in FORMS:
            prompt = self.served(messages[:-1], tools, form)
            if not words(prompt):
                continue
            if prompt.startswith(before) and with_first.startswith(prompt):
                return
            added = before.removeprefix(prompt)
            if before.startswith(prompt) and not words(added) and messages[-2]["role"] != "user":
                return  # The template leaves the header out of this prompt.
            # A prompt may end with what no chat has, such as an open <think>. The chat's own header then stands.
            text, context = self.whole(messages, tools, form), prompt[: prompt.rfind(words(prompt)[-1])]
            if not text.startswith(prompt) and text.startswith(with_first) and before.startswith(context):
                return
        yield f"{words(messages[-1])} does not follow its prompt, but {before[-120:]!r}"

    def _row(self, text, messages, tools, losses):
        """A stop may be added, and what follows it cut. Where the chat and its prompt disagree, the prompt holds."""
        bodies = {text.removesuffix(self.decode([stop])).rstrip() for stop in self.stops} | {text.rstrip()}

        def is_the_chat(form):
            whole, prompt = self.whole(messages, tools, form), self.served(messages[:-1], tools, form)
            if whole and whole.rstrip() in bodies:
                return True
            if whole.startswith(text) and not words(whole.removeprefix(text)):
                return True
            answers = [body.removeprefix(prompt) for body in bodies if prompt and body.startswith(prompt)]
            return not whole.startswith(prompt) and any(map(whole.rstrip().endswith, answers))

        if not any(map(is_the_chat, FORMS)):
            yield f"the row is in no form what apply_chat_template gives: {text[-300:]!r}"
        for word in words([[message for message in messages if message["role"] != "assistant"], tools]):
            if word not in text and listed_as(word) not in losses:
                yield f"{word} is not in the row"


def listed_as(word):
    return LISTED_AS.get(word.rstrip("0123456789x"))


def trained_turns(messages):
    return [index for index, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]


def turn_of(messages, target):
    return next((index for index in trained_turns(messages) if set(words(target)) & set(words(messages[index]))), None)


def shown_in(messages, text):
    """The messages that a row should have. That of a cut chat opens with the system prompt and some user message."""
    if messages != LONG_CHAT["messages"]:
        return range(len(messages))
    opening = next(index for index, m in enumerate(messages) if m["role"] == "user" and words(m)[0] in text)
    return [0, *range(opening, len(messages))]
