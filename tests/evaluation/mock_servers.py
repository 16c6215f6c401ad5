"""Servers on 127.0.0.1 that speak as llama.cpp or vLLM do, with transformers in place of their own code.

The vLLM one follows the source of 0.36: entrypoints/serve/tokenize/ and entrypoints/openai/chat_completion/.
"""

import contextlib
import copy
import http.server
import json
import threading
from dataclasses import dataclass, field
from typing import Any


class RefusalError(Exception):
    """Its arguments are a status and a message."""


@dataclass
class MockServer:
    """An OpenAI-compatible API, and no more."""

    tokenizer: Any = None
    template: str | None = None
    models: list[dict] | None = field(default_factory=lambda: [{"id": "tuned"}])
    added_bos: list[int] = field(default_factory=list)
    stop_ids: list[int] | None = None
    """Default: EOS."""
    answer: Any = "Fine."
    """What the model writes before EOS, or the message that the server makes of it, or a function of the request."""
    ends_references: bool = True
    obeys_logit_bias: bool = True
    intercept: Any = None
    """It may give a reply of its own, as a status, headers and a body."""
    requests: list = field(default_factory=list)

    def bodies(self, path):
        return [body for seen, _, body in self.requests if seen == path]

    def routes(self):
        listing = {} if self.models is None else {"/v1/models": lambda _: {"object": "list", "data": self.models}}
        return listing | {"/v1/chat/completions": self.chat, "/v1/completions": self.complete}

    def text_of(self, body):
        messages = copy.deepcopy(body["messages"])
        waiting = set()
        for message in messages:
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
                waiting.add(call["id"])
            if message["role"] == "tool" and message.get("tool_call_id") not in waiting:
                raise RefusalError(400, "tool_call_id names no call")
        options = {"tools": body.get("tools"), "chat_template": self.template} | body.get("chat_template_kwargs", {})
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        except Exception as error:
            raise RefusalError(400, str(error)) from None

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def ids_of(self, body):
        return self.added_bos + self.encode(self.text_of(body))

    def chat(self, body):
        answer = self.answer(body) if callable(self.answer) else self.answer
        usage = {"prompt_tokens": len(self.ids_of(body))}
        if isinstance(answer, dict):
            return {"choices": [{"message": answer, "finish_reason": "stop"}], "usage": usage}
        text, reason, count = self._generate(body, answer)
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": reason}
        return {"choices": [choice], "usage": usage | {"completion_tokens": count}}

    def complete(self, body):
        text, reason, _ = self._generate(body, "Fine." if self.ends_references else "la " * 2000)
        return {"choices": [{"text": text, "finish_reason": reason}]}

    def _generate(self, body, answer):
        eos, most = self.tokenizer.eos_token_id, body["max_tokens"]
        forced = list(map(int, body.get("logit_bias", ()))) if self.obeys_logit_bias else []
        ids = (forced * most or [*self.encode(answer), eos, *self.encode("la " * most)])[:most]
        stops = [eos] if self.stop_ids is None else self.stop_ids
        end = next((place for place, number in enumerate(ids) if number in stops), None)
        text = self.tokenizer.decode(ids[:end], skip_special_tokens=body.get("skip_special_tokens", True))
        return (text, "length", len(ids)) if end is None else (text, "stop", end + 1)

    def reply(self, path, headers, body):
        self.requests.append((path, headers, body))
        if own := self.intercept and self.intercept(path, body):
            return own
        try:
            if path not in self.routes():
                raise RefusalError(404, "Not Found")
            return 200, {}, json.dumps(self.routes()[path](body))
        except RefusalError as refusal:
            return error(*refusal.args)

    @contextlib.contextmanager
    def running(self):
        """Gives its address, with /v1."""
        server = self

        class Handler(http.server.BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_POST(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, text = server.reply(self.path, dict(self.headers), json.loads(sent or "null"))
                self.send_response_only(status)
                for name, value in (headers | {"Content-Length": len(text.encode())}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            do_GET = do_POST

        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
            threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield f"http://127.0.0.1:{listener.server_port}/v1"
            finally:
                listener.shutdown()


def error(status, message):
    return status, {}, json.dumps({"error": {"message": message, "code": status}})


class LlamaCpp(MockServer):
    def routes(self):
        return super().routes() | {
            "/apply-template": lambda body: {"prompt": self.text_of(body)},
            "/tokenize": self.tokenize,
            "/detokenize": lambda body: {"content": self.tokenizer.decode(body["tokens"])},
        }

    def tokenize(self, body):
        bos = self.added_bos if body.get("add_special") else []
        return {"tokens": bos + self.encode(body["content"]) if "content" in body else []}


class Vllm(MockServer):
    def routes(self):
        detokenize = {"/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])}}
        return super().routes() | {"/tokenize": self.tokenize} | detokenize

    def tokenize(self, body):
        if body.get("model") not in (None, *(model["id"] for model in self.models)):
            raise RefusalError(404, f"The model `{body['model']}` does not exist.")
        if "messages" in body:
            ids = self.ids_of(body)
        elif "prompt" in body:
            ids = (self.added_bos if body.get("add_special_tokens", True) else []) + self.encode(body["prompt"])
        else:
            raise RefusalError(400, "Field required")
        return {"count": len(ids), "max_model_len": 8192, "tokens": ids, "token_strs": None}

    def chat(self, body):
        context = self.models[0].get("max_model_len", 8192)
        if len(self.ids_of(body)) + body["max_tokens"] > context:
            raise RefusalError(400, f"This model's maximum context length is {context} tokens.")
        return super().chat(body)
