"""Builds the model that `--model` names, with the head that the task needs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from lockstep.errors import in_one_line
from lockstep.tools.converge import vocabulary
from lockstep.tools.converge.settings import SMALL_BERT
from lockstep.tools.data.examples import Examples
from lockstep.tools.data.text_file import LFS_POINTER, LFS_REMEDY
from lockstep.tools.usage import UsageError

MASKED, CAUSAL, CLASSIFY = "masked language modelling", "causal language modelling", "classification"
_HEADS = {
    MASKED: "AutoModelForMaskedLM",
    CAUSAL: "AutoModelForCausalLM",
    CLASSIFY: "AutoModelForSequenceClassification",
}
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Model:
    module: Any
    words: vocabulary.Vocabulary
    objective: str
    pretrained: bool
    notes: list[str]


def load_model(name: str, examples: Examples) -> Model:
    """The model is a classifier if the examples have classes. Its new weights come from the global generator."""
    transformers.logging.set_verbosity_error()  # a new head on a trained model is the point, not a warning
    transformers.logging.disable_progress_bar()
    try:
        return _load(name, examples)
    except UsageError:
        raise
    except Exception as error:  # each format's reader has errors of its own, and some are plain Exceptions
        raise _unusable(name, error, f"Give {SMALL_BERT}, or a Hugging Face text model's name or folder") from error


def _unusable(name: str, error: Exception, remedy: str) -> UsageError:
    if pointers := _pointers(Path(name)):
        remedy = f"{pointers[0]} is {LFS_REMEDY}"
    return UsageError(f"can't load --model {name} ({in_one_line(error):.200}). {remedy}")


def _pointers(folder: Path) -> list[Path]:
    """The model's files that a clone without Git LFS has left as pointers."""
    found = []
    for pattern in ("config.json", *_WEIGHT_FILES, *_TOKENIZER_FILES):
        with suppress(OSError):
            for path in sorted(folder.glob(pattern)):
                with path.open("rb") as stream:
                    found += [path] if stream.read(len(LFS_POINTER)) == LFS_POINTER else []
    return found


def _load(name: str, examples: Examples) -> Model:
    built_in = name == SMALL_BERT
    config = _small_bert() if built_in else transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not hasattr(config, "vocab_size"):
        raise ValueError(f"a {config.model_type} model does not read text")
    objective = CLASSIFY if examples.classes else _language_objective(config)
    notes = []

    if not built_in and _has(name, _TOKENIZER_FILES):
        words = vocabulary.from_tokenizer(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))
    else:
        words = vocabulary.from_words(examples.texts, config.vocab_size)
        notes += [] if built_in else [f"{name} has no tokenizer, so a word list was made from the data."]
    if objective == MASKED and words.mask is None:
        raise ValueError("its tokenizer has no mask token")

    if objective == CLASSIFY:
        config.num_labels = len(examples.classes)
        config.problem_type = "single_label_classification"
        config.pad_token_id = words.pad
    config.use_cache = False
    head = getattr(transformers, _HEADS[objective])
    pretrained = not built_in and _has(name, _WEIGHT_FILES)
    if pretrained:
        try:
            module = head.from_pretrained(
                name, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, trust_remote_code=False
            )
        except Exception as error:
            raise _unusable(name, error, "If its file of weights was cut short, download it again") from error
    else:
        module = head.from_config(config, dtype=torch.float32, trust_remote_code=False)
        notes += [] if built_in else [f"{name} has no weights, so training starts from random ones."]
    return Model(module.train(), words, objective, pretrained, notes)


def _small_bert() -> Any:
    return transformers.BertConfig(
        vocab_size=2048,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=512,
        max_position_embeddings=64,
    )


def _language_objective(config: Any) -> str:
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return MASKED
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return CAUSAL
    raise ValueError(f"a {config.model_type} model has neither a masked nor a causal language-model head")


def _has(name: str, patterns: tuple[str, ...]) -> bool:
    """A folder may hold a configuration alone. A model on the hub is taken to be complete."""
    folder = Path(name)
    return not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in patterns)
