"""Teach a tiny GPT-2 to count, with transformers' Trainer and one process per NPU.

    npu-strategy launch examples/language_model.py                 # on Ascend hardware
    npu-strategy launch --config sim examples/language_model.py    # on four simulated devices

Nothing here names the NPU, and nothing is downloaded.
"""

import argparse

import torch
from transformers import (
    EvalPrediction,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    set_seed,
)

NUMBERS = 32
LENGTH = 12


def sequences(count: int) -> list[dict[str, torch.Tensor]]:
    rows = (torch.randint(NUMBERS, (count, 1)) + torch.arange(LENGTH)) % NUMBERS
    return [{"input_ids": row, "labels": row} for row in rows]


def next_token_accuracy(prediction: EvalPrediction) -> dict[str, float]:
    guesses = prediction.predictions[:, :-1].argmax(-1)
    return {"accuracy": float((guesses == prediction.label_ids[:, 1:]).mean())}


def main() -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="checkpoints", help="where checkpoints go")
    parser.add_argument("--resume", metavar="CHECKPOINT", help="a directory in --output")
    arguments = parser.parse_args()

    set_seed(0)
    shape = {"n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=NUMBERS, bos_token_id=None, eos_token_id=None, **shape)
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        args=TrainingArguments(
            arguments.output,
            max_steps=40,
            save_steps=20,
            logging_steps=10,
            learning_rate=1e-2,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            report_to="none",
        ),
        train_dataset=sequences(256),
        eval_dataset=sequences(50),
        compute_metrics=next_token_accuracy,
    )
    trainer.train(resume_from_checkpoint=arguments.resume)
    accuracy = trainer.evaluate()["eval_accuracy"]
    if trainer.is_world_process_zero():
        devices = f"{trainer.args.world_size} x {trainer.args.device.type}"
        print(f"Next-token accuracy {accuracy:.1%}, trained on {devices}")
    return trainer


if __name__ == "__main__":
    main()
