"""Tiny jobs for TRL's trainers, with a record of training that is independent of stepmeter."""

import random
from dataclasses import dataclass

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from stepmeter.transformers import Monitor
from support.trainers import Job, world_size

WORDS = ["<pad>", "<eos>", *"abcdef"]


def tokenizer(vocabulary=WORDS):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", model_input_names=names
    )


def llama(kind=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **tokens | settings))


def texts(lengths):
    letters = random.Random(0)
    return [" " + " ".join(letters.choices(WORDS[2:], k=length)) for length in lengths]


def dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def prompts(count=32):
    return dataset(prompt=texts(1 + place % 4 for place in range(count)))


def share_of_a(completions, **_):
    return [text.count("a") / (len(text) + 1) for text in completions]


@dataclass
class Trained:
    """One step's rows and positions, as the decoder got them with gradients on."""

    samples: int = 0
    units: int = 0
    padded_units: int = 0


class Witness(transformers.TrainerCallback):
    def __init__(self, model):
        self.steps, self._window = [], Trained()
        model.model.register_forward_pre_hook(self._see, with_kwargs=True)

    def on_optimizer_step(self, *args, **kwargs):
        self.steps.append(self._window)
        self._window = Trained()

    def _see(self, module, args, kwargs):
        if torch.is_grad_enabled():
            ids = args[0] if args else kwargs["input_ids"]
            mask, places = kwargs.get("attention_mask"), kwargs.get("position_ids")
            self._window.samples += int((places == 0).sum()) if mask is None else len(ids)
            self._window.units += ids.numel() if mask is None else int(mask.sum())
            self._window.padded_units += ids.numel()


def trainer_job(kinds, directory, *callbacks, model=None, settings=(), options=(), **arguments):
    """`kinds` are the classes of a trainer and of its settings. `job.witness` is the truth."""
    job = Job("transformers", directory, callbacks, model=model or llama())
    trainer_class, config_class = kinds
    usual = {
        "output_dir": str(job.run_dir),
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "max_steps": 5,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": False,
        "ddp_backend": "gloo" if world_size() > 1 else None,
    }
    job.witness = Witness(job.model)
    monitors = [] if options is None else [Monitor(*callbacks, **dict(options))]
    job.trainer = trainer_class(
        model=job.model,
        args=config_class(**usual | dict(settings)),
        processing_class=tokenizer(),
        callbacks=[*monitors, job.witness],
        **arguments,
    )
    job._train = lambda: job.trainer.train(resume_from_checkpoint=job.resume)
    return job


def trl_classes(name):
    trl = pytest.importorskip("trl")
    return getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")


def grpo(directory, *callbacks, name="GRPO", reward=share_of_a, settings=(), **arguments):
    settings = {"num_generations": 2, "max_completion_length": 6, "beta": 0.0, **dict(settings)}
    arguments = {"reward_funcs": reward, "train_dataset": prompts(), **arguments}
    return trainer_job(trl_classes(name), directory, *callbacks, settings=settings, **arguments)


def counts(job):
    return [Trained(row["batch_size"], row["units"], row["padded_units"]) for row in job.rows]
