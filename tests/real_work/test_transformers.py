import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import transformers
from real_work import drill

import stepmeter as sm
from stepmeter.transformers import Monitor
from support.processes import Child

pytestmark = pytest.mark.slow

datasets = pytest.importorskip("datasets")

TEXT = " ".join(" ".join(topics.values()).split())
SENTENCES = re.findall(r"(?<=\. )[A-Z][a-z ,]{20,100}\.", TEXT)
SETTINGS = {
    "max_steps": 30,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": drill.VALIDATE_EVERY,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "dataloader_pin_memory": False,
    "report_to": "none",
}


def tiny(kind, directory):
    """A folder that stands in for a pretrained model's name."""
    words = ["<pad>", "</s>", "<unk>", *sorted(set(" ".join(SENTENCES[:60]).split()))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if kind != "llama":
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "$A </s>", special_tokens=[("</s>", 1)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(directory / kind)
    build, sizes = {
        "llama": (transformers.AutoModelForCausalLM, {"intermediate_size": 32}),
        "distilbert": (transformers.AutoModelForSequenceClassification, {"hidden_dim": 32}),
        "t5": (transformers.AutoModelForSeq2SeqLM, {"d_ff": 32, "num_decoder_layers": 1}),
    }[kind]
    sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words),
        pad_token_id=0,
        eos_token_id=1,
        decoder_start_token_id=0,
        **sizes,
    )
    transformers.set_seed(0)
    build.from_config(config).save_pretrained(directory / kind)
    return str(directory / kind)


def fine_tuner(model, run_dir, **settings):
    import peft
    import trl

    transformers.set_seed(0)
    data = datasets.Dataset.from_dict({"text": SENTENCES}).train_test_split(16, seed=0)
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(run_dir, **{"packing": True, "max_length": 64} | SETTINGS | settings),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1),
    )


def classifier(model, run_dir, stream=False, **settings):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{**tokenizer(text), "label": int(" the " in text)} for text in SENTENCES[:36]]
    data = datasets.Dataset.from_list(rows[:28])
    if stream:
        data = data.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)

    def accuracy(prediction):
        return {"accuracy": np.mean(prediction.predictions.argmax(1) == prediction.label_ids)}

    return transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(model),
        transformers.TrainingArguments(run_dir, **SETTINGS | settings),
        train_dataset=data,
        eval_dataset=rows[28:],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )


def translator(model, run_dir, **settings):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    rows = [dict(tokenizer(text, text_target=text[: len(text) // 2])) for text in SENTENCES[:32]]
    settings = SETTINGS | {"generation_max_length": 5} | settings

    def length(prediction):
        return {"length": np.mean(prediction.predictions > 0)}

    return transformers.Seq2SeqTrainer(
        network,
        transformers.Seq2SeqTrainingArguments(run_dir, **settings),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, network),
        train_dataset=rows[:28],
        eval_dataset=rows[28:],
        processing_class=tokenizer,
        compute_metrics=length if settings.get("predict_with_generate") else None,
    )


class AfterStep(transformers.TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_end(self, args, state, control, **kwargs):
        self.act(state.global_step, control)


def plain_record(trainer):
    """Counts come from the token ids: every sentence has one end mark, and no padding within."""
    tokenizer, counts, step = trainer.processing_class, {}, trainer.training_step
    end = tokenizer.sep_token_id or tokenizer.eos_token_id

    def counting_step(model, inputs, *args):
        ids = inputs["input_ids"]
        found = [(ids == end).sum(), (ids != tokenizer.pad_token_id).sum(), ids.numel()]
        number = trainer.state.global_step + 1
        counts[number] = counts.get(number, 0) + np.array(found)
        return step(model, inputs, *args)

    def stop(number, control):
        control.should_training_stop = number == drill.LAST_STEP

    trainer.training_step = counting_step
    trainer.add_callback(AfterStep(stop))
    trainer.train()
    record = drill.Record(weights=trainer.model.state_dict())
    for log in trainer.state.log_history:
        if "loss" in log:
            row = dict(
                zip(("batch_size", "units", "padded_units"), counts[log["step"]], strict=True)
            )
            row |= {"loss": log["loss"], "grad_norm": log["grad_norm"], "lr": log["learning_rate"]}
            record.rows.append(row)
        for name in ("loss", "accuracy", "length", "mean_token_accuracy"):
            if f"eval_{name}" in log:
                record.metrics[log["step"], f"eval_{name}"] = log[f"eval_{name}"]
    return record


def check(make, model, directory, *extra, **settings):
    run_dir = directory / "run"

    def monitored(dies):
        trainer = make(model, str(run_dir), **settings)
        Monitor(*drill.steering(), *extra).attach(trainer)
        if dies:
            trainer.add_callback(AfterStep(lambda step, _: drill.die_in_step_six(step, run_dir)))
        trainer.train(resume_from_checkpoint=True)
        return trainer.model.state_dict()

    record = Child(lambda: plain_record(make(model, str(directory / "plain"), **settings))).result()
    assert record.metrics
    return drill.check_kill_and_resume(monitored, record, run_dir)


@pytest.mark.parametrize(
    "settings",
    [{}, {"pad_to_multiple_of": 48}, {"packing": False}, {"packing": False, "padding_free": True}],
    ids=["packed", "packed and padded", "padded", "padding-free"],
)
def test_trl_with_lora(settings, tmp_path):
    pytest.importorskip("trl.trainer.sft_trainer")
    length = {"max_length": None} if "padding_free" in settings else {}
    check(fine_tuner, tiny("llama", tmp_path), tmp_path, **settings, **length)


def test_trl_ends_with_its_best_adapter(tmp_path):
    pytest.importorskip("trl.trainer.sft_trainer")
    trainer = fine_tuner(
        tiny("llama", tmp_path), str(tmp_path / "run"), max_steps=9, learning_rate=3
    )
    saving = sm.Checkpoint(every_steps=10, monitor="val_loss", restore_best=True)
    Monitor(sm.EarlyStopping("val_loss", patience=2), saving).attach(trainer)
    trainer.train(resume_from_checkpoint=True)
    losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    assert trainer.evaluate()["eval_loss"] == min(losses) != losses[-1]


def test_a_classifier_that_loads_its_best_model(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy", "save_steps": 3}
    check(classifier, tiny("distilbert", tmp_path), tmp_path, **best)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_starts_over(workers, tmp_path):
    model = tiny("distilbert", tmp_path)
    check(classifier, model, tmp_path, stream=True, dataloader_num_workers=workers)


def test_an_encoder_decoder_that_generates_to_validate(tmp_path):
    mfu = sm.Mfu(peak=1e11)
    check(translator, tiny("t5", tmp_path), tmp_path, mfu, predict_with_generate=True)
