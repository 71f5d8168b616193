"""Trains a small BERT with Hugging Face's Trainer, on batches padded to their longest row."""

import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification, TrainingArguments

import lockstep
from lockstep.integrations.transformers import Trainer  # in place of transformers.Trainer

torch.manual_seed(0)
config = BertConfig(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
sentences = [torch.randint(1, 20, (length,)) for length in torch.randint(4, 40, (320,)).tolist()]


def collate(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids[:, 0] % 2}


with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, use_cpu=True, learning_rate=1e-2, num_train_epochs=1, logging_steps=10)
    trainer = Trainer(BertForSequenceClassification(config), arguments, collate, train_dataset=sentences)
    trainer.train()

print(lockstep.stats(trainer.training_step))
