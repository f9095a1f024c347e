"""The fields of each request, with their defaults and limits. A null is a field left out."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, field_validator, model_validator

from torchchat.runner.structured.schemas import MAX_SCHEMA_DEPTH, nests_past

MAX_CHOICES = 32  # n times the prompts

WITHOUT_EFFECT = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# The value that changes nothing, and what to do about any other. A field that is listed nowhere is refused.
UNSUPPORTED: dict[str, tuple[object, str]] = {
    "best_of": (1, "Ask for `n` choices with `logprobs`, and pick one."),
    "function_call": ("none", "Use `tool_choice`."),
    "functions": ([], "Use `tools`."),
    "messages": (None, "Send a conversation to /v1/chat/completions."),
    "modalities": (["text"], "The model writes only text."),
    "prompt": (None, "Send `messages`, or send the prompt to /v1/completions."),
    "reasoning_effort": (None, "Where the template has a switch, set it in `chat_template_kwargs`."),
    "suffix": ("", "Write the model's fill-in-the-middle tokens into `prompt`."),
    "verbosity": ("medium", "Ask for a length in the prompt."),
}

Count = Annotated[int, Field(ge=1, lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
_LISTED = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {key: item for key, item in given.items() if item is not None} if type(given) is dict else given
        )


class Part(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class CalledFunction(Body):
    name: str
    arguments: dict[str, Any] = {}  # templates want the object, where clients send its text

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, given: Any) -> Any:
        try:
            parsed = json.loads(given or "{}") if isinstance(given, str) else given
            if not nests_past(parsed, MAX_SCHEMA_DEPTH):
                return parsed
        except (ValueError, RecursionError):
            pass
        raise ValueError(f"must be the JSON of an object, at most {MAX_SCHEMA_DEPTH} levels deep")


class Call(Body):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = Field([], fail_fast=True)
    name: str | None = None
    tool_calls: list[Call] = Field([], max_length=128, fail_fast=True)
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or "content" not in self.model_fields_set):
            raise ValueError(f"a {self.role} message needs `content`, and can have no `tool_calls`")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool message needs `tool_call_id`")
        return self


class Function(Body):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class ToolChoice(Body):
    """Each of OpenAI's forms of `tool_choice`, as its `allowed_tools`."""

    mode: Literal["none", "auto", "required"]
    tools: list[Tool] | None = Field(None, min_length=1, max_length=128, fail_fast=True)
    single: bool = False

    @model_validator(mode="before")
    @classmethod
    def _as_allowed_tools(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"mode": given}
        if given.get("type") == "allowed_tools":
            return given.get("allowed_tools")
        return {"mode": "required", "tools": [given], "single": True}


class NamedSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema", and no other, needs `json_schema`')
        return self


class StreamOptions(Body):
    include_usage: bool = False


class Generating(Body):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], _LISTED] = Field(
        [], max_length=16, fail_fast=True
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: Share = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    # Not OpenAI's
    top_k: int = Field(0, ge=-1)
    min_p: Share = 0.0
    repetition_penalty: float = Field(1.0, ge=1e-6, le=1e6)
    ignore_eos: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_enough(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > 1024:
            raise ValueError("can have at most 1024 tokens")
        return given


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=2048, fail_fast=True)
    tools: list[Tool] = Field([], max_length=128, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(Generating, Conversation):
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class CompletionBody(Generating):
    prompt: list[str | list[int]] = Field(max_length=MAX_CHOICES)
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, given: Any) -> Any:
        several = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
        if not all(
            type(each) is str or (type(each) is list and {*map(type, each)} == {int}) for each in several
        ):
            raise ValueError("must be a text or a list of token ids, or a list of either")
        return several


class TokenizeBody(Conversation):
    messages: list[Message] = Field([], max_length=2048, fail_fast=True)
    prompt: str | None = None
