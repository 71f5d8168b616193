"""BERT-base at a size for a GPU: `lockstep bench benchmarks/bert_base.py:pretrain --device cuda --amp bf16`."""

from lockstep.tools.bench.suites import text_model


def pretrain():
    return text_model("BertForMaskedLM", (32, 128))


def finetune():
    return text_model("BertForSequenceClassification", (32, 128))
