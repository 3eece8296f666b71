"""Hugging Face's Trainer with stillframe. Run it with python or torchrun, kill it, and run it again."""

import sys
from pathlib import Path

import stillframe.transformers
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def main(folder: str = "runs/transformers", steps: str = "100") -> None:
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 16))]
    on_cpu = not torch.cuda.is_available()
    arguments = TrainingArguments(folder, max_steps=int(steps), save_steps=10, save_total_limit=2, use_cpu=on_cpu)
    trainer = Trainer(model, arguments, train_dataset=data)
    stillframe.transformers.attach(trainer)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))


if __name__ == "__main__":
    main(*sys.argv[1:])
