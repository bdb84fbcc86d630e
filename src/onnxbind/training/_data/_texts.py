"""Texts, or prompts and their completions, as tokens."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxbind._util import decode_text, naming, parse_json, read_json, shortened, unzipped, warn
from onnxbind.errors import FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.training._trainer import TokenRows

_USUAL_ENDS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>")


class TextReader:
    """Each text is closed by the end token, so that the model learns to stop."""

    def __init__(self, tokenizer: Path, end_token: str | None, longest: int, encoding: str | None) -> None:
        self._tokenizer = _open_tokenizer(tokenizer)
        self._end = _end_of(self._tokenizer, tokenizer, end_token)
        self._longest = longest
        self._encoding = encoding

    def read(self, path: Path) -> TokenRows:
        rows = []
        cut = lost = 0
        for prompt, completion in self._pairs(path):
            first = self._tokenizer.encode(prompt).ids if prompt else []
            tokens = [*first, *self._tokenizer.encode(completion, add_special_tokens=not prompt).ids]
            if not tokens or tokens[-1] != self._end:
                tokens.append(self._end)
            kept = tokens[: self._longest]
            if len(kept) <= max(len(first), 1):  # Neither the prompt nor a first token is predicted.
                lost += 1
                continue
            if len(kept) < len(tokens):
                cut += 1
            rows.append((np.array(kept, np.int64), len(first)))
        if cut:
            warn(UserWarning(f"{path}: {cut} of the texts are cut to --max-length, {self._longest} tokens"))
        if lost:
            finding = f"{lost} of the texts have nothing to learn within --max-length, and are left out"
            warn(UserWarning(f"{path}: {finding}"))
        if not rows:
            raise FormatError(f"{path}: it holds no text to train on")
        return TokenRows(rows)

    def _pairs(self, path: Path) -> Iterator[tuple[str, str]]:
        with open(path, "rb") as file, naming(path), unzipped(file) as stream:
            text = decode_text(stream.read(), self._encoding)
            if text.lstrip().startswith("["):
                yield from (_pair(record, f"item {at}") for at, record in enumerate(parse_json(text), 1))
                return
            for number, line in enumerate(text.split("\n"), 1):
                if line.strip():
                    yield _pair(parse_json(line, number), f"line {number}")


def _pair(record: Any, place: str) -> tuple[str, str]:
    match record:
        case {"prompt": str(prompt), "completion": str(completion)}:
            pair = prompt, completion
        case {"text": str(text)} if "completion" not in record:
            pair = "", text
        case _:
            expected = 'an object with a "text", or with a "prompt" and a "completion"'
            raise FormatError(f"{place}: expected {expected}, got {shortened(repr(record))}")
    try:
        "".join(pair).encode()
    except UnicodeEncodeError:
        raise FormatError(f"{place}: it has half of a surrogate pair, which is no character") from None
    return pair


def _open_tokenizer(path: Path) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UnsupportedError('--tokenizer needs a package: pip install "onnxbind[tokenizers]"') from None
    try:
        tokenizer: Any = Tokenizer.from_file(str(path))
    except Exception as error:  # It raises no narrower class.
        raise FormatError(f"{path}: not a tokenizer.json ({error})") from None
    if hasattr(tokenizer, "compile"):  # From version 1 on.
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _end_of(tokenizer: Any, path: Path, given: str | None) -> int:
    stated = given or _stated_end(path.with_name("tokenizer_config.json"))
    for token in [stated] if stated else _USUAL_ENDS:
        number = tokenizer.token_to_id(token)
        if number is not None:
            return int(number)
    actual = repr(stated) if stated else "none, and no tokenizer_config.json beside it names one"
    raise ValidationError(Problem("--end-token", f"a token of {path}", actual))


def _stated_end(config: Path) -> str | None:
    match read_json(config) if config.exists() else None:
        case {"eos_token": str(token) | {"content": str(token)}}:
            return token
    return None
