import argparse
import dataclasses
import enum
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stepmeter as sm
from stepmeter.store.encoding import to_json
from stepmeter.store.secrets import Redactor, hide_secrets, is_secret_name, safe_name
from support.toy import Toy
from support.trainers import Job

SECRET = "s3cr3tV4lue"


@pytest.mark.parametrize(
    "name",
    [
        "token",
        "hub_token",
        "HF_TOKEN",
        "--wandb-api-key",
        "apiKey",
        "APIKEY",
        "password",
        "db.passwd",
        "client_secret",
        "key",
        "aws_access_key_id",
        "AWS_SECRET_ACCESS_KEY",
        "Authorization",
        "auth",
        "hftoken",
        "openai_key",
        "db_pass",
        "--redis_pass",
        "openai_key_prod",
        "token_value",
        "signing_keys",
        "tokens",
        "pad_token_and_hub_key",
    ],
)
def test_a_secrets_name_is_known(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "max_new_tokens",
        "tokenizer",
        "pad_token_id",
        "eos_token",
        "num_key_value_heads",
        "tokens_per_step",
        "sort_key",
        "patience",
        "author",
        "keys_to_ignore",
        "average_tokens_across_devices",
        "loss_per_token",
        "second_pass",
    ],
)
def test_a_settings_name_stays(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    "text",
    [
        f"cannot reach https://me:{SECRET}@example.com/data",
        f"postgres://me:a@b/{SECRET}@example.com/db",
        f"--db me:{SECRET}@example.com:3306/db",
        f"https://me:12/{SECRET}@example.com",
        f"password: two {SECRET}",
        f"git+https://{SECRET}@example.com/repo",
        f"https://example.com/a?x=1&token={SECRET}&y=2",
        f"https://example.com/a?X-Amz-Signature={SECRET}",
        f"https://example.com/a?sv=1&sig={SECRET}",
        f"Authorization: Bearer {SECRET}",
        f'{{"lr": 1, "api_key": "{SECRET} b"}}',
        f"Config(password='a {SECRET}')",
        f"train.py --hub-token {SECRET} --lr 1",
        f"url=https://example.com/?key={SECRET}",
        f"rejected hf_{SECRET}{SECRET}",
        f"run_hf_{SECRET}{SECRET}",
        f"runhf_{SECRET * 3}",
        f"job_ghp_{SECRET}{SECRET}_2",
        f"try_sk-proj-{SECRET}{SECRET}",
        f"a_eyJ{SECRET}.{SECRET}.{SECRET}",
        f"train.py --signing_key --{SECRET} --lr 1",
        f"train.py --token -{SECRET}",
        f"train.py --hf_token --password {SECRET}",
        f"password=//{SECRET}",
        f"password: /{SECRET}",
        f"https://me:/{SECRET}@example.com",
        f"me:{SECRET * 50}@db",
    ],
)
def test_a_secret_in_text_is_hidden(text):
    assert SECRET not in Redactor().text(text)


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com:8080/a?page=2",
        "hf://datasets/a@main, from me@example.com",
        "tokens: 4,096, train_tokens=1e9 key_dim=64",
        "max_new_tokens=20 lr: 0.1",
        "KeyError: 'labels'",
        "ndcg:test@10 did not improve, nor did recall:dev@k",
        "train.py --use_auth_token --load_in_8bit --tokenizer /path",
        "ms per token: 3.5, second pass: 12ms",
    ],
)
def test_other_text_stays(text):
    assert Redactor().text(text) == text


def test_a_command_line_keeps_all_but_its_secrets():
    typed = ["t.py", "--token", "a b", "--api-key=c d", "+wandb.key=e", "--max_new_tokens", "9"]
    kept = ["t.py", "--token", "<hidden>", "--api-key=<hidden>", "+wandb.key=<hidden>"]
    assert Redactor().command(typed) == [*kept, "--max_new_tokens", "9"]
    assert Redactor().command(["--use_auth_token", "--lr", "1"])[1:] == ["--lr", "1"]


@pytest.mark.parametrize(
    "typed",
    [
        "--redis_pass 1234",
        "--mysql-pass=1234",
        "--neptune_token_prod=a1234",
        "--signing_keys a1234 b1234",
        "--opts lr 0.1 hub_token a1234",
    ],
)
def test_a_secret_is_hidden_wherever_its_word_stands_in_the_name(typed):
    kept = Redactor().command([*typed.split(), "--lr", "1"])
    assert "1234" not in str(kept)
    assert kept[-2:] == ["--lr", "1"]


