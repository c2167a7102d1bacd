"""Steps that are more than one pass of their batch. Torch's own counter gives the truth."""

import copy

import peft
import pytest
import torch
import transformers
from pytest import approx
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

import stepmeter as sm
from stepmeter.analysis.comparison import compare
from stepmeter.loop import Loop
from stepmeter.mfu.dispatch_mode import CAN_WATCH_COMPILED_CODE
from stepmeter.mfu.estimator import FlopEstimator
from stepmeter.mfu.formula import transformer_flops
from stepmeter.mfu.observer import OperatorObserver
from support.simulated_device import SimulatedQueue
from support.toy import VOCABULARY, Toy, same_weights, sentences
from support.trainers import Module, train

STEPS = 13


class Flops(sm.Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, step):
        assert (step.flops is None) == (step.mfu is None)
        self.steps.append(step.flops)

    def assert_right_or_blank(self, truth, known_last, rel=1e-9):
        pairs = zip(self.steps, truth, strict=True)
        assert self.steps == [None if got is None else approx(true, rel) for got, true in pairs]
        assert None not in self.steps[-known_last:]


class Scripted(nn.Module):
    """Its loss is `script(network, batch, index)`."""

    accepts_loss_kwargs = False

    def __init__(self, network, script):
        super().__init__()
        self.network, self.script, self.index = network, script, -1

    def forward(self, **batch):
        self.index += 1
        return {"loss": self.script(self.network, batch, self.index)}


def toy():
    return Toy(keeps_truth=False)


def llama(vocabulary=VOCABULARY, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2} | more
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, **sizes)
    config.use_cache, config._attn_implementation = False, "eager"
    return transformers.LlamaForCausalLM(config)


def counted(work, *args):
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()  # Its hooks do not allow passes without gradients.
        work(*args)
    return counter.get_total_flops()


def truth_of(model, data):
    model = copy.deepcopy(model)
    batches = [default_collate(data[start : start + 4]) for start in range(0, len(data), 4)]
    return [counted(lambda each: model(**each)["loss"].backward(), batch) for batch in batches]


def measured(adapter, directory, model, data, **settings):
    flops = Flops()
    return flops, train(
        adapter, directory, sm.Mfu(peak=1e12), flops, model=model, data=data, **settings
    )


def once(network, batch, index):
    return network(**batch)["loss"]


def twice(network, batch, index):
    return once(network, batch, index) + once(network, batch, index)


def with_reference(network, batch, index):
    with torch.no_grad():
        reference = once(network, batch, index)
    return once(network, batch, index) - reference


def with_sampling(network, batch, index):
    with torch.no_grad():
        once(network, batch, index)
    return once(network, batch, index)


def with_generation(network, batch, index):
    network.generate(batch["input_ids"], max_new_tokens=1, pad_token_id=0)
    return once(network, batch, index)


def sliced(network, batch, index):
    return once(network, {name: value[:, :5].contiguous() for name, value in batch.items()}, index)


def every(period, script):
    return lambda *args: (script if args[-1] % period == period - 1 else once)(*args)


@pytest.mark.parametrize(
    ("adapter", "script"),
    [
        ("lightning", twice),
        ("transformers", with_reference),
        ("loop", with_generation),
        ("loop", sliced),
        ("transformers", every(3, twice)),
    ],
)
def test_a_transformer_that_does_not_pass_each_position_once_is_counted(adapter, script, tmp_path):
    model, data = Scripted(llama(), script), sentences(4 * STEPS)
    truth = truth_of(model, data)
    flops, job = measured(adapter, tmp_path, model, data)
    # The formula counts half of the attention that torch counts.
    flops.assert_right_or_blank(truth, known_last=2, rel=0.02)
    assert job.summary["speed_of_light"]["method"] == "operator count"


def test_counted_steps_are_blank_and_the_formula_then_holds_for_any_size(adapter, tmp_path):
    model, data = llama(), sentences(4 * STEPS - 1)
    truth = truth_of(model, data)
    flops, job = measured(adapter, tmp_path, model, data)
    flops.assert_right_or_blank(truth, known_last=7, rel=0.02)
    assert flops.steps[:6] == [None] * 6
    assert [event["method"] for event in job.events("speed_of_light")] == ["formula"]


