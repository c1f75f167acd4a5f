"""Texts and chats as tokens, and which of those a language model is to learn.

In a chat only the assistant's answers are learned, and of a prompt and a completion only the
completion. The other tokens get the label -100. A chat template does not have to mark the answers,
so each is found by rendering the chat without it and with it. The tokens whose characters lie
between those two ends count.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..._preprocessing import library, load_tokenizer, settings_in, tokenizer_file
from ...builder.dtypes import Array
from ...builder.errors import Error
from .._losses import IGNORED
from .rows import CellError, Cells

# The columns that hold the text, in the order in which they are looked for.
TEXT_COLUMNS = (
    ("messages",),
    ("prompt", "completion"),
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("text",),
    ("sentence",),
)
# transformers writes a huge number where a model has no limit.
_NO_LIMIT = 10**6


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    # The ids, with -100 for those that are not to be learned.
    labels: list[int]
    is_cut: bool


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"is refused by the chat template: {message}")


def _messages(cell: Any) -> list[dict[str, Any]]:
    if not isinstance(cell, list) or not all(
        isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in cell
    ):
        raise ValueError(
            f'is {cell!r:.60}, which is no chat. Write [{{"role": "user", "content": "..."}}, ...].'
        )
    # A table gives each message the keys of all others, with None.
    return [{"content": ""} | {k: v for k, v in each.items() if v is not None} for each in cell]


class Texts:
    """Tokenizes and pads the text in some columns.

    Args:
        length: The number of tokens that the model takes, if it is fixed.
        longest: The number of tokens at which a text is cut. The default is the tokenizer's.
        is_causal: Whether the model learns each next token, so that two columns are a prompt and
            its answer. Otherwise they are a pair.
    """

    def __init__(
        self,
        tokenizer: str | None,
        model: Path,
        length: int | None,
        longest: int | None,
        is_causal: bool,
    ) -> None:
        self._tokenizer, self._source = load_tokenizer(tokenizer, model), (tokenizer, model)
        self._length, self._is_causal = length, is_causal
        self._config = settings_in(tokenizer_file(tokenizer, model, "tokenizer_config.json"))
        self._special = {
            key: token.get("content") if isinstance(token, Mapping) else token
            for key, token in self._config.items()
            if key.endswith("_token") and isinstance(token, str | Mapping)
        }
        own = self._tokenizer
        padding = own.token_to_id(self._special.get("pad_token") or "")
        self._padding = (own.padding or {}).get("pad_id", 0) if padding is None else padding
        limit = self._config.get("model_max_length") or (own.truncation or {}).get("max_length")
        self.longest = int(min(length or _NO_LIMIT, longest or limit or _NO_LIMIT))
        own.no_padding()
        own.enable_truncation(self.longest)

    @cached_property
    def _template(self) -> Any:
        path = tokenizer_file(*self._source, "chat_template.jinja")
        text = path.read_text("utf-8") if path else self._config.get("chat_template")
        if isinstance(text, list):
            text = next((each["template"] for each in text if each["name"] == "default"), None)
        if not text:
            raise Error(
                "a chat needs a template, and the tokenizer has none in tokenizer_config.json or "
                "chat_template.jinja. Give --tokenizer the whole folder of a chat model, or write "
                "each row as a `prompt` and a `completion`."
            )
        # A template is a program from a stranger.
        sandbox = library("jinja2.sandbox", "jinja2", "a chat template")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **more: json.dumps(
            x, **{"ensure_ascii": False, **more}
        )
        # transformers adds a tag of its own, which marks the answers and prints nothing.
        text = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", text)
        text = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", text)
        return environment.from_string(text, {"raise_exception": _refuse, **self._special})

    def _rendered(self, messages: Sequence[Any], asks: bool = False) -> str:
        template = self._template
        try:
            return str(template.render(messages=messages, add_generation_prompt=asks))
        except ValueError:
            raise
        except Exception as error:  # A template can raise anything.
            _refuse(str(error))

    def _chat(self, messages: Sequence[Any], first: int) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters of each answer from the message `first` on."""
        text, spans = self._rendered(messages), []
        for i, message in enumerate(messages):
            if i >= max(first, 1) and message["role"] == "assistant":
                asked = self._rendered(messages[:i], True)
                start = len(os.path.commonprefix([asked, text]))  # noqa: RUF071  (no paths)
                end = len(answered := self._rendered(messages[: i + 1]))
                if not text.startswith(answered):
                    # The template writes a last answer in another way. One more token ends this.
                    content = str(message["content"]).strip()
                    if (found := text.find(content, start)) < 0:
                        _refuse("it rewrites an earlier answer. Give each answer a row of its own.")
                    end = found + len(content) + 1
                spans.append((start, end))
        if self._is_causal and not spans:
            raise ValueError("has no answer to learn. Add a message with the role 'assistant'.")
        return text, spans

    def _tokens(self, cells: Sequence[Any]) -> Tokens:
        spans: list[tuple[int, int]] | None = None
        if isinstance(cells[0], list):
            parts = list(map(_messages, cells))
            first = len(parts[0]) if len(parts) > 1 else 0
            text, spans = self._chat([each for part in parts for each in part], first)
            encoded = self._tokenizer.encode(text, add_special_tokens=False)
        elif not all(isinstance(cell, str) for cell in cells):
            raise ValueError("is missing, or is no text. Fill it in, or remove the row.")
        elif self._is_causal and len(cells) == 2:
            end = self._special.get("eos_token") or ""
            text = cells[0] + cells[1].removesuffix(end) + end
            encoded, spans = self._tokenizer.encode(text), [(len(cells[0]), len(text))]
        else:
            encoded = self._tokenizer.encode(*cells)
        if not (labels := encoded.ids):
            raise ValueError("is empty. Fill it in, or remove the row.")
        if spans is not None:
            labels = [
                token
                if any(start < last <= end or start <= at < end for start, end in spans)
                else IGNORED
                for token, (at, last) in zip(encoded.ids, encoded.offsets, strict=True)
            ]
        return Tokens(encoded.ids, encoded.type_ids, labels, bool(encoded.overflowing))

    def batch(self, cells: Cells, columns: Sequence[str]) -> tuple[dict[str, Array], int]:
        """The arrays by their names in transformers, and how many texts were cut."""
        rows = []
        for position, row in enumerate(zip(*(cells[column] for column in columns), strict=True)):
            try:
                rows.append(self._tokens(row))
            except Error:
                raise
            except ValueError as error:
                missing = (c for c, cell in zip(columns, row, strict=True) if cell is None)
                raise CellError(position, next(missing, columns[0]), str(error)) from None
        length = self._length or max(len(row.ids) for row in rows)

        def padded(lists: Any, padding: int) -> Array:
            return np.array([own + [padding] * (length - len(own)) for own in lists], np.int64)

        arrays = {
            "input_ids": padded((row.ids for row in rows), self._padding),
            "attention_mask": padded(([1] * len(row.ids) for row in rows), 0),
            "token_type_ids": padded((row.type_ids for row in rows), 0),
            "position_ids": np.tile(np.arange(length), (len(rows), 1)),
            "labels": padded((row.labels for row in rows), IGNORED),
        }
        return arrays, sum(row.is_cut for row in rows)