def test_counts_of_tokens_stay():
    typed = ["key_points.py", "a.yaml", "--tokens", "4096", "--train_tokens=2B", "--key_dim", "64"]
    assert Redactor().command(typed) == typed
    options = {"warmup_tokens": 375e6, "include_num_input_tokens_seen": "no"}
    assert Redactor().options(options) == options


def test_a_known_secret_is_hidden_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    monkeypatch.setattr(sys, "argv", ["t.py", "--password", "from-the-command"])
    redactor = Redactor()
    redactor.options({"nested": {"secret": "from-the-options"}})
    text = "refused from-the-environment, from-the-command and from-the-options"
    assert redactor.text(text) == "refused <hidden>, <hidden> and <hidden>"


def test_options_that_are_not_json_become_short_text():
    @dataclasses.dataclass
    class Settings:
        lr: float = 0.1
        api_key: str = SECRET

    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError(name)

    loop = {}
    loop["again"] = loop
    options = {
        "settings": Settings(),
        "arguments": argparse.Namespace(token=123456, betas=(0.9, 0.99)),
        "kinds": [Path("a"), torch.float16, enum.Enum("E", {"A": "a"}).A, torch.nn.GELU],
        "numbers": [np.float32(0.5), torch.tensor(2), torch.ones(3), float("inf")],
        "hostile": Hostile(),
        "texts": ["a sample sentence", "another one"],
        "copied": dict(os.environ),
        "url": f"https://me:{'x' * 300}@example.com",
        "loop": loop,
    }
    written = json.loads(to_json(Redactor().options(options)))
    assert len(str(written.pop("loop"))) < 100
    assert written == {
        "settings": {"lr": 0.1, "api_key": "<hidden>"},
        "arguments": {"token": "<hidden>", "betas": [0.9, 0.99]},
        "kinds": ["a", "torch.float16", "a", "GELU"],
        "numbers": [0.5, 2, "<Tensor>", "inf"],
        "hostile": "<Hostile>",
        "texts": "<list of 2>",
        "copied": "<hidden>",
        "url": "https://<hidden>@example.com",
    }


@settings(max_examples=30)
@given(st.text(st.characters(codec="ascii")), st.text("@:/?&='\" a1"))
def test_no_surrounding_text_uncovers_a_urls_password(before, after):
    assert SECRET not in Redactor().text(f"{before} s3://me:{SECRET}@example.com/{after}")


@pytest.mark.parametrize("value", [f"/{SECRET}", f"/{SECRET}/a+B", f"//{SECRET}", f"--{SECRET}"])
def test_a_secret_may_start_like_a_path_or_an_option(value, monkeypatch):
    assert Redactor().command(["--db_pass", value, "--lr", "1"])[1:] == ["<hidden>", "--lr", "1"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", value)
    assert hide_secrets(f"refused {value}") == "refused <hidden>"


def test_what_follows_an_option_that_needs_a_value_is_that_value():
    assert Redactor().command(["--password", "--letmein"]) == ["--password", "<hidden>"]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("PWD", str(Path.cwd())),
        ("SSH_AUTH_SOCK", "/gone/ssh-x/agent"),
        ("HF_TOKEN_PATH", "/gone/huggingface/token"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/gone/account.json"),
        ("SSH_KEY", f"{Path.home()}/.ssh/id_none"),
    ],
)
def test_a_path_in_the_environment_stays(name, path, monkeypatch):
    monkeypatch.setenv(name, path)
    assert hide_secrets(f"reading {path}") == f"reading {path}"


def test_real_metric_names_stay(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["t.py", "--score_key", "val_mAP50"])
    names = [
        "pass@1",
        "pass@k=5",
        "ndcg:test@10",
        "recall@k=5",
        "token_acc",
        "mAP:val@0.5:0.95",
        "acc:test@best",
        "loss/key=noun",
        "acc/token:rare",
        "f1/password:recall",
        "val_mAP50",
        "task-completion-rate-strict",
        "val_sk-learn-baseline-accuracy",
        "hf://datasets/a/acc",
        "eval/gsm8k:5shot/pass@8",
    ]
    assert list(map(safe_name.__wrapped__, names)) == names