def test_cuda_graphs_are_captured_uncounted_and_keep_the_formula(tmp_path, monkeypatch):
    data, model, in_mode = sentences(4 * STEPS), llama(), []
    plain, _ = measured("loop", tmp_path / "plain", llama(), data)
    model.register_forward_pre_hook(lambda *_: in_mode.append(is_in_torch_dispatch_mode()))
    for module in ("mfu.counting_pass", "mfu.observer"):
        monkeypatch.setattr(f"stepmeter.{module}.uses_cuda_graphs", lambda: bool(in_mode))
    graphed, _ = measured("loop", tmp_path, model, data)
    assert in_mode == [True] + [False] * (STEPS - 1)
    assert graphed.steps == plain.steps
    assert graphed.steps[-1]


def test_counted_steps_are_warm_up_in_the_summary_and_in_a_comparison(tmp_path):
    _, job = measured("loop", tmp_path, toy(), sentences(4 * STEPS))
    assert job.summary["warmup"]["steps"] == 6
    assert compare([job.run_dir], [job.run_dir])["steady_steps"] == [STEPS - 6] * 2


def test_padding_now_and_then_and_a_batch_of_one_keep_the_formula(tmp_path):
    model, data = llama(num_key_value_heads=1), sentences(4 * 9 + 1, real=8)
    model.config._attn_implementation = "sdpa"
    data[4 * 7]["attention_mask"][-1] = 0
    flops, _ = measured("loop", tmp_path, model, data)
    assert flops.steps[6:] == [flops.steps[6]] * 3 + [approx(flops.steps[6] / 4)]


def test_a_second_compiled_pass_is_not_taken_for_a_change_of_padding():
    def fits(counted_nodes, nodes):
        model, batch = llama(), default_collate(sentences(4))
        estimator = FlopEstimator(transformer_flops(model), ranks_per_batch=1)
        micro = estimator.read(4, 32, batch, counted=True)
        with OperatorObserver() as seen:
            model(**batch).loss.backward()
        micro.kind = (counted_nodes, 0)
        estimator.learn(micro, seen)
        micro.kind = (nodes, 0)
        return estimator.flops(micro) is not None

    assert (fits(100, 120), fits(100, 200), fits(10, 12)) == (True, False, False)


def test_a_short_last_batch_is_counted_once(tmp_path):
    def script(network, batch, index):
        loss = once(network, batch, index)
        return loss if len(batch["input_ids"]) == 4 else loss / 2

    model, data = Scripted(toy(), script), sentences(4 * 7 + 1)
    truth = truth_of(model, data)
    flops, _ = measured("loop", tmp_path, model, data, epochs=3)
    flops.assert_right_or_blank(truth * 3, known_last=16)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_head_out_of_sight_counts_where_the_labels_need_one(labelled, tmp_path):
    def script(network, batch, index):
        return network.model(batch["input_ids"]).last_hidden_state.square().mean()

    network, data = llama(vocabulary=2048), sentences(8)
    model = Scripted(network, script)
    truth = truth_of(network if labelled else model, data)
    if not labelled:
        data = [{"input_ids": each["input_ids"]} for each in data]
    assert measured("loop", tmp_path, model, data)[0].steps == approx(truth, rel=0.01)


@pytest.mark.parametrize("labelled_only", [False, True])
def test_the_formula_follows_a_head_that_skips_positions(labelled_only, tmp_path, monkeypatch):
    SimulatedQueue().install(monkeypatch)

    def script(network, batch, index):
        states = network.model(batch["input_ids"]).last_hidden_state[:, :-1]
        if labelled_only:
            states = states[batch["labels"][:, 1:] != -100]
        return network.lm_head(states).square().mean()

    model, data = Scripted(llama(vocabulary=2048), script), sentences(4 * STEPS)
    truth = truth_of(model, data)
    flops, job = measured("transformers", tmp_path, model, data)
    flops.assert_right_or_blank(truth, known_last=7, rel=0.01)
    assert job.summary["speed_of_light"]["method"] == "formula"


