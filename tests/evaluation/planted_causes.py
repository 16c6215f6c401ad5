"""Flags that make llama-server serve SmolLM2 wrongly, with no second conversion."""

from pathlib import Path

from tests.support import load_tokenizer

CAUSES = ("a doubled BOS", "another template", "another tokenizer")
"""As `sft check-serving --json` names them, in `causes`."""


def flags_for(cause, folder):
    """A BOS shows in every prompt, a template in each with no system prompt, and a tokenizer in each with a blank
    line before a word."""
    if cause == "a doubled BOS":  # The server drops one BOS of the template's where it adds one, so it takes two.
        path = Path(folder) / "doubled-bos.jinja"
        path.write_text("{{ bos_token }}" + load_tokenizer("smol").chat_template, "utf-8")
        return "--chat-template-file", path
    return {
        "another template": ("--chat-template", "chatml"),
        "another tokenizer": ("--override-kv", "tokenizer.ggml.pre=str:llama-bpe"),
    }[cause]
