"""Writes a piece-by-piece template as Jinja, so that the tuned model is served with the text it was trained on.

It keeps to the part of Jinja that llama.cpp has, which lacks `//`.
"""

import json
import re

from sft_core.config.template import EOS, PLACEHOLDER, Part, Specials, Template, Token

_JINJA = """\
{%- set has_system = messages[0].role == "system" -%}
{%- set system = messages[0].content if has_system else SYSTEM -%}
{%- set chat = messages[1:] if has_system else messages -%}
{%- set prefix = PREFIX -%}
{%- for message in TURNS -%}
  {%- if message.role != ("assistant" if loop.index0 % 2 else "user") -%}
    {{- raise_exception("This template needs user and assistant messages in turn.") -}}
  {%- elif message.role == "assistant" -%}
    {{- message.content ~ EOS -}}
  {%- else -%}
    {%- set idx = (loop.index0 / 2) | int -%}
    {%- set query = QUERY -%}
    {{- (FIRST) if loop.first else (LATER) -}}
    {{- PROMPT -}}
  {%- endif -%}
{%- endfor -%}
"""


def to_jinja(template: Template, specials: Specials) -> str:
    def quote(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def expression(parts: list[Part]) -> str:
        terms = []
        for part in parts:
            if isinstance(part, Token):
                terms.append(quote(specials.eos if part.token == EOS else part.token))
            else:
                terms += [text if odd % 2 else quote(text) for odd, text in enumerate(PLACEHOLDER.split(part)) if text]
        return " ~ ".join(terms) or '""'

    bos, sep = quote(specials.bos or ""), expression(template.sep)
    values = {
        "SYSTEM": quote(template.system),
        "PREFIX": expression(template.prefix),
        "TURNS": "chat" if template.use_history else "chat[(((chat | length - 1) / 2) | int) * 2:]",
        "EOS": quote(specials.eos),
        "QUERY": '(prefix if loop.first else "") ~ message.content' if template.prefix_in_query else "message.content",
        "FIRST": bos if template.prefix_in_query else f'{bos} ~ (prefix ~ {sep} if prefix else "")',
        "LATER": f"{sep} ~ {bos}" if template.bos_each_turn else sep,
        "PROMPT": expression(template.prompt),
    }
    return re.sub("|".join(values), lambda match: values[match[0]], _JINJA)