@torch.library.custom_op("stepmeter_tests::kernel", mutates_args=())
def kernel(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize("script", [once, with_reference, sliced])
def test_beside_an_unknown_kernel_the_formula_holds_or_is_blank(script, tmp_path):
    def with_kernel(network, batch, index):
        return script(network, batch, index) + kernel(torch.zeros(()))

    model, data = Scripted(llama(), with_kernel), sentences(8)
    truth = approx(truth_of(model, data), rel=0.02) if script is once else [None, None]
    flops, job = measured("loop", tmp_path, model, data)
    assert flops.steps == truth
    assert len(job.events("warning")) == (script is not once)


@pytest.mark.parametrize("period", [2, 5])
def test_a_gan_that_updates_its_generator_now_and_then(period, tmp_path, monkeypatch):
    def step(gan, optimizers, backward, batch, index):
        real = batch["input_ids"].float()
        turn = int(index % period == period - 1)
        fake = gan["generator"](real)
        loss = gan["critic"](fake if turn else torch.cat([real, fake.detach()])).mean()
        optimizers[turn].zero_grad()
        backward(loss)
        optimizers[turn].step()

    def optimizers(gan):
        return [torch.optim.SGD(gan[name].parameters(), 0.01) for name in ("critic", "generator")]

    def training_step(self, batch, index):
        step(self.model, self.optimizers(), self.manual_backward, batch, index)

    monkeypatch.setattr(Module, "automatic_optimization", False)
    monkeypatch.setattr(Module, "training_step", training_step)
    monkeypatch.setattr(Module, "configure_optimizers", lambda self: optimizers(self.model))
    gan = nn.ModuleDict({"generator": nn.Linear(8, 8), "critic": nn.Linear(8, 3)})
    plain, batch = copy.deepcopy(gan), default_collate(sentences(4))
    arguments = (plain, optimizers(plain), torch.Tensor.backward, batch)
    truth = [counted(step, *arguments, index) for index in range(STEPS)]
    assert len(set(truth)) == 2
    flops, _ = measured("lightning", tmp_path, gan, sentences(4) * STEPS)
    flops.assert_right_or_blank(truth, known_last=7)
    assert same_weights(gan, plain)


def test_a_rare_kind_of_step_is_blank_until_it_has_been_counted(adapter, tmp_path):
    model, data = Scripted(toy(), every(8, twice)), sentences(4 * 34)
    truth = truth_of(model, data)
    flops, job = measured(adapter, tmp_path, model, data)
    flops.assert_right_or_blank(truth, known_last=10)
    assert job.events("warning") == []


def test_micro_batches_of_different_kinds_add_up(adapter, tmp_path):
    model, data = Scripted(toy(), every(3, twice)), sentences(8 * STEPS)
    batches = truth_of(model, data)
    flops, _ = measured(adapter, tmp_path, model, data, accumulate=2)
    flops.assert_right_or_blank(list(map(sum, zip(batches[::2], batches[1::2], strict=True))), 9)


@pytest.mark.parametrize("make", [toy, llama])
def test_work_that_nothing_tells_apart_is_blank_with_one_hint(make, tmp_path):
    def with_product(*args):
        torch.eye(128) @ torch.eye(128)
        return once(*args)

    model = Scripted(make(), every(5, with_product))
    flops, job = measured("loop", tmp_path, model, sentences(4 * STEPS))
    assert flops.steps == [None] * STEPS
    (warning,) = job.events("warning")
    assert "same shape take different FLOPs. Pass sm.Mfu(flops=...)" in warning["text"]


@pytest.mark.parametrize("make", [toy, llama])
def test_samples_drawn_in_the_first_step_alone_do_not_spoil_the_rest(make, tmp_path):
    model = Scripted(make(), lambda *args: (once if args[-1] else with_sampling)(*args))
    truth = truth_of(model, data := sentences(4 * STEPS))
    measured("loop", tmp_path, model, data)[0].assert_right_or_blank(truth, 7, rel=0.02)


def test_a_transformer_whose_layers_multiply_out_of_sight_is_blank(tmp_path):
    model = llama()
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.gate_proj):
        weight = layer.weight.detach().numpy().T
        layer.forward = lambda x, weight=weight: torch.from_numpy(x.detach().numpy() @ weight)
    flops, job = measured("loop", tmp_path, model, sentences(8))
    assert flops.steps == [None, None]
    assert len(job.events("warning")) == 1


