"""From a request's fields to the engine's requests. This is slow work, so it has threads of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling
from torchchat.models.text.chat import encode_chat
from torchchat.runner.engine import Engine, Request
from torchchat.runner.server import fields
from torchchat.runner.server.choices import ChatChoice, TextChoice
from torchchat.runner.server.errors import ApiError
from torchchat.runner.server.reply import Reply
from torchchat.runner.structured.call_formats import detect_format
from torchchat.runner.structured.grammar import load_vocabulary
from torchchat.runner.structured.history import fit_history
from torchchat.runner.structured.schemas import ANY_OBJECT, Schema, json_schema_constraint
from torchchat.runner.structured.tools import Calling, Tool


class Preparer:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._description = engine.backend.description
        self._form = detect_format(engine.text)
        self._shown = () if self._form is None else self._form.shown_specials(engine.tokenizer)
        for shown in (), self._shown:  # built now, as building holds the GIL
            load_vocabulary(engine, shown)

    def chat(self, body: fields.ChatBody) -> Reply:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`. Set that too.", "top_logprobs")
        calling = self._calling(body)
        prompt = self._checked(self._encode(body), "messages")
        request = self._request(body, body.top_logprobs if body.logprobs else None, calling)
        requests = [replace(request, prompt=prompt, sample=sample, reply=True) for sample in range(body.n)]
        choices = [ChatChoice(index, self._tokenizer, body.logprobs, calling) for index in range(body.n)]
        return Reply(self._description.name, body, requests, choices)

    def completion(self, body: fields.CompletionBody) -> Reply:
        if len(body.prompt) * body.n > fields.MAX_CHOICES:
            raise ApiError(f"`n` times the prompts is more than {fields.MAX_CHOICES}. Ask for fewer.", "n")
        if body.echo and body.logprobs is not None:
            raise ApiError("`echo` cannot go with `logprobs`: a prompt's are not kept. Drop one.", "echo")
        request = self._request(body, body.logprobs, None)
        requests: list[Request] = []
        choices = []
        for given in body.prompt:
            with _blaming("prompt"):
                prompt = self._checked(
                    self._tokenizer.encode(given) if isinstance(given, str) else given, "prompt"
                )
            echo = "" if not body.echo else given if isinstance(given, str) else self._tokenizer.decode(given)
            for sample in range(body.n):
                choices.append(TextChoice(len(requests), self._tokenizer, body.logprobs is not None, echo))
                requests.append(replace(request, prompt=prompt, sample=sample))
        return Reply(self._description.name, body, requests, choices)

    def tokenize(self, body: fields.TokenizeBody) -> dict[str, Any]:
        if (body.prompt is None) == (not body.messages):
            raise ApiError("Give either `prompt` or `messages`.", "prompt")
        with _blaming("prompt"):
            tokens = self._encode(body) if body.prompt is None else self._tokenizer.encode(body.prompt)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._description.context_length}

    def _encode(self, body: fields.Conversation) -> list[int]:
        offered = [tool.model_dump(exclude={"function": {"strict"}}) for tool in self._offered(body)]
        messages = [_template_message(message) for message in body.messages]
        text = self._engine.text
        with _blaming("messages"):
            messages = fit_history(messages, text.chat_template or "", self._form)
            return encode_chat(text, self._tokenizer, messages, offered, body.chat_template_kwargs)

    def _offered(self, body: fields.Conversation) -> list[fields.Tool]:
        """The tools that the model is told of."""
        if body.tool_choice.mode == "none" or not body.tools:
            return []
        if self._form is None:
            raise ApiError(
                "This model's chat template has no `tools` in the Llama 3, Qwen or Mistral format. "
                "Leave them out, or use `response_format`.",
                "tools",
            )
        return body.tools

    def _calling(self, body: fields.ChatBody) -> Calling | None:
        choice, offered = body.tool_choice, self._offered(body)
        functions = {tool.function.name: tool.function for tool in offered}
        if len(functions) < len(offered):
            raise ApiError("Two of `tools` have the same name. Rename one.", "tools")
        names = dict.fromkeys(tool.function.name for tool in choice.tools or offered)
        if names.keys() - functions.keys() or (choice.mode == "required" and not names):
            raise ApiError("`tool_choice` asks for a function that is not in `tools`. Add it.", "tool_choice")
        if not names or self._form is None:
            return None
        tools = [Tool(name, functions[name].parameters, functions[name].strict) for name in names]
        parallel = body.parallel_tool_calls and not choice.single
        return Calling(self._form, tools, choice.mode == "required", parallel, _answer_schema(body))

    def _checked(self, prompt: Sequence[int], param: str) -> Sequence[int]:
        context_length = self._description.context_length
        if len(prompt) >= context_length:
            message = (
                f"The prompt has {len(prompt)} tokens, and the model's maximum context length is "
                f"{context_length}, answer included. Shorten `{param}`."
            )
            raise ApiError(message, param, "context_length_exceeded")
        with _blaming(param):
            self._engine.check(Request(prompt))
        return prompt

    def _request(self, body: fields.Generating, logprobs: int | None, calling: Calling | None) -> Request:
        """All but the prompt and the sample's index."""
        if body.logit_bias:
            with _blaming("logit_bias"):
                self._engine.backend.check_tokens(list(body.logit_bias))
        constraint = None
        if (schema := _answer_schema(body)) is not None:
            with _blaming("response_format"):
                constraint = json_schema_constraint(self._engine, schema)
        if calling is not None:  # which admits that schema's answers too
            with _blaming("tools"):
                constraint = calling.constraint(self._engine)
        if constraint is not None and body.ignore_eos:
            raise ApiError("`ignore_eos` cannot go with a schema or tools. Leave it out.", "ignore_eos")
        top_k = body.top_k if 0 < body.top_k < self._description.config.vocab_size else 0
        same = {
            "temperature",
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "logit_bias",
        }
        # OpenAI admits a top-p of 0, which leaves only the likeliest token.
        sampling = Sampling(
            top_k=top_k if body.top_p else 1, top_p=body.top_p or 1.0, **body.model_dump(include=same)
        )
        context_length = self._description.context_length
        return Request(
            prompt=(),
            max_new_tokens=min(
                body.max_completion_tokens or body.max_tokens or context_length, context_length
            ),
            sampling=sampling,
            seed=body.seed,
            stop=body.stop,
            ignore_eos=body.ignore_eos,
            reuse_prefix=True,
            logprobs=logprobs,
            constraint=constraint,
            shown_specials=() if calling is None else self._shown,
        )


def _answer_schema(body: fields.Generating) -> Schema | None:
    wanted = body.response_format
    if wanted.json_schema is not None:
        return wanted.json_schema.definition
    return ANY_OBJECT if wanted.type == "json_object" else None


def _template_message(message: fields.Message) -> dict[str, Any]:
    """Templates test for keys, so only those with a value are there."""
    entry = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if message.tool_calls:
        entry["tool_calls"] = [call.model_dump() for call in message.tool_calls]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": "".join(part.text for part in message.content), **entry}


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except TorchchatError as error:
        raise ApiError(f"`{param}`: {error}", param) from None
