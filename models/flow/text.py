"""The tokenizer, and the prompt that each model was trained with. It imports no torch."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from vla_rl.errors import InputError
from vla_rl.utils.limits import MIB, read_limited

from .description import Description

TOKENIZER = "tokenizer.json"
PALIGEMMA = "google/paligemma-3b-pt-224"
SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
_MAX_BYTES = 128 * MIB
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Prompter:
    def __init__(self, file: Path, description: Description, form: str) -> None:
        """`form` is model.prompt."""
        self._sizes, self._is_openpi, self._form = description.architecture, description.layout == "openpi", form
        try:
            self.file_content = read_limited(file, _MAX_BYTES)
            self._tokenizer = Tokenizer.from_buffer(self.file_content)
        except InputError:
            raise
        except Exception as error:  # tokenizers raises a plain Exception
            raise InputError(
                f"Cannot read the tokenizer {file}: {error}. Set model.tokenizer_path to a folder with {TOKENIZER}."
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._first: list[Any] = [] if self._sizes.is_smolvla else [self._tokenizer.token_to_id("<bos>")]
        if None in self._first or self._tokenizer.get_vocab_size() > self._sizes.vocabulary:
            raise InputError(
                f"{file} is not the tokenizer of this {self._sizes.family} model, which has at most "
                f"{self._sizes.vocabulary} tokens{', with <bos> among them' * len(self._first)}. "
                "Set model.tokenizer_path to the one that it was trained with."
            )

    def tokens(self, instruction: str, state: np.ndarray) -> list[int]:
        """`state` is normalised, and not padded."""
        pieces = (self._tokenizer.encode(piece, add_special_tokens=False) for piece in self.pieces(instruction, state))
        return [*self._first, *(token for piece in pieces for token in piece.ids)][: self._sizes.max_tokens]

    def pieces(self, instruction: str, state: np.ndarray) -> list[str]:
        """The prompt, in the parts that are tokenized one by one."""
        cleaned = instruction.strip().replace("_", " ").replace("\n", " ")
        if self._form == "task":
            return [cleaned, "\n"] if self._is_openpi else [instruction.removesuffix("\n") + "\n"]
        if self._form == "task_padded_state":
            state = np.pad(state, (0, self._sizes.padded_size - len(state)))
        bins = " ".join(map(str, np.digitize(state, _BIN_EDGES) - 1))
        return [f"Task: {cleaned}, State: {bins};\nAction: "]