def test_layers_that_are_dropped_at_random_follow_from_a_few_counts(tmp_path):
    depths = torch.randint(1, 12, (40,), generator=torch.Generator().manual_seed(0)).tolist()

    def script(network, batch, index):
        x = batch["input_ids"].float().requires_grad_()
        for _ in range(depths[index]):
            x = network(x).tanh()
        return x.mean()

    model, data = Scripted(nn.Linear(8, 8), script), sentences(4 * 40)
    truth = truth_of(model, data)
    measured("loop", tmp_path, model, data)[0].assert_right_or_blank(truth, 20, rel=1e-6)


def test_work_that_is_not_proportional_to_the_samples(tmp_path):
    fixed = default_collate(sentences(4))
    model = Scripted(toy(), lambda network, *args: once(network, *args) + once(network, fixed, 0))
    truth = truth_of(model, data := sentences(23))
    flops, _ = measured("loop", tmp_path, model, data, epochs=2)
    flops.assert_right_or_blank(truth * 2, known_last=6)


def test_a_teachers_pass_after_the_update_is_counted(adapter, tmp_path):
    class Teacher(sm.Callback):
        def on_batch_begin(self, batch):
            self.batch = dict(batch)

        def on_after_update(self, run):
            with torch.no_grad():
                model(**self.batch)

    model, data = toy(), sentences(4 * STEPS)
    (step,) = set(truth_of(model, data))
    train(adapter, tmp_path, sm.Mfu(peak=1e12), Teacher(), flops := Flops(), model=model, data=data)
    flops.assert_right_or_blank([step * 4 / 3] * STEPS, known_last=7)


class Sharpness(torch.optim.SGD):
    """Takes a second gradient by its closure, and multiplies matrices of its own."""

    @torch.no_grad()
    def step(self, closure):
        for _ in range(2):
            self.zero_grad()
            with torch.enable_grad():
                closure()
        torch.eye(16) @ torch.eye(16)
        super().step()


def test_passes_that_an_optimizer_runs_itself_are_counted_without_its_own_products(tmp_path):
    model, data = toy(), sentences(4 * STEPS)
    truth = [2 * each for each in truth_of(model, data)]
    settings = {"optimizer": lambda model: Sharpness(model.parameters(), 0.1)}
    flops, _ = measured("lightning", tmp_path / "a", model, data, **settings)
    flops.assert_right_or_blank(truth, known_last=6)
    plain = train("lightning", tmp_path / "b", model=toy(), data=data, monitored=False, **settings)
    assert same_weights(model, plain.model)


def test_two_updates_of_one_optimizer_and_a_batch_passed_over(tmp_path):
    model, data, flops = toy(), sentences(4), Flops()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Loop(model, optimizer, sm.Mfu(peak=1e12), flops, run_dir=tmp_path) as loop:
        for index, batch in enumerate(loop.batches([default_collate(data)] * (STEPS + 1))):
            for _ in range(0 if index == 2 else 2):
                loop.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
    flops.assert_right_or_blank([2 * truth_of(model, data)[0]] * STEPS, known_last=8)


@pytest.mark.parametrize("script", [once, twice])
def test_a_transformer_with_a_compiled_block_is_right_or_blank(script, tmp_path):
    torch.compiler.reset()
    model, data = Scripted(llama(), script), sentences(4 * STEPS)
    truth = truth_of(model, data)
    model.network.model.layers[0].mlp.compile(backend="aot_eager")
    flops, job = measured("loop", tmp_path, model, data)
    if CAN_WATCH_COMPILED_CODE:
        flops.assert_right_or_blank(truth, known_last=2, rel=0.02)
    else:
        assert flops.steps == [None] * STEPS
        (warning,) = job.events("warning")
        assert "compiled code. Pass sm.Mfu(flops=...)" in warning["text"]


@pytest.mark.skipif(not CAN_WATCH_COMPILED_CODE, reason="this torch cannot watch compiled code")
def test_a_compiled_and_checkpointed_model_with_frozen_weights(adapter, tmp_path):
    def checkpointed(network, batch, index):
        return checkpoint(network, **batch, use_reentrant=False)["loss"]

    torch.compiler.reset()
    network, data = Toy(dropout=0, keeps_truth=False), sentences(4 * STEPS)
    network = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["hidden"]), network)
    truth = truth_of(network, data)
    step = torch.compile(checkpointed, backend="aot_eager", fullgraph=True)
    model = Scripted(network, lambda network, batch, _: step(network, batch, 0))
    measured(adapter, tmp_path, model, data)[0].assert_right_or_blank(truth, known_last=7)
