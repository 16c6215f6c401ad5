"""The fields of a record, each with the column names that it is known by, in lower case."""

_MAPPABLE = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("output", "completion", "response", "answer"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "trg": ("trg", "tgt"),
    **{name: (name,) for name in ("history", "chosen", "dialogue", "summary", "src", "text", "reasoning")},
}
FIELD_OF = {alias: field for field, aliases in _MAPPABLE.items() for alias in aliases}
FIELDS = {*FIELD_OF, "group"}
"""What `columns` can map. A column of the user's is the group only if they say so."""
CHUNK_GROUP = "sft_group_id"
"""`sft chunk` writes this, so that the chunks of a document stay on one side."""

ALIASES = _MAPPABLE | {
    "system": (*_MAPPABLE["system"], "systeminstruction", "system_instruction"),
    "tools": (*_MAPPABLE["tools"], "toolconfig"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "group": (CHUNK_GROUP,),
    "split": ("split", "data_split", "dataset_split"),
    **{name: (name,) for name in ("contents", "preferred_output", "chat_template_kwargs")},
}
"""With the names that some provider's format uses, which need no mapping."""
