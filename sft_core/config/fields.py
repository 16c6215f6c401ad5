"""The fields of a record, and what each may be called, in lower case."""

from typing import NamedTuple


class Names(NamedTuple):
    known: str
    """A column of such a name holds the field, with no setting."""
    hints: str = ""
    """A column with one of these words in its name may hold it. They guide advice, and never the reading."""
    is_mappable: bool = True
    """Whether `columns` can name its column."""


CHUNK_GROUP = "sft_group_id"
"""`sft chunk` writes this, so that the chunks of a document stay on one side."""

_NAMES = {
    "messages": Names("messages conversations conversation", "dialog dialogue chat turns utterances data exchanges"),
    "prompt": Names(
        "instruction prompt question query problem",
        "instructions questions patterns request user human q stem goal inputs src source "
        "frage pregunta pergunta domanda вопрос 问题 問題 提问 指令 質問 질문",
    ),
    "input": Names(
        "input context",
        "contexts ctx ctxs passage passages story body article document documents paragraph paragraphs facts table "
        "definition evidence premise hypothesis schema background knowledge scenario situation sentence text "
        "content review",
    ),
    "choices": Names("choices options", "endings alternatives"),
    "completion": Names(
        "output completion response answer",
        "reply replied target targets outputs answers responses solution summary highlights truth gold ideal reference "
        "assistant bot gpt result a tgt trg translation correction corrected resolution sql code "
        "entities triples slots "
        "antwort réponse respuesta resposta risposta ответ 回答 答案 回复 답변",
    ),
    "reasoning": Names(
        "reasoning reasoning_content thinking", "cot thought thoughts rationale explanation analysis steps"
    ),
    "system": Names("system system_prompt systeminstruction system_instruction", "persona"),
    "tools": Names("tools functions toolconfig", "function"),
    "desirable": Names(
        "label correct is_correct train kto_tag desirable weight loss_weight",
        "score scores rating reward rank quality correctness helpfulness safe votes upvotes winner",
    ),
    "class": Names("", "label labels class sentiment intent emotion category tag tags topic type correct", False),
    "rejected": Names(
        "rejected non_preferred_output rejected_response rejected_messages rejected_answer rejected_output",
        "non wrong incorrect negative bad distractor worse losing",
    ),
    "ranked": Names(
        "ranked ranked_answers ranked_responses ranked_completions completions responses answers generations outputs",
        "",
        False,
    ),
    "scores": Names("scores ratings rewards ranks rank", "", False),
    "notes": Names(
        "", "note notes comment comments remark remarks feedback critique reason justification original raw", False
    ),
    "images": Names(
        "images image img image_path image_paths image_file image_url image_urls",
        "imgs photo photos picture pictures pic",
    ),
    "media": Names("video videos audio audios", "", False),
    "trg": Names("trg tgt"),
    **{name: Names(name) for name in ("history", "chosen", "dialogue", "summary", "src", "text")},
    "group": Names(CHUNK_GROUP),
    "src_lang": Names("src_lang source_lang src_language source_language", "", False),
    "trg_lang": Names("trg_lang tgt_lang target_lang trg_language tgt_language target_language", "", False),
    "split": Names("split data_split dataset_split", "", False),
    "loss_mask": Names("loss_mask completion_mask assistant_masks", "", False),
    **{
        name: Names(name, "", False)
        for name in (
            *("contents", "preferred_output", "chat_template_kwargs"),  # Gemini, OpenAI and TRL.
            *("chat", "personality", "utterances", "candidates", "replies"),  # Glaive, PersonaChat and Open Assistant.
            *("input_ids", "labels", "attention_mask", "loss_weights"),
        )
    },
}

ALIASES = {field: tuple(names.known.split()) for field, names in _NAMES.items()}
HINTS = {field: tuple(f"{names.known} {names.hints}".split()) for field, names in _NAMES.items()}
"""The surest come first."""
ALIASES_IN_MESSAGE = {
    "role": ("role", "from", "speaker", "author", "sender"),
    "content": ("content", "value", "text", "parts", "refusal", "utterance", "message"),
    "prompt": ("human", "user", *ALIASES["prompt"], "input"),
    "completion": ("assistant", "gpt", "bot", *ALIASES["completion"]),
}
"""The last two are for an item that holds a whole exchange."""
FIELD_OF = {field: field for field, names in _NAMES.items() if names.is_mappable} | {
    name: field
    for field in ("messages", "prompt", "input", "completion", "system", "tools", "trg")
    for name in ALIASES[field]
}
"""By what `columns` may call it."""