def test_names_that_differ_only_in_a_secret_stay_apart():
    names = [f"s3://me:{SECRET}{n}@apart.example.com/pass@1" for n in range(3)]
    names += [f"me:{SECRET}@db:5432", f"a?key={SECRET}", f"api_key={SECRET}", "x" * 10**6]
    safe = list(map(safe_name, names))
    assert safe[0] == "s3://<hidden>@apart.example.com/pass@1"
    assert SECRET not in str(safe)
    assert (len(set(safe)), len(safe[-1])) == (len(names), 1000)
    assert list(map(safe_name.__wrapped__, names + safe)) == safe + safe


def test_both_spellings_of_a_validation_metric_are_filtered_alike():
    one, other = (f"me:{SECRET}{n}@twin.example.com/loss" for n in range(2))
    assert safe_name(f"eval_{other}") != safe_name(f"eval_{one}") == f"e{safe_name(f'val_{one}')}"


def test_a_records_keys_and_lists_are_filtered_and_its_nan_stays():
    record = {f"https://a:{SECRET}@keys.org": 1, "api_keys": [SECRET], "token_acc": "nan"}
    expected = {"https://<hidden>@keys.org": 1, "api_keys": ["<hidden>"], "token_acc": "nan"}
    assert Redactor().texts(record) == expected


def test_a_runs_options_are_known_for_as_long_as_it_lasts():
    redactor = Redactor()
    redactor.share()
    redactor.options({"hub_token": "from-the-run"})
    assert hide_secrets("x/from-the-run") == safe_name("x/from-the-run") == "x/<hidden>"
    del redactor
    assert hide_secrets("from-the-run") == "from-the-run"


def test_no_name_or_reason_takes_a_secret_into_a_log_or_checkpoint(adapter, tmp_path):
    url = f"https://me:{SECRET}@{adapter}.example.com"

    class Namer(sm.Callback):
        def on_step_begin(self, run):
            run.record(f"{url}/acc", 1.0)
            run.event(url, **{url: {url: 1}})
            with job.monitor.section(url):
                pass
            if run.step == 3:
                run.request_stop(f"{url} is down")

    def log(model, loss):
        if adapter == "lightning":
            job.module.log(f"{url}/sum", 1.0, on_step=True, on_epoch=True, batch_size=1)
        return loss

    monitored = f"val_{url}/loss"
    callbacks = (
        Namer(),
        sm.Validation(lambda model: {monitored: float(job.model.step)}, every_steps=1),
        stopping := sm.EarlyStopping(monitored, mode="min"),
        sm.Checkpoint(every_steps=1, monitor=monitored, mode="min"),
        sm.Phases(sm.Phase(url, steps=5)),
    )
    job = Job(adapter, tmp_path, callbacks, model=Toy(log), steps=5, options={"unit": url})
    job.run()
    assert stopping.tracker.best_step == 1
    assert job.summary["ended"]["detail"] == f"https://<hidden>@{adapter}.example.com is down"
    files = [path for path in job.run_dir.rglob("*") if path.is_file()]
    assert any("checkpoint" in str(path.relative_to(job.run_dir)) for path in files)
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


FRAGMENTS = [
    *(
        "https://",
        "a",
        "é",
        "A",
        "1",
        ":",
        "/",
        "@",
        "=",
        " ",
        "-",
        "--",
        "_",
        ".",
        "?",
        "&",
        '"',
        "'",
    ),
    *("token", "pass", "sig", "eyJ", "sk-", "hf_", "Bearer ", "-----BEGIN ", "\\", "\n"),
]


def assert_linear(fragment, start=""):
    """Sixteen times the text would take a quadratic filter 256 times as long."""
    redactor = Redactor()

    def seconds(length):
        text = start + fragment * (length // len(fragment)) + " @"
        is_secret_name.cache_clear()
        began = time.thread_time()
        redactor.text(text), redactor.text(text, is_name=True), redactor.command(["--key", text])
        return time.thread_time() - began

    assert any(seconds(48_000) < 64 * seconds(3000) + 0.02 for _ in range(3))


@pytest.mark.parametrize(
    "fragment",
    [
        "https://example.com:80/a,",
        "a://b:",
        "a:",
        "token=1:",
        "key=a;",
        "-eyJ",
        "sk-",
        "a:@1",
        "eyJé",
    ],
)
def test_the_filter_takes_linear_time(fragment):
    assert_linear(fragment)


@settings(max_examples=40)
@given(*(st.lists(st.sampled_from(FRAGMENTS), min_size=n, max_size=5).map("".join) for n in (1, 0)))
def test_no_repeated_fragment_slows_the_filter(fragment, start):
    assert_linear(fragment, start)
